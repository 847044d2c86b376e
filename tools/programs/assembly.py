"""Agent Assembly's gateway and Python SDK, which the slow tests run.

Its wheel needs Python 3.12, from conda-forge. The gateway in it needs glibc 2.38, from Debian 13,
as conda-forge's is built for newer CPUs than a guest emulates.
"""

import tempfile
from pathlib import Path

from tools import apt, conda
from tools.steps import CACHE, once, run, say

ASSEMBLY = CACHE / "assembly"
PYTHON = ASSEMBLY / "bin/python"
_GLIBC = ASSEMBLY / "glibc/usr/lib/x86_64-linux-gnu"
GATEWAY = [
    _GLIBC / "ld-linux-x86-64.so.2",
    "--library-path",
    f"{_GLIBC}:{ASSEMBLY / 'lib'}",
    ASSEMBLY / "lib/python3.12/site-packages/agent_assembly/bin/aa-gateway",
]
NATS = ASSEMBLY / "nats/usr/sbin/nats-server"  # by which operators' halts reach the gateway

_CONDA_PACKAGES = "python=3.12.15", "pip"
_WHEEL = "agent-assembly==0.0.1rc7"


def fetch(*, everything: bool) -> None:
    if everything:
        once(ASSEMBLY / "assembly.stamp", (_CONDA_PACKAGES, _WHEEL), _install)


def _install() -> None:
    say(f"Installing {_WHEEL}")
    conda.create(ASSEMBLY, *_CONDA_PACKAGES)
    run(PYTHON, "-m", "pip", "install", "-q", _WHEEL)
    apt.unpack("nats-server", ASSEMBLY / "nats")
    _unpack_glibc()


def _unpack_glibc() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        (state / "lists/partial").mkdir(parents=True)
        source = f"deb [arch=amd64 signed-by={apt.KEYRING}] {apt._mirror()} trixie main\n"
        (state / "sources").write_text(source)
        settings = {
            "Dir::Etc::SourceList": state / "sources",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": state / "lists",
            "Dir::State::Status": "/dev/null",
            "Dir::Cache": state,
            "Acquire::Languages": "none",
            "APT::Sandbox::User": "root",
        }
        apt_get = ["apt-get", "-q", *(f"-o{key}={value}" for key, value in settings.items())]
        run(*apt_get, "update")
        run(*apt_get, "download", "libc6", cwd=state)
        run("dpkg-deb", "-x", next(state.glob("*.deb")), ASSEMBLY / "glibc")
