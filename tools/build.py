"""The venv, with the package installed in editable mode and its generated files up to date."""

import os
import sys
import tomllib
from pathlib import Path

from tools import apt
from tools.steps import CACHE, ROOT, VENV, once, run, say

PYTHON = VENV / "bin/python"
# The build's compilers stay installed here, as pip would unpack them anew for every change.
BUILDER = CACHE / "builder"


def build() -> None:
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    compilers, tools = config["build-system"]["requires"], config["dependency-groups"]["dev"]
    sources = [ROOT / "hatch_build.py", *ROOT.glob("bpf/**/*.[ch]"), *ROOT.glob("proto/**/*.proto")]
    contents = [(path, path.read_bytes()) for path in sorted(sources)]

    once(CACHE / "packages.stamp", apt.PACKAGES, apt.install)
    once(VENV / "venv.stamp", (config["project"], tools), lambda: _install(VENV, "-e.", *tools))
    once(BUILDER / "builder.stamp", compilers, lambda: _install(BUILDER, *compilers))
    if not any(ROOT.glob("ebpf_agent/kernel/*.bpf.o")):
        (CACHE / "build.stamp").unlink(missing_ok=True)
    once(CACHE / "build.stamp", (compilers, contents), _compile)


def _install(venv: Path, *requirements: str) -> None:
    say(f"Installing Python packages into {venv.relative_to(ROOT)}")
    if not (venv / f"bin/pip3.{sys.version_info.minor}").exists():
        run(sys.executable, "-m", "venv", "--clear", venv)
    run(venv / "bin/python", "-m", "pip", "install", *requirements)


def _compile() -> None:
    say("Compiling the BPF programs and the gRPC code")
    # protoc finds its plug-ins on PATH.
    env = {**os.environ, "PATH": f"{BUILDER / 'bin'}:{os.environ['PATH']}"}
    run(BUILDER / "bin/python", "-m", "hatchling", "build", "--hooks-only", "-twheel", env=env)
