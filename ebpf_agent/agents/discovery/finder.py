"""Takes the kernel's sightings to their verdicts, and those to the log and the actions."""

import asyncio
import os
import time
from concurrent import futures
from contextlib import suppress
from pathlib import Path

import grpc

from ebpf_agent.agents.discovery import abi, signatures, survey, trails, verdicts
from ebpf_agent.agents.discovery.actions import Actions, acting_on
from ebpf_agent.agents.discovery.clues import Catalogue, Kind
from ebpf_agent.agents.discovery.findings import HEARTBEAT_INTERVAL, Finding, Heartbeat, moment
from ebpf_agent.agents.discovery.inventory import Inventory
from ebpf_agent.agents.discovery.kin import Kin
from ebpf_agent.agents.discovery.ledger import Ledger
from ebpf_agent.agents.discovery.trails import Sighting, Trails
from ebpf_agent.agents.discovery.verdicts import Verdict
from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.agents.workloads import Workload
from ebpf_agent.api import inventory
from ebpf_agent.api.backend import AgentInfo
from ebpf_agent.api.gate import Gate
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.redact import redact
from ebpf_agent.errors import Error
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.policy.model import Policy

_SURVEY_PATIENCE = 3  # seconds for which the API waits, so that its first answer is complete
_GRACE = 30 * 10**9  # nanoseconds that an SDK has to register through the relay
_ROUND = 1  # seconds between looks for findings that have ended


