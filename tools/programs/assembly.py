"""Agent Assembly's gateway and Python SDK, which the slow tests run.

Its wheel needs Python 3.12 and the gateway in it glibc 2.38, so both come from conda-forge.
"""

import shutil

from tools import apt
from tools.steps import CACHE, DevError, once, run, say

ASSEMBLY = CACHE / "assembly"
PYTHON = ASSEMBLY / "bin/python"
_LIBRARIES = ASSEMBLY / "x86_64-conda-linux-gnu/sysroot/lib64"
GATEWAY = [
    _LIBRARIES / "ld-linux-x86-64.so.2",
    "--library-path",
    f"{_LIBRARIES}:{ASSEMBLY / 'lib'}",
    ASSEMBLY / "lib/python3.12/site-packages/agent_assembly/bin/aa-gateway",
]
NATS = ASSEMBLY / "nats/usr/sbin/nats-server"  # by which operators' halts reach the gateway

_CONDA_PACKAGES = "python=3.12.15", "pip", "sysroot_linux-64=2.39"
_WHEEL = "agent-assembly==0.0.1rc7"


def fetch(*, everything: bool) -> None:
    if everything:
        once(ASSEMBLY / "assembly.stamp", (_CONDA_PACKAGES, _WHEEL, NATS), _install)


def _install() -> None:
    if not shutil.which("micromamba"):
        raise DevError("the tests of Agent Assembly need micromamba on PATH")
    say(f"Installing {_WHEEL}")
    shutil.rmtree(ASSEMBLY, ignore_errors=True)
    run("micromamba", "create", "-qy", "-p", ASSEMBLY, "-c", "conda-forge", *_CONDA_PACKAGES)
    run(PYTHON, "-m", "pip", "install", "-q", _WHEEL)
    apt.unpack("nats-server", ASSEMBLY / "nats")
