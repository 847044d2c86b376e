"""The images that tests/cluster runs: ours, on a bootstrapped Debian with Python, and a busybox."""

import os
import shutil
import ssl
import tempfile
from pathlib import Path

from tools import apt, conda
from tools.steps import CACHE, ROOT, once, run, say

_HOME = CACHE / "images"
ARCHIVES = {name: _HOME / f"{name}.tar" for name in ("ebpf-agent", "busybox")}
REPOSITORY = "example.com"

_SUDO = ["sudo"] if os.geteuid() else []
_STORAGE = [f"--{option}={_HOME / option}" for option in ("root", "runroot")]
_UNWANTED = "doc", "info", "locale", "man"
_SOURCES = "bpf/*", "proto/**/*", "ebpf_agent/**/*", "deploy/Dockerfile", "pyproject.toml"
_PYTHON = "python=3.15", "pip"
_DEBIAN = """\
FROM scratch
ADD debian.tar /
COPY python /opt/python
RUN ln -s /opt/python/bin/python3 /usr/local/bin
"""
_BUSYBOX = """\
FROM scratch
COPY busybox /bin/busybox
RUN ["/bin/busybox", "--install", "-s", "/bin"]
CMD ["/bin/sh", "-c", "trap exit TERM; sleep 1d & wait"]
"""


def fetch(*, everything: bool) -> None:
    if everything:
        _HOME.mkdir(parents=True, exist_ok=True)
        once(_HOME / "debian.stamp", (_UNWANTED, _PYTHON, _DEBIAN), _bootstrap)
        once(_HOME / "busybox.stamp", _BUSYBOX, _build_busybox)
        files = sorted(path for pattern in _SOURCES for path in ROOT.glob(pattern))
        sources = [path.read_bytes() for path in files if path.is_file() and path.suffix != ".pyc"]
        once(_HOME / "image.stamp", sources, _build_ours)


def _bootstrap() -> None:
    apt.install(["buildah", "mmdebstrap"])
    say("Bootstrapping a base image")
    slim = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in _UNWANTED]
    with tempfile.TemporaryDirectory() as scratch:
        archive, python = Path(scratch, "debian.tar"), Path(scratch, "python")
        run("mmdebstrap", "--variant=apt", *slim, "bookworm", archive, apt._mirror())
        conda.create(python, *_PYTHON, "--relocate-prefix=/opt/python")
        for unused in "include", "share":
            shutil.rmtree(python / unused)
        _build("debian", _DEBIAN, archive, python)


def _build_busybox() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        apt.unpack("busybox-static", Path(scratch))
        _build("busybox", _BUSYBOX, Path(scratch, "bin/busybox"))
    _export("busybox")


def _build_ours() -> None:
    say("Building the image")
    # pip in the build trusts whom this machine trusts.
    trusted = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    options = [f"--volume={trusted}:/run/trusted.pem:ro", "--build-arg=PIP_CERT=/run/trusted.pem"]
    options += [f"--build-arg=BASE={REPOSITORY}/debian:test", "--layers"]
    _buildah_build("ebpf-agent", *options, "-f", ROOT / "deploy/Dockerfile", ROOT)
    _export("ebpf-agent")
    _buildah("rmi", "--prune")


def _build(name: str, recipe: str, *files: Path) -> None:
    with tempfile.TemporaryDirectory() as context:
        run("cp", "-a", *files, context)
        Path(context, "Dockerfile").write_text(recipe)
        _buildah_build(name, context)


def _buildah_build(name: str, *arguments: str | Path) -> None:
    tag = f"{REPOSITORY}/{name}:test"
    _buildah("build", "--isolation=chroot", "--pull-never", "-t", tag, *arguments)


def _export(name: str) -> None:
    """Uncompressed, since an emulated guest inflates slowly."""
    tag = f"{REPOSITORY}/{name}:test"
    ARCHIVES[name].unlink(missing_ok=True)
    _buildah("push", tag, f"docker-archive:{ARCHIVES[name]}:{tag}")


def _buildah(*arguments: str | Path) -> None:
    run(*_SUDO, "buildah", *_STORAGE, *arguments)
