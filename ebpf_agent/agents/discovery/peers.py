"""Prints the peer of every TCP connection in the network namespaces of the pids given, by inode.

It is a program of its own, as pyroute2 would otherwise stay in the daemon's memory.
"""

import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress

from pyroute2 import netns  # type: ignore[import-untyped]
from pyroute2.netlink.diag import SS_CONN, DiagSocket  # type: ignore[import-untyped]


def _connections(pid: str) -> Iterator[tuple[int, str, int]]:
    with suppress(FileNotFoundError, ProcessLookupError):
        theirs = f"/proc/{pid}/ns/net"
        if not os.path.samefile(theirs, "/proc/self/ns/net"):  # noqa: PTH121
            netns.setns(os.open(theirs, os.O_RDONLY))
        with DiagSocket() as diag:
            diag.bind()
            for family in socket.AF_INET, socket.AF_INET6:
                for each in diag.get_sock_stats(family, SS_CONN):
                    if each["idiag_inode"]:
                        yield each["idiag_inode"], each["idiag_dst"], each["idiag_dport"]


if __name__ == "__main__":
    json.dump([each for pid in sys.argv[1:] for each in _connections(pid)], sys.stdout)
