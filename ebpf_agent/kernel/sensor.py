"""What the rest of the daemon knows of a sensor. core.py and bcc/ are the two kinds."""

import ctypes
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from ctypes import c_uint32
from typing import Protocol

from ebpf_agent import abi
from ebpf_agent.errors import Error
from ebpf_agent.kernel.libbpf import Map
from ebpf_agent.kernel.ring import Records
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.model import Policy

# Raise this when a lasting map or a note changes its layout.
FORMAT = 3

Slots = abi.Agent * abi.MAX_AGENTS
CANARY = 0xFFFFFFFF  # the number of no instance


class GapListener(Protocol):
    def __call__(self, reason: str, *, count: int = 1, instance: int = 0) -> None: ...


class Sensor(ABC):
    kind: str
    after_the_fact = False  # it refuses nothing, and leaves killing to the daemon
    origin: str  # tells this ring's positions from those of an earlier one
    daemon: int  # our pid, as the kernel knows it
    maps: Mapping[str, Map]
    ring: Records
    counters: abi.Counters
    _agents: ctypes.Array[abi.Agent]

    @abstractmethod
    def own_map(self, name: str) -> Map:
        """A map that goes when the next daemon replaces these programs."""

    @abstractmethod
    def own_ring(self, name: str) -> Records: ...

    @abstractmethod
    def check(self, policy: Policy) -> None:
        """Refuses a policy that it can't honour."""

    @abstractmethod
    def install(self, generation: int, era: int, policy: Policy, compiled: Compiled) -> None:
        """Puts new tables in force at one stroke. When it returns, nothing uses the old ones."""

    @abstractmethod
    def attach(self) -> int:
        """Takes over from the last daemon, proved by a canary. Returns how many hooks it has."""

    @abstractmethod
    async def run(self, on_gap: GapListener) -> None:
        """Its own chores, if it has any."""

    @abstractmethod
    def skipped_hooks(self) -> int: ...

    @abstractmethod
    def reserve(self) -> int:
        """The number of a new instance, whose slot is now taken; 0 if none is free."""

    @abstractmethod
    def forks(self, instance: int) -> int:
        """Changes whenever the instance forks."""

    @abstractmethod
    def tag(self, pidfd: int) -> abi.Tag | None: ...

    @abstractmethod
    def set_tag(self, pidfd: int, tag: abi.Tag) -> None: ...

    @abstractmethod
    def members(self) -> list[abi.Member]:
        """Every live process that has a tag."""

    def agent(self, instance: int) -> abi.Agent:
        """The instance's slot, in place."""
        slot: abi.Agent = self._agents[instance % abi.MAX_AGENTS]
        return slot

    def set_clock(self) -> None:
        self.counters.boot_time = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)

    def instances(self) -> set[int]:
        """The numbers in the slots that are filled in."""
        words = memoryview(self._agents).cast("B").cast("I")
        return set(words[:: ctypes.sizeof(abi.Agent) // words.itemsize]) - {0}

    def workspace(self, instance: int) -> str | None:
        text = self.maps["workspaces"].get(c_uint32(instance), abi.Text)
        return os.fsdecode(bytes(text.bytes)[: text.length]) if text else None

    def set_workspace(self, instance: int, path: str) -> None:
        self.maps["workspaces"].set(c_uint32(instance), text_of(os.fsencode(path).rstrip(b"/")))

    def free(self, instance: int) -> None:
        self.maps["workspaces"].discard(c_uint32(instance))
        if (slot := self.agent(instance)).taken == instance:
            slot.instance = slot.taken = 0


def check_format(found: int) -> None:
    if found != FORMAT:
        raise Error(
            f"the pinned maps have format {found}, and this release reads {FORMAT}. "
            "Run the release that made them, or `ebpf-agent unload`."
        )


def text_of(path: bytes) -> abi.Text:
    text = abi.Text(len(path))
    text.bytes[: len(path)] = path
    return text
