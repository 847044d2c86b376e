"""Kubernetes and Helm from conda-forge, and Debian's containerd, for the slow tests."""

import shutil

from tools import apt
from tools.steps import CACHE, DevError, once, run, say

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
    if not shutil.which("micromamba"):
        raise DevError("the tests of Kubernetes need micromamba on PATH")
    say("Installing Kubernetes, etcd and Helm")
    shutil.rmtree(_HOME, ignore_errors=True)
    run("micromamba", "create", "-qy", "-p", _HOME, "-c", "conda-forge", *_CONDA_PACKAGES)


def _unpack() -> None:
    for package in _DEBIAN_PACKAGES:
        apt.unpack(package, RUNTIME)
