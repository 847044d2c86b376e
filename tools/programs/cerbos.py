"""Cerbos, an independent AuthZEN server that the slow tests ask."""

from tools import npm
from tools.steps import CACHE, once

_PACKAGE, _VERSION = "@cerbos/cerbos-linux-x64", "0.55.0"
_HOME = CACHE / "cerbos"
CERBOS = _HOME / "node_modules" / _PACKAGE / "cerbos-linux-x64"


def fetch(*, everything: bool) -> None:
    if everything:
        once(_HOME / "cerbos.stamp", _VERSION, _install)


def _install() -> None:
    npm.install(_HOME, f"{_PACKAGE}@{_VERSION}")
    CERBOS.chmod(0o755)
