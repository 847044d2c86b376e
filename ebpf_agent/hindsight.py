"""How the daemon differs under a sensor whose verdicts come after the fact."""

from typing import NoReturn

import grpc

from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.api import inventory
from ebpf_agent.api.backend import AgentInfo
from ebpf_agent.api.gate import Gate
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.records import Record
from ebpf_agent.errors import Error
from ebpf_agent.policy.model import Policy


def kill(registry: Registry, record: Record) -> None:
    """As after a review, an offender that has exited is flagged."""
    event = record.event
    if registry.kill_process(event.pid, record.birth):
        outcome = "It had already happened, so the process was killed."
    else:
        event.verdict, outcome = "flag", "It had already happened, and the process had exited."
    event.reason = f"{event.reason} {outcome}".strip()


def strike_doomed(registry: Registry) -> None:
    """Again, since nothing has kept them from forking."""
    if doomed := registry.doomed():
        registry.strike(doomed)


class LateRecorder(Recorder):
    def append(self, events: list[Event], position: int | None = None) -> bool:
        for event in events:
            if event.instance:
                event.more = {**(event.more or {}), "after_the_fact": True}
        return super().append(events, position)


class NoDiscovery:
    """Refuses to list an inventory, since an empty one would say that there are no agents."""

    def configure(self, policy: Policy) -> None:
        pass

    async def run(self) -> None:
        pass

    def flush(self) -> None:
        pass

    def police(self, instance: Instance) -> None:
        pass

    def findings(self, owner: int | None) -> list[AgentInfo]:
        return []

    def add_service(self, server: grpc.aio.Server, gate: Gate) -> None:
        inventory.add_service(self._refuse, server, gate)

    def _refuse(self, since: int, owner: int | None) -> NoReturn:
        raise Error("the bcc sensor discovers no agents, so this node has no inventory")
