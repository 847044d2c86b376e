"""Rebuilds who started what from the execs in the log."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from ebpf_agent.explain.commands import real_command
from ebpf_agent.explain.wording import Event, is_refusal


@dataclass(eq=False, slots=True)
class Process:
    """One command. A wrapper and what it wraps are the same one."""

    command: str
    event: Event  # its first exec
    parent: Process | None
    children: list[Process] = field(default_factory=list)

    def ancestry(self) -> Iterator[Process]:
        """Itself, and then upwards."""
        process: Process | None = self
        while process:
            yield process
            process = process.parent


class Tree:
    def __init__(self) -> None:
        self.roots: list[Process] = []
        self._latest: dict[int, tuple[int, Process]] = {}  # by pid, with its ppid
        self._firsts: dict[str, Process] = {}  # by instance

    def add(self, event: Event) -> Process | None:
        """Takes the events in order, and returns the command that each belongs to."""
        actor = self._actor(event)
        if event["op"] == "start":
            self._latest.pop(event["pid"], None)
        if event["op"] != "exec":
            return actor
        args = event.get("args") or [event["target"]]
        command = real_command(event["target"], args, args[0])
        if actor and actor.command in self._spellings(event, command):
            process = actor
        else:
            process = Process(command, event, actor)
            (actor.children if actor else self.roots).append(process)
        if not is_refusal(event):
            self._latest[event["pid"]] = event["ppid"], process
            self._firsts.setdefault(event["instance"], process)
        return process

    def _spellings(self, event: Event, command: str) -> Iterator[str]:
        """What the exec before this one would have been called, were both one command."""
        lines = [command]
        if event["pid"] in self._latest:  # An interpreter puts up to two words before its script.
            lines += (shlex.join(event.get("args", ())[words:]) for words in (1, 2))
        for line in lines:
            yield line
            yield line[line.partition(" ")[0].rfind("/") + 1 :]  # as found on the PATH

    def _actor(self, event: Event) -> Process | None:
        """A fork leaves no record, so a process that has made no exec counts as its parent."""
        own, parent = self._latest.get(event["pid"]), self._latest.get(event["ppid"])
        if own and (own[0] == event["ppid"] or not parent):  # or else the pid is second hand
            return own[1]
        return parent[1] if parent else self._firsts.get(event["instance"])
