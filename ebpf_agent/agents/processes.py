"""Processes, held by pidfd so that a recycled pid is never mistaken for one."""

import errno
import grp
import os
import pwd
import select
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ebpf_agent import pidfds


@contextmanager
def held(pid: int) -> Iterator[int]:
    """A pidfd, or ProcessLookupError."""
    try:
        pidfd = pidfds.open(pid)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
        raise ProcessLookupError from None  # a thread's id, or no id at all
    try:
        yield pidfd
    finally:
        os.close(pidfd)


def has_exited(pidfd: int) -> bool:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(0))


def status(pid: int) -> list[bytes]:
    """The fields of its `stat` from its state on, or none if it has gone. For scans of all
    processes, which take several times as long with psutil or a file object."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).rpartition(b")")[2].split()
        finally:
            os.close(descriptor)
    except FileNotFoundError, ProcessLookupError:
        return []


def descendants(pid: int) -> list[int]:
    """Parents come before their children."""
    children = defaultdict(list)
    for other in psutil.pids():
        if fields := status(other):
            children[int(fields[1])].append(other)
    found = children.pop(pid, [])
    for child in found:
        found.extend(children.pop(child, []))
    return found


def open_view(pid: int) -> int:
    """A descriptor that keeps the process's mount namespace, and so its number, from going."""
    return os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)


def link(path: Path) -> str:
    """Where a link in /proc leads; nowhere, if any user has made that too long to be told."""
    try:
        return os.readlink(path)  # noqa: PTH115 (it need not be a path)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return ""


def default_workspace(pid: int) -> str | None:
    """The working directory, unless it is so wide that only an explicit choice should count."""
    cwd = link(Path(f"/proc/{pid}/cwd")) or "/"
    homes = (os.path.normpath(user.pw_dir) for user in pwd.getpwall() if _can_log_in(user))
    wide = cwd in ("/", "/home", "/root") or cwd.rpartition("/")[0] == "/home" or cwd in homes
    return None if wide else cwd


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def is_among(uid: int, users: Collection[str], groups: Collection[str]) -> bool:
    """Whether a user is listed, or is in a listed group, by name or by number."""
    if {str(uid), user_name(uid)}.intersection(users):
        return True
    with suppress(KeyError):
        user = pwd.getpwuid(uid)
        for gid in os.getgrouplist(user.pw_name, user.pw_gid):
            if str(gid) in groups or grp.getgrgid(gid).gr_name in groups:
                return True
    return False


def _can_log_in(user: pwd.struct_passwd) -> bool:
    return user.pw_shell.rpartition("/")[2] not in ("nologin", "false")
