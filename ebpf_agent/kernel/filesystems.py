"""The kernel's filesystems that the sensor needs, mounted if the host has not done so."""

import ctypes
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from ebpf_agent import paths
from ebpf_agent.errors import Error


def host_root() -> bytes:
    """What to put before the host's paths: nothing, unless we run in a container."""
    with suppress(OSError):  # only root may look
        if not Path("/").samefile("/proc/1/root"):
            return b"/proc/1/root"
    return b""


def ensure_mounted(kind: str, place: Path, options: str = "") -> None:
    if not place.is_mount():
        if kind == "bpf" and host_root():
            raise Error(
                f"{place} is not the host's BPF filesystem, so enforcement would end with this "
                f"container. Run `mount -t bpf bpf {place}` on the host, and share it."
            )
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.mount(kind.encode(), bytes(place), kind.encode(), 0, options.encode()):
            raise Error(
                f"can't mount {place}: {os.strerror(ctypes.get_errno())}. "
                f"Run `mount -t {kind} {kind} {place}` on the host."
            )


@cache
def root_cgroup() -> Path:
    """The top of the unified hierarchy, below which every socket lies."""
    for place in Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/unified"):
        if (place / "cgroup.controllers").exists():
            break
    else:
        place = paths.RUN_DIR / "cgroup"
        place.mkdir(parents=True, exist_ok=True)
        ensure_mounted("cgroup2", place)
    return place
