"""Cerbos, an independent AuthZEN server that the slow tests ask."""

import shutil

from tools import apt
from tools.steps import CACHE, once, run, say

_PACKAGE, _VERSION = "@cerbos/cerbos-linux-x64", "0.55.0"
_HOME = CACHE / "cerbos"
CERBOS = _HOME / "node_modules" / _PACKAGE / "cerbos-linux-x64"


def fetch(*, everything: bool) -> None:
    if everything:
        once(_HOME / "cerbos.stamp", _VERSION, _install)


def _install() -> None:
    if not shutil.which("npm"):
        apt.install(["npm"])
    say(f"Installing Cerbos {_VERSION}")
    options = ["--ignore-scripts", "--no-audit", "--no-fund"]
    run("npm", "install", "--prefix", _HOME, *options, f"{_PACKAGE}@{_VERSION}")
    CERBOS.chmod(0o755)
