"""What a host has before ebpf-agent is installed on it, the wheels to install, and Vagrant."""

import shutil
import tomllib

from tools import apt
from tools.build import BUILDER, PYTHON
from tools.steps import CACHE, ROOT, once, run, say

WHEELS = CACHE / "wheels"


def fetch(*, everything: bool) -> None:
    if not everything:
        return
    apt.install(["systemd", "vagrant", "vagrant-libvirt"])
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    once(WHEELS / "wheels.stamp", (needs, PYTHON.resolve()), lambda: _download(needs))
    for old in WHEELS.glob("ebpf_agent-*.whl"):
        old.unlink()
    # Set-up has just run the hooks.
    run(BUILDER / "bin/python", "-m", "hatchling", "build", "--no-hooks", "-twheel", "-d", WHEELS)


def _download(requirements: list[str]) -> None:
    say("Fetching the wheels of the package's dependencies")
    shutil.rmtree(WHEELS, ignore_errors=True)
    run(PYTHON, "-m", "pip", "wheel", "--quiet", "--wheel-dir", WHEELS, *requirements)
