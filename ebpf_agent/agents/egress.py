"""Ends connections that the kernel can only stall, and those that a new policy forbids."""

import asyncio
import logging
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from ctypes import c_uint64
from pathlib import Path

from ebpf_agent import abi
from ebpf_agent.agents import connections
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.processes import link
from ebpf_agent.agents.registry import Registry
from ebpf_agent.errors import InputError
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.policy import walker
from ebpf_agent.policy.addresses import endpoint
from ebpf_agent.policy.compiler import Compiled, mark_names

Standard = tuple[Compiled, Sequence[str]]  # a policy, and the marks to judge by

log = logging.getLogger(__name__)


class Egress:
    def __init__(self, sensor: Sensor, registry: Registry, note: Callable[..., None]) -> None:
        self._sensor, self._registry, self._note = sensor, registry, note
        self._policy: Compiled | None = None
        self._suspects: set[int] = set()

    def hang_up_refused(self, instance: Instance) -> None:
        """One search serves all the refusals of a batch."""
        if not self._suspects:
            asyncio.get_running_loop().call_soon(self._hang_up_refused)
        self._suspects.add(instance.numbers[0])

    def _hang_up_refused(self) -> None:
        family, self._suspects = self._registry.family(self._suspects), set()
        for *_, sock in self._sockets(family):
            if (to := self._destination(sock)) and to.route == abi.Route.REFUSED:
                connections.hang_up(sock)

    def apply(self, policy: Compiled, *, changed: bool) -> None:
        """Closes what the last policy allowed and this one refuses."""
        before, self._policy = self._policy, policy
        if before and changed:
            for instance, pid, sock in self._connections(self._registry.instances):
                marks = self._marks(instance)
                with suppress(InputError):  # the agent is newer than the last policy
                    self._review(
                        (before, marks), (policy, marks), "A new policy", instance, pid, sock
                    )

    def apply_marks(self, instance: Instance) -> None:
        """The kernel reads no packets of a stream that is older than its agent."""
        family = self._registry.family(instance.numbers[:1])
        for member, pid, sock in self._connections(family):
            if self._policy and sock.type == socket.SOCK_STREAM and not self._destination(sock):
                marked = self._policy, self._marks(member)
                with suppress(InputError):
                    self._review((self._policy, ()), marked, "A mark", member, pid, sock)

    def _marks(self, instance: Instance) -> list[str]:
        return mark_names(
            self._policy.marks if self._policy else {}, self._registry.marks(instance)
        )

    def _connections(
        self, numbers: Collection[int]
    ) -> Iterator[tuple[Instance, int, socket.socket]]:
        """Less those that the agents accepted, which follow their listeners."""
        listening = {
            (instance.numbers[0], sock.getsockname()[1])
            for instance, _, sock in self._sockets(numbers)
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        }
        for instance, pid, sock in self._sockets(numbers):
            if (instance.numbers[0], sock.getsockname()[1]) not in listening:
                yield instance, pid, sock

    def _review(
        self,
        before: Standard,
        after: Standard,
        cause: str,
        instance: Instance,
        pid: int,
        sock: socket.socket,
    ) -> None:
        try:
            program, peers = link(Path(f"/proc/{pid}/exe")) or None, list(self._peers(sock))
        except OSError:
            return  # it has no peer, or its process has gone
        for target, host in peers:
            for binding in instance.bindings:
                old, new = (
                    walker.check(
                        policy,
                        binding.profile,
                        "connect",
                        target,
                        program=program,
                        host=host,
                        marks=marks,
                    )
                    for policy, marks in (before, after)
                )
                if new.refused and new.rule and not old.refused:
                    connections.hang_up(sock)
                    self._note(
                        "connect",
                        instance,
                        pid=pid,
                        program=str(program),
                        target=target,
                        host=host,
                        verdict="deny",
                        rule=new.rule.id,
                        profile=new.rule.profile,
                        source=new.rule.source,
                        reason=f"{cause} closed this connection. {new.rule.reason}".strip(),
                    )
                    return

    def _peers(self, sock: socket.socket) -> Iterator[tuple[str, str | None]]:
        """Where a socket leads, and through a proxy also where its last request went."""
        address, port = sock.getpeername()[:2]
        to = self._destination(sock)
        host = bytes(to.host).partition(b"\0")[0].decode() or None if to else None
        proxied = to and to.route == abi.Route.PROXY
        yield endpoint(address, port), None if proxied else host
        if to and proxied and to.has_address:
            yield endpoint(socket.inet_ntop(socket.AF_INET6, bytes(to.address)), to.port), host
        elif to and proxied:
            yield f"{host}:{to.port}", None

    def _destination(self, sock: socket.socket) -> abi.Destination | None:
        cookie = c_uint64(connections.cookie(sock))
        return self._sensor.maps["watched"].get(cookie, abi.Destination)

    def _sockets(self, numbers: Collection[int]) -> Iterator[tuple[Instance, int, socket.socket]]:
        for number, members in self._registry.members().items():
            if number in numbers:
                for member in members:
                    try:
                        for sock in connections.open_sockets(member.pid):
                            yield self._registry.instances[number], member.pid, sock
                    except OSError as error:
                        log.error("can't reach the sockets of process %d: %s", member.pid, error)
