"""The IDs whose agents may only read. They are kept on disk, to outlast a reboot."""

import os
from collections.abc import Collection
from pathlib import Path

from ebpf_agent.abi import Hold
from ebpf_agent.agents import connections
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.errors import Error, InputError, NotFoundError
from ebpf_agent.kernel.sensor import Sensor

_MAX_ID = 2048  # characters; room for the longest lineage
_PASSES = 10


class Quarantine:
    def __init__(self, sensor: Sensor, registry: Registry, file: Path) -> None:
        self._sensor, self._registry, self._file = sensor, registry, file
        try:
            self._ids = set(file.read_text("utf-8").split())
        except FileNotFoundError:
            self._ids = set()
        except (OSError, ValueError) as error:
            raise Error(f"can't read the quarantined IDs in {file}: {error}") from error

    def covers(self, instance: Instance) -> bool:
        return not self._ids.isdisjoint(instance.lineage)

    def add(self, id: str) -> None:
        if not (0 < len(id) <= _MAX_ID and id.isprintable()) or " " in id:
            raise InputError("that can't be an agent's ID; see `ebpf-agent ps`")
        self._save(self._ids | {id})

    def remove(self, id: str) -> None:
        if id not in self._ids:
            listed = ", ".join(sorted(self._ids)) or "none"
            raise NotFoundError(f"{id!r} is not among the quarantined IDs: {listed}")
        self._save(self._ids - {id})

    def enforce(self, instances: Collection[Instance]) -> None:
        """Tells the kernel which of these are covered, and ends their connections."""
        covered = set()
        for instance in instances:
            slot = self._sensor.agent(instance.number)
            if self.covers(instance):
                slot.holds |= Hold.QUARANTINE
                slot.epoch += 1  # second, or an operation could be remembered as allowed anew
                covered.add(instance.number)
            else:
                slot.holds &= ~int(Hold.QUARANTINE)
        if covered:
            self._hang_up(covered)

    def _hang_up(self, numbers: Collection[int]) -> None:
        for _ in range(_PASSES):  # a child that is forked meanwhile may carry a socket off
            forks = self._registry.forks(numbers)
            failures = []
            for member in self._sensor.members():
                if member.instance in numbers:
                    try:
                        for sock in connections.open_sockets(member.pid):
                            connections.hang_up(sock)
                    except OSError as error:
                        failures.append(f"process {member.pid}: {error.strerror}")
            if forks == self._registry.forks(numbers):
                break
        if failures:
            raise Error(f"it is quarantined, but may still have open sockets ({failures[0]})")

    def _save(self, ids: set[str]) -> None:
        draft = self._file.with_suffix(".draft")
        try:
            with draft.open("w", encoding="utf-8") as output:
                output.writelines(f"{id}\n" for id in sorted(ids))
                output.flush()
                os.fsync(output.fileno())
            draft.replace(self._file)
            directory = os.open(self._file.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)
        except OSError as error:
            raise Error(f"can't write {self._file}: {error.strerror}. Nothing changed.") from error
        self._ids = ids
