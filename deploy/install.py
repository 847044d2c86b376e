#!/usr/bin/env python3
"""Installs ebpf-agent as a systemd service, or upgrades it. See docs/systemd.md."""

import argparse
import ctypes.util
import fcntl
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHON = Path(sys.executable).resolve()  # a link on the way to it might be any user's
SERVICE = "ebpf-agent.service"
HOME = Path("/opt/ebpf-agent")
NEXT, PREVIOUS = HOME.with_suffix(".next"), HOME.with_suffix(".previous")
COMMAND = Path("bin/ebpf-agent")
LINK = "/usr/local" / COMMAND
UNIT = Path("/usr/local/lib/systemd/system", SERVICE)
POLICY = Path("/etc/ebpf-agent/policy.yaml")
LOCK = Path("/run/ebpf-agent-install.lock")
FIRST_POLICY = "# Saving this file reloads it. The baseline profile is built in.\nversion: 1\n"


class InstallError(Exception):
    """A failure that one message explains."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--wheels", type=Path, metavar="DIR", help="use only these, and no network")
    choice.add_argument("--uninstall", action="store_true", help="keep only the policy and the log")
    options = parser.parse_args()
    os.umask(0o022)  # every user runs the command
    for number in signal.SIGTERM, signal.SIGHUP:  # unwinding is what puts the old version back
        signal.signal(number, signal.default_int_handler)
    try:
        if os.geteuid():
            raise InstallError("run this with sudo")
        if not Path("/run/systemd/system").is_dir():
            raise InstallError("this host does not run systemd")
        with os.fdopen(os.open(LOCK, os.O_CREAT, 0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            uninstall() if options.uninstall else install(options.wheels)
    except (InstallError, OSError) as error:
        sys.exit(f"install: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def install(wheels: Path | None) -> None:
    """Whatever runs now is left alone until the new version has passed its checks."""
    unit = (HERE / "systemd" / SERVICE).read_text()
    check_python()
    add_system_packages()
    try:
        build(wheels)
        run(NEXT / COMMAND, "doctor")
        if POLICY.exists():
            run(NEXT / COMMAND, "policy", "validate", POLICY)
        else:
            write(POLICY, FIRST_POLICY)
        switch(unit)
    finally:
        remove(NEXT)
    print(f"ebpf-agent is enforcing {POLICY}, and starts at every boot.")


def uninstall() -> None:
    if UNIT.exists():
        run("systemctl", "disable", "--now", SERVICE)
    if HOME.exists():
        run(HOME / COMMAND, "unload")
    remove(UNIT, LINK, HOME, NEXT, PREVIOUS)
    run("systemctl", "daemon-reload")
    print(f"ebpf-agent is removed. {POLICY.parent} and the audit log are kept.")


def check_python() -> None:
    if sys.version_info < (3, 15):
        raise InstallError("this needs Python 3.15 or later; run it with that interpreter")
    for path in PYTHON, *PYTHON.parents:
        if path.stat().st_uid or path.stat().st_mode & 0o002:
            raise InstallError(
                f"root would run {PYTHON}, and another user can change {path}; "
                "run this with a Python that only root can change"
            )


def add_system_packages() -> None:
    found = {
        "libbpf1": ctypes.util.find_library("bpf") == "libbpf.so.1",
        "python3-pip": importlib.util.find_spec("pip"),
    }
    if not (missing := [name for name, present in found.items() if not present]):
        return
    if not shutil.which("apt-get"):
        raise InstallError(f"first install this distribution's {' and '.join(missing)}")
    run("apt-get", "-q", "update")
    run("apt-get", "-q", "install", "-y", "--no-install-recommends", *missing)


def build(wheels: Path | None) -> None:
    """Makes a venv at NEXT."""
    remove(NEXT)
    run(PYTHON, "-m", "venv", "--without-pip", NEXT)
    pip = [sys.executable, "-m", "pip", "--python", f"{NEXT}/bin/python", "install", "--quiet"]
    if wheels:
        ours = list(wheels.resolve().glob("ebpf_agent-*.whl"))
        if len(ours) != 1:
            raise InstallError(f"{wheels} must hold one wheel of ebpf-agent, and has {len(ours)}")
        run(*pip, "--no-index", "--find-links", ours[0].parent, ours[0])
        return
    with tempfile.TemporaryDirectory() as scratch:  # or the build would leave root's files there
        hidden = shutil.ignore_patterns(".git", ".venv", ".dev", ".*_cache")
        run(*pip, shutil.copytree(HERE.parent, Path(scratch, "source"), ignore=hidden))


def switch(unit: str) -> None:
    """Puts NEXT in service, or else goes back. The kernel enforces throughout."""
    old_unit = UNIT.read_text() if UNIT.exists() else None
    script = NEXT / COMMAND
    script.write_text(script.read_text().replace(str(NEXT), str(HOME)))
    remove(PREVIOUS)
    try:
        if old_unit:
            run("systemctl", "stop", SERVICE)
        if HOME.exists():
            HOME.rename(PREVIOUS)
        NEXT.rename(HOME)
        start(unit)
    except BaseException:
        go_back(old_unit)
        raise
    remove(LINK, PREVIOUS)
    LINK.symlink_to(HOME / COMMAND)
    run("systemctl", "enable", "--quiet", SERVICE)


def go_back(old_unit: str | None) -> None:
    subprocess.run(["journalctl", "--no-pager", "--lines=20", f"--unit={SERVICE}"])
    subprocess.run(["systemctl", "stop", SERVICE])
    if PREVIOUS.exists():
        remove(HOME)
        PREVIOUS.rename(HOME)
    if old_unit:
        start(old_unit)
        print("The earlier version is back in service.", file=sys.stderr)
    else:
        remove(UNIT)
        run("systemctl", "daemon-reload")


def start(unit: str) -> None:
    write(UNIT, unit)
    run("systemctl", "daemon-reload")
    run("systemctl", "start", SERVICE)


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def run(*command: str | Path) -> None:
    line = shlex.join(map(str, command))
    print(f"==> {line}", flush=True)
    # `python -m` imports from its working directory, which other users may be able to write to.
    if subprocess.run(command, cwd="/").returncode:
        raise InstallError(f"failed: {line}")


if __name__ == "__main__":
    main()