class Discovery:
    def __init__(
        self,
        sensor: Sensor,
        registry: Registry,
        enroller: Enroller,
        recorder: Recorder,
        state_dir: Path,
        node: str,
    ) -> None:
        self._registry, self._recorder, self._node = registry, recorder, node
        self._enroller = enroller
        self._trails = Trails(sensor)
        self._kin = Kin(self._trails)
        self._ledger = Ledger(registry, recorder, Inventory(state_dir / "inventory.db"), node)
        self._actions = Actions(registry, enroller, recorder, self._ledger, self._trails)
        self._catalogue: Catalogue
        self._sources: object = None  # what the catalogue was made of
        self._searched: set[int] = set()  # for sub-agents
        self._searched_at: int | None = None  # the registry's revision
        self._pending: list[Sighting] = []
        self._awaited: dict[int, int] = {}  # when each pid's grace ends
        self._losses_recorded = 0
        self._busy = False

    def configure(self, policy: Policy) -> None:
        """Called at each load, and first before the programs are attached."""
        wanted = policy.ungoverned
        sources = signatures.load(wanted.signatures), wanted.llm_endpoints
        if sources != self._sources:
            self._catalogue = Catalogue(*sources, self._catalogue.numbers if self._sources else {})
            self._trails.install(self._catalogue)
            self._sources = sources
        self._digest = policy.digest
        self._has_relay = policy.has_relay
        self._ledger.quiet = wanted.action == "inventory"
        self._actions.configure(policy)

    async def run(self) -> None:
        """Starts once the programs are attached, and runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._trails.fd, self._take_sightings)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._beat())
                group.create_task(self._watch())
                await self._survey()
        finally:
            loop.remove_reader(self._trails.fd)
            self._ledger.save()

    def flush(self) -> None:
        """Acts on all that the kernel has reported so far."""
        if self._sources and not self._busy:  # a daemon that starts has yet to load a policy
            self._take_sightings()
            self._ledger.complete_places(self._enroller.complete)
            if over := self._ledger.over():
                self._take_sightings()  # their last ones
                self._ledger.end(over)

    def police(self, instance: Instance) -> None:
        self._actions.police(instance)

    def findings(self, owner: int | None) -> list[AgentInfo]:
        """For `ps`: the live findings that are not instances."""
        return self._ledger.untagged(owner)

    def add_service(self, server: grpc.aio.Server, gate: Gate) -> None:
        """Adds the inventory to the daemon's server."""
        inventory.add_service(self._export, server, gate)

    def _export(self, since: int, owner: int | None) -> list[Finding | Heartbeat]:
        self.flush()
        return [*self._ledger.listed(since, owner), Heartbeat(self._node, moment(time.time_ns()))]

    # Chores

    async def _beat(self) -> None:
        while True:
            self._recorder.note("heartbeat", policy=self._digest)
            self._ledger.save()
            await asyncio.sleep(HEARTBEAT_INTERVAL)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_ROUND)
            self.flush()

    async def _survey(self) -> None:
        pool = futures.ThreadPoolExecutor(1)
        surveying = pool.submit(survey.survey, self._catalogue, _since_boot())
        pool.shutdown(wait=False)
        found = futures.wait([surveying], _SURVEY_PATIENCE).done
        for trail in surveying.result() if found else await asyncio.wrap_future(surveying):
            with suppress(OSError), trails.held(trail.pid, trail.start // trails.TICK):
                self._seed(trail)
        self._take_sightings()

    def _seed(self, trail: abi.Trail) -> None:
        if os.fsdecode(trail.program) != Workload.of(trail.pid).program[-len(trail.program) :]:
            return  # it has made an exec, which the kernel saw
        if newer := self._trails.get(trail.pid):
            trail.clues.add(newer.clues.bits)
            trail.owner, trail.branch = trail.owner or newer.owner, newer.branch or trail.branch
            trail.shells = max(trail.shells, newer.shells)
            if newer.port and not trail.port:
                trail.host, trail.address, trail.port = newer.host, newer.address, newer.port
        noteworthy = survey.is_noteworthy(trail)
        self._trails.seed(trail, opener=noteworthy or bool(trail.clues.bits & abi.Sign.INTERPRETER))
        if noteworthy:
            self._pending.append(Sighting.of(trail))

    # Sightings

    def _take_sightings(self) -> None:
        self._busy = True  # adopting a process may lead the daemon to flush
        try:
            self._pending += self._trails.drain()
            self._stop_awaiting()
            self._actions.police_newcomers()
            while batch := self._pending + self._within_newcomers():
                self._pending = []
                for seen in batch:
                    with acting_on(seen.pid):
                        self._consider(seen)
            if lost := self._trails.lost - self._losses_recorded:
                reason = "Discovery lost sightings, so it may have missed a short-lived agent."
                self._recorder.note("gap", verdict="flag", reason=reason, count=lost)
                self._losses_recorded += lost
        finally:
            self._busy = False

    def _within_newcomers(self) -> list[Sighting]:
        """What a tree started before it became an agent may be its sub-agents."""
        if self._searched_at == self._registry.revision:
            return []
        instances, self._searched_at = self._registry.instances, self._registry.revision
        new, self._searched = instances.keys() - self._searched, set(instances)
        if not new:
            return []
        members = self._registry.members()
        pids = [member.pid for number in new for member in members.get(number, ())]
        found = filter(None, map(self._trails.sighting, pids))
        return sorted(found, key=lambda seen: (seen.start, seen.pid))

    def _consider(self, seen: Sighting) -> None:
        if seen.pid == os.getpid():
            return
        if (script := seen.real_script()) != seen.script:
            clues = self._catalogue.match_program(script) >> abi.FIRST_CLUE << abi.FIRST_CLUE
            seen = seen._replace(bits=seen.bits | clues)
        self._kin.remember(seen)
        verdict = verdicts.judge(seen, self._catalogue)
        if not (verdict.state or verdict.known or verdict.wrapped or verdict.mcp):
            return
        verdict = verdict._replace(evidence=tuple(map(redact, verdict.evidence)))
        chain = self._kin.wrappers(seen, verdict.agent, self._catalogue)
        try:
            with trails.held(seen.pid, seen.start) as pidfd:
                instance = self._registry.instance_of(pidfd)
        except ProcessLookupError:
            instance = self._registry.instances.get(seen.instance)
            if seen.instance and not instance:
                return
        except Error:  # its agent has been ended
            return
        if instance:
            self._consider_member(instance, chain, verdict)
        elif verdict.state and not self._actions.ignores(chain):
            self._consider_stranger(chain, verdict)

    def _consider_stranger(self, chain: list[Sighting], verdict: Verdict) -> None:
        seen, root = chain[0], chain[-1]
        if self._may_be_registering(seen, verdict):
            self._awaited[seen.pid] = seen.time + _GRACE
            return
        if not self._ledger.at(root) and self._ledger.covers(root, verdict):
            return
        when = time.time_ns() - _since_boot() + seen.time
        workload = root.workload()
        place = self._enroller.locate(workload, root.pid)
        finding = self._ledger.report(root, verdict, workload.name, place, when)
        if verdict.state == "ungoverned":
            self._actions.take(chain, finding)

    def _may_be_registering(self, seen: Sighting, verdict: Verdict) -> bool:
        """An SDK gives itself away a moment before it registers, and is then no stranger."""
        at_work = verdict.known or seen.shows(abi.Sign.CONTACT | abi.Sign.CALL)
        starting = (verdict.claimed or verdict.wrapped) and not at_work
        return self._has_relay and starting and _since_boot() < seen.time + _GRACE

    def _stop_awaiting(self) -> None:
        for pid in [pid for pid, due in self._awaited.items() if due <= _since_boot()]:
            del self._awaited[pid]
            self._pending += filter(None, [self._trails.sighting(pid)])

    def _consider_member(self, instance: Instance, chain: list[Sighting], verdict: Verdict) -> None:
        root = chain[-1]
        if any(each.pid == instance.pid for each in chain) or self._kin.is_launched_by(
            root, instance.pid, self._catalogue
        ):
            self._actions.amend(instance, verdict.evidence, wrapped=verdict.wrapped)
        elif self._is_sub_agent(root, verdict) and not self._actions.ignores(chain):
            self._actions.make_sub_agent(instance, root, verdict)
        elif verdict.wrapped:
            self._actions.amend(instance, (), wrapped=True)

    def _is_sub_agent(self, root: Sighting, verdict: Verdict) -> bool:
        if verdict.state == "ungoverned" or verdict.mcp is Kind.PROGRAM:
            return True
        if verdict.known:
            return not self._kin.is_helper(root)
        return bool(verdict.mcp) and self._kin.serves_its_starter(root, self._catalogue)


def _since_boot() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)
