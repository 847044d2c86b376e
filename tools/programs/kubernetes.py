"""Kubernetes and Helm from conda-forge, and Debian's containerd, for the slow tests."""

from tools import apt, conda
from tools.steps import CACHE, once, say

_HOME = CACHE / "kubernetes"
BIN = _HOME / "bin"
RUNTIME = CACHE / "containerd"

_CONDA_PACKAGES = (
    *(f"kubernetes-{part}=1.34" for part in ("server", "node", "client")),
    "etcd",
    "kubernetes-helm",
)
_DEBIAN_PACKAGES = "containerd", "runc"


def fetch(*, everything: bool) -> None:
    if everything:
        once(_HOME / "kubernetes.stamp", _CONDA_PACKAGES, _install)
        once(RUNTIME / "containerd.stamp", _DEBIAN_PACKAGES, _unpack)


def _install() -> None:
    say("Installing Kubernetes, etcd and Helm")
    conda.create(_HOME, *_CONDA_PACKAGES)


def _unpack() -> None:
    for package in _DEBIAN_PACKAGES:
        apt.unpack(package, RUNTIME)
