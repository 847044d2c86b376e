"""Notices that processes have exited, at a cost that doesn't grow with how many still run."""

import os
import resource
import select
from collections.abc import Collection, KeysView


class Lookout:
    """Watches one process under each of the caller's numbers."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._pidfds: dict[int, int] = {}

    @property
    def watched(self) -> KeysView[int]:
        return self._pidfds.keys()

    def watch(self, number: int, pidfd: int) -> None:
        """Does nothing if descriptors are getting scarce. The lowest free one tells how scarce."""
        self._forget(self.watched & {number})
        if pidfd < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            self._epoll.register(own := os.dup(pidfd), select.EPOLLIN)
            self._pidfds[number] = own

    def keep_only(self, numbers: Collection[int]) -> None:
        self._forget(self.watched - numbers)

    def forget_exited(self) -> bool:
        """Returns whether there were any."""
        if not self._epoll.poll(0, 1):
            return False
        exited = dict(self._epoll.poll(0, len(self._pidfds)))
        self._forget([number for number, pidfd in self._pidfds.items() if pidfd in exited])
        return True

    def _forget(self, numbers: Collection[int]) -> None:
        for pidfd in map(self._pidfds.pop, numbers):
            self._epoll.unregister(pidfd)  # closing would not, while a copy is open
            os.close(pidfd)
