"""System packages: those installed on the host, and those unpacked for the guest."""

import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools.steps import CACHE, DevError, output, run, say

PACKAGES = [
    "bubblewrap",
    "ca-certificates",
    "cpio",
    "curl",
    "dnsmasq-base",
    "e2fsprogs",
    "gcc",
    "git",
    "iproute2",
    "kmod",
    "libbpf1",
    "libc6-dev",
    "openssh-client",
    "openssl",
    "procps",
    "qemu-system-x86",
    "tmux",
    "util-linux",
]
# Debian splits venv from its own Python; other builds of Python come with it.
if sys.base_prefix == "/usr":
    PACKAGES.append(f"python3.{sys.version_info.minor}-venv")

BOOKWORM = """\
deb [arch=amd64 signed-by={keyring}] {mirror} bookworm main
deb [arch=amd64 signed-by={keyring}] {mirror}-security bookworm-security main
"""
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def install(packages: Sequence[str] = PACKAGES) -> None:
    if not shutil.which("apt-get"):
        raise DevError("set-up needs apt; use a Debian or Ubuntu machine or container")
    known = output("dpkg-query", "-W", "-f=${Package} ${db:Status-Status}\n", *packages)
    missing = [name for name in packages if f"{name} installed" not in known.splitlines()]
    if not missing:
        return
    say(f"Installing {' '.join(missing)}")
    if os.geteuid() and not shutil.which("sudo"):
        raise DevError(f"sudo is missing; as root, run: apt-get install {' '.join(missing)}")
    apt = [*as_root(), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]
    run(*apt, "update")
    run(*apt, "install", "-y", "--no-install-recommends", *missing)


def as_root() -> list[str]:
    """What goes before a command that needs root."""
    return ["sudo"] if os.geteuid() else []


def kernel_package(metapackage: str) -> str:
    """The package that holds the kernel which `metapackage` stands for today."""
    depends = output("apt-cache", *_bookworm(), "depends", metapackage)
    if match := re.search(r"Depends: (linux-image-\S+)", depends):
        return match[1]
    raise DevError(f"apt does not know {metapackage}; check the errors from its update above")


def unpack(package: str, directory: Path) -> None:
    """Unpacks one of Debian 12's packages, without installing it."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as download:
        run("apt-get", *_bookworm(), "-q", "download", package, cwd=Path(download))
        run("dpkg-deb", "-x", next(Path(download).glob("*.deb")), directory)


def _mirror() -> str:
    """Debian's archive: DEBIAN_MIRROR, or else the one that debootstrap would use."""
    install(["debian-archive-keyring", "debootstrap"])
    default = re.search(r'DEF_MIRROR="(\S+/debian)"', Path("/usr/sbin/debootstrap").read_text())
    if mirror := os.environ.get("DEBIAN_MIRROR") or (default and default[1]):
        return mirror.rstrip("/")
    raise DevError("set DEBIAN_MIRROR to a Debian archive, such as https://example.com/debian")


@functools.cache
def _bookworm() -> list[str]:
    """Options for a private, fresh apt state, so that every host tests the same kernels."""
    state = CACHE / "apt"
    (state / "lists/partial").mkdir(parents=True, exist_ok=True)
    settings = {
        "Dir::State::Lists": state / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": state,
        "Acquire::Languages": "none",
        "APT::Sandbox::User": "root",  # apt's own user may be unable to reach the checkout
    }
    # Debian 12's own sources may name a nearer mirror.
    if "VERSION_CODENAME=bookworm" not in Path("/etc/os-release").read_text():
        say("This is not Debian 12: taking the guest's packages from Debian's archive")
        (state / "sources.list").write_text(BOOKWORM.format(keyring=KEYRING, mirror=_mirror()))
        settings |= {"Dir::Etc::SourceList": state / "sources.list", "Dir::Etc::SourceParts": "-"}
    options = [f"-o{key}={value}" for key, value in settings.items()]
    run("apt-get", *options, "-q", "update")
    return options
