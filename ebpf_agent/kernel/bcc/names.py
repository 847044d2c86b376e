"""Looks a name up again, for the system calls that leave no open file behind."""

import os

from ebpf_agent.abi import MAX_PATH

_MAX_LINKS = 40


def resolve(root: int, start: str, name: str, follows: bool) -> str | None:
    """The real path within the directory `root`. None if it leads through a link in /proc, which
    meant something else to the caller, or is too long."""
    real = [] if name.startswith("/") else list(filter(None, start.split("/")))
    left, links = name.split("/")[::-1], 0
    while left:
        part = left.pop()
        if part == "..":
            del real[-1:]
        elif part not in ("", "."):
            real.append(part)
            if (follows or any(left)) and (link := _read_link(root, "/".join(real))):
                if real[0] == "proc" or (links := links + 1) > _MAX_LINKS:
                    return None
                del real[0 if link.startswith("/") else -1 :]
                left += link.split("/")[::-1]
    return path if len(path := "/" + "/".join(real)) < MAX_PATH else None


def _read_link(root: int, path: str) -> str | None:
    try:
        return os.readlink(path, dir_fd=root)
    except OSError:
        return None
