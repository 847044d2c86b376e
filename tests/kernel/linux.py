"""System calls that Python lacks. They raise OSError."""

import ctypes
import os
from pathlib import Path

NEW_USER, NEW_MOUNTS = 0x10000000, 0x20000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
NUMBERS = {
    "ptrace": 101,
    "pivot_root": 155,
    "prctl": 157,
    "mount": 165,
    "umount2": 166,
    "iopl": 172,
    "init_module": 175,
    "unshare": 272,
    "setns": 308,
    "renameat2": 316,
    "memfd_create": 319,
    "bpf": 321,
    "open_tree": 428,
}

_libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    words = [
        os.fsencode(a) if isinstance(a, str | Path) else ctypes.c_long(a) if type(a) is int else a
        for a in arguments
    ]
    result = _libc.syscall(NUMBERS[name], *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def mount(source, target, kind=None, flags=0, options=None):
    Path(target).mkdir(parents=True, exist_ok=True)
    call("mount", source, target, kind, flags, options)


def exchange(one, other):
    call("renameat2", -1, one, -1, other, 2)


def own_mounts():
    """A copy of the mounts, which later ones don't reach."""
    call("unshare", NEW_MOUNTS)
    call("mount", None, "/", None, RECURSIVE | PRIVATE, None)


def enter_sandbox():
    """New user and mount namespaces, as any user may make."""
    uid, gid = os.getuid(), os.getgid()
    call("prctl", 4, 1)  # be dumpable again after setuid, or /proc/self is root's
    call("unshare", NEW_USER | NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
    Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
