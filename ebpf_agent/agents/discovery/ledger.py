"""The findings whose processes still run, and their way into the log and the inventory."""

import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ebpf_agent.agents import processes
from ebpf_agent.agents.discovery import trails
from ebpf_agent.agents.discovery.findings import STATES, Finding, moment
from ebpf_agent.agents.discovery.inventory import Inventory
from ebpf_agent.agents.discovery.trails import Sighting
from ebpf_agent.agents.discovery.verdicts import Verdict
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.lookout import Lookout
from ebpf_agent.agents.places import Place, shown
from ebpf_agent.agents.registry import Registry
from ebpf_agent.api.backend import AgentInfo
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.redact import redact

_MAX_EVIDENCE = 16
_REASONS = {
    "client": "It calls a model, but does not act like an agent.",
    "suspected": "It acts like an agent, and nobody registered it.",
    "ungoverned": "It is an agent that nobody registered.",
}


class Ledger:
    def __init__(
        self, registry: Registry, recorder: Recorder, inventory: Inventory, node: str
    ) -> None:
        self._registry, self._recorder, self._inventory = registry, recorder, inventory
        self._node = node
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        self.live: dict[str, Finding] = {}  # by the name of its instance, which it may not have
        self.roots: dict[int, tuple[int, str]] = {}  # the start and finding of each one's first pid
        self._places: dict[str, Place | None] = {}  # of the live ones
        self._partly_placed: set[str] = set()
        self._lookout = Lookout()  # of the roots
        self._all_live_at: int | None = None  # the registry's revision
        self.quiet = False  # findings are only listed

    def at(self, root: Sighting) -> Finding | None:
        start, name = self.roots.get(root.pid, (None, ""))
        return self.live[name] if start == root.start else None

    def covers(self, seen: Sighting, verdict: Verdict) -> bool:
        """Whether it is in a tree whose finding says as much already."""
        roots = filter(None, map(self.roots.get, seen.ancestors))
        states = {self.live[name].state for start, name in roots if start <= seen.start}
        return any(STATES.index(state) >= STATES.index(verdict.state) for state in states)

    def report(
        self, root: Sighting, verdict: Verdict, workload: str | None, place: Place | None, when: int
    ) -> Finding:
        """Opens the tree's finding, or adds to it."""
        assert verdict.state
        user = processes.user_name(root.uid)
        # The same for the next daemon, so that one process is one entry.
        name = hashlib.sha256(f"{self._boot} {root.pid} {root.start}".encode()).hexdigest()[:12]
        finding = Finding(
            node=self._node,
            id=f"{verdict.id}@{user}" if verdict.claimed else verdict.id,
            instance=name,
            state=verdict.state,
            identity="claimed" if verdict.claimed else "discovered",
            wrapped=verdict.wrapped,
            user=user,
            uid=root.uid,
            workload=workload,
            program=redact(root.program),
            pid=root.pid,
            evidence=verdict.evidence,
            first_seen=moment(when),
            last_seen=moment(when),
            running=True,
        )
        if old := self.live.get(name) or self._inventory.get(name):
            named = (finding.rank, bool(verdict.agent or verdict.claimed)) > (old.rank, False)
            finding = replace(
                finding if named else old,
                wrapped=old.wrapped or finding.wrapped,
                evidence=joined(old.evidence, finding.evidence),
                first_seen=old.first_seen,
                last_seen=max(old.last_seen, finding.last_seen),
                running=True,
            )
        self.roots[root.pid] = root.start, name
        with suppress(OSError), trails.held(root.pid, root.start) as pidfd:
            self._lookout.watch(root.pid, pidfd)
        self._keep(
            finding, place, news=not old or (old.state, old.id) != (finding.state, finding.id)
        )
        return finding

    def follow(self, instance: Instance) -> None:
        """Keeps the finding of an ungoverned instance in step with it. The kernel may have made
        the instance, or an earlier daemon."""
        old = self.live.get(instance.name) or self._inventory.get(instance.name)
        finding = old or Finding(
            node=self._node,
            id=instance.id,
            instance=instance.name,
            state=instance.state,
            identity=instance.identity,
            user=instance.user,
            uid=instance.owner,
            workload=instance.workload,
            pid=instance.pid,
            first_seen=moment(instance.started),
            last_seen=moment(instance.started),
        )
        evidence = joined(finding.evidence, instance.evidence)
        finding = replace(finding, evidence=evidence, wrapped=instance.wrapped, running=True)
        self._keep(finding, instance.place, news=not old)

    def complete_places(self, complete: Callable[[Place, int], Place]) -> None:
        """A process may be found before the API server has told of its pod."""
        for name in list(self._partly_placed):
            finding, place = self.live[name], self._places[name]
            if place and (fuller := complete(place, finding.pid)) != place:
                self._keep(finding, fuller, news=fuller.pod != finding.pod)

    def _keep(self, finding: Finding, place: Place | None, *, news: bool) -> None:
        self._places[finding.instance], self._all_live_at = place, None
        if place and place.is_partial:
            self._partly_placed.add(finding.instance)
        else:
            self._partly_placed.discard(finding.instance)
        known = {key: value for key, value in shown(place).items() if value}
        finding = replace(finding, **known)
        if finding != self.live.get(finding.instance):
            self.live[finding.instance] = finding
            self._inventory.put(finding)
        if news:
            self._record(finding)

    def _record(self, finding: Finding) -> None:
        keys = "state", "evidence", "workload", "identity", "wrapped", "user"
        more: dict[str, Any] = {key: getattr(finding, key) for key in keys}
        event = Event(
            time=time.time_ns(),
            node=self._node,
            op="discovery",
            agent=finding.id,
            instance=finding.instance,
            lineage=(finding.id,),
            owner=finding.uid,
            uid=finding.uid,
            pid=finding.pid,
            program=finding.program,
            target=finding.id,
            verdict="allow" if self.quiet or finding.state == "client" else "flag",
            reason=_REASONS[finding.state],
            more=more,
            place=self._places[finding.instance],
        )
        self._recorder.append([event])

    def over(self) -> set[str]:
        """The findings that have no process left, or whose agent has since been registered."""
        if not self._lookout.forget_exited() and self._all_live_at == self._registry.revision:
            return set()
        running = {
            pid: name
            for pid, (start, name) in self.roots.items()
            if pid in self._lookout.watched or trails.start_of(pid) == start
        }
        alive = set(running.values())
        for instance in self._registry.instances.values():
            if instance.state == "ungoverned":
                alive.add(instance.name)
            else:
                alive.discard(self.roots.get(instance.pid, (0, ""))[1])
        over = self.live.keys() - alive
        settled = not over and running.keys() <= self._lookout.watched
        self._all_live_at = self._registry.revision if settled else None
        return over

    def end(self, names: set[str]) -> None:
        for finding in self._refreshed(names):
            self._inventory.end(finding)
            del self.live[finding.instance], self._places[finding.instance]
        if names:
            self.roots = {pid: root for pid, root in self.roots.items() if root[1] not in names}
            self._partly_placed -= names
            self._lookout.keep_only(self.roots)

    def save(self) -> None:
        """Notes that those which run have been seen now."""
        for finding in self._refreshed(self.live):
            self._inventory.put(finding)

    def _refreshed(self, names: Iterable[str]) -> list[Finding]:
        now = moment(time.time_ns())
        return [replace(self.live[name], last_seen=now) for name in names]

    def listed(self, since: int, owner: int | None) -> list[Finding]:
        """For `inventory`."""
        ended = self._inventory.since(moment(since), owner)
        found = [each for each in ended if each.instance not in self.live] + [
            each
            for each in self._refreshed(self.live)
            if owner in (None, each.uid) and each.last_seen >= moment(since)
        ]
        return sorted(found, key=lambda finding: finding.first_seen)

    def untagged(self, owner: int | None) -> list[AgentInfo]:
        """For `ps`, which has the instances already."""
        instances = self._registry.instances.values()
        names, pids = {each.name for each in instances}, {each.pid for each in instances}
        return [
            _info(each, self._places[each.instance])
            for each in self.live.values()
            if each.instance not in names and each.pid not in pids and owner in (None, each.uid)
        ]


def joined(old: tuple[str, ...], new: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*old, *new)))[:_MAX_EVIDENCE]


def _info(finding: Finding, place: Place | None) -> AgentInfo:
    return AgentInfo(
        id=finding.id,
        instance=finding.instance,
        parent=None,
        parent_instance=None,
        lineage=(finding.id,),
        profile="",
        team=None,
        identity=finding.identity,
        user=finding.user,
        workspace=None,
        started=round(finding.first_seen.timestamp() * 1e6) * 1000,
        pids=[finding.pid],
        wrapped=finding.wrapped,
        evidence=finding.evidence,
        state=finding.state,
        workload=finding.workload,
        node=place.node if place else None,
        **shown(place),
    )
