"""Wires the parts together, and serves them to the API."""

import asyncio
import logging
import resource
import signal
import sys
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib.metadata import version
from itertools import cycle
from os import getpid
from pathlib import Path

from ebpf_agent import hindsight, memory, paths, supervision
from ebpf_agent.abi import Action, PleaKind
from ebpf_agent.agents import processes
from ebpf_agent.agents.controls import Controls
from ebpf_agent.agents.deadlines import Deadlines
from ebpf_agent.agents.discovery import Discovery
from ebpf_agent.agents.egress import Egress
from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.newcomers import Newcomers
from ebpf_agent.agents.registry import Registry
from ebpf_agent.agents.selectors import Selectors
from ebpf_agent.agents.witnesses import Witnesses
from ebpf_agent.api import approvals
from ebpf_agent.api.backend import Affected, AgentInfo, Caller, Enrolment, Status
from ebpf_agent.api.server import AddService, serve
from ebpf_agent.assembly import Assembly
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.records import Decoder, Record
from ebpf_agent.audit.settings import Settings
from ebpf_agent.audit.store import Store
from ebpf_agent.audit.upkeep import Upkeep
from ebpf_agent.deciders.approvals import Approvals
from ebpf_agent.deciders.holds import Holds
from ebpf_agent.deciders.panel import Panel
from ebpf_agent.deciders.pool import Surroundings
from ebpf_agent.deciders.reviews import Reviews
from ebpf_agent.errors import Error
from ebpf_agent.kernel import loading, pins
from ebpf_agent.kernel.generations import Generations
from ebpf_agent.kernel.pleas import Pleas
from ebpf_agent.kernel.resolution import Resolution
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.kubernetes import Kubernetes
from ebpf_agent.policy.compiler import Compiled, compile_policy
from ebpf_agent.policy.loader import Policy, Protected, load
from ebpf_agent.policy.loader.watch import Watch

_SWEEP_INTERVAL = 2  # seconds
_SWEEPS_PER_ROUND = 5  # of the dearer chores

log = logging.getLogger(__name__)


def run(
    policy: Path | None, state_dir: Path, sensor_kind: str, node: str, settings: Settings
) -> None:
    logging.basicConfig(format="ebpf-agent: %(message)s", level=logging.INFO)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is a policy to reload
    loading.check_host(sensor_kind)
    memory.avoid_huge_pages()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    watch, protected = Watch(policy), _own_files(state_dir)
    first = load(policy, protect=protected)
    with (
        loading.load(sensor_kind, first) as (loaded, notes),
        closing(_open_store(state_dir)) as store,
    ):
        daemon = Daemon(loaded, notes, store, node, watch, protected, state_dir, settings)
        asyncio.run(daemon.run(first))


def _open_store(state_dir: Path) -> Store:
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"can't make {state_dir}: {error.strerror}. Set --state-dir.") from error
    return Store(state_dir / "events.db")


def _own_files(state_dir: Path) -> Protected:
    # A shared Python stays writable, or an agent that is root could install nothing.
    code = [Path(__file__).parent, *([Path(sys.prefix)] if sys.prefix != sys.base_prefix else [])]
    return Protected(
        secret=(state_dir, pins.DIRECTORY),
        read_only=(paths.RUN_DIR, Path("/etc/ebpf-agent")),
        code=tuple(code),
        admin_socket=paths.API_SOCKET,
    )


class Daemon:
    """The API's backend."""

    def __init__(
        self,
        loaded: Sensor,
        notes: pins.Notes,
        store: Store,
        node: str,
        watch: Watch,
        protected: Protected,
        state_dir: Path,
        settings: Settings,
    ) -> None:
        self.store = store
        self._sensor, self._node = loaded, node
        self._watch, self._protected = watch, protected
        self._in_force: tuple[Policy, Compiled] | None = None
        self._policy_error = ""
        self._reloading = asyncio.Lock()
        self._registry = Registry(loaded, notes)
        self._generations = Generations(loaded, notes)
        decoder = Decoder(node, self._registry.instances, self._generations.by_number)
        recording = hindsight.LateRecorder if loaded.after_the_fact else Recorder
        self._recorder = recording(loaded, store, decoder, node, self._act)
        self.controls = Controls(loaded, self._registry, state_dir, self._recorder.note)
        self._egress = Egress(loaded, self._registry, self._recorder.note)
        self._resolution = Resolution(loaded)
        registry, recorder = self._registry, self._recorder
        self._enroller = Enroller(registry, self._generations, self._announce)
        self._upkeep = Upkeep(settings, store, recorder, self.status)
        self._approvals = Approvals(node, registry.instances, recorder.note)
        self._discovery = (
            hindsight.NoDiscovery()
            if loaded.after_the_fact
            else Discovery(loaded, registry, self._enroller, recorder, state_dir, node)
        )
        self._assembly = Assembly(
            registry, self._enroller, self.controls, recorder, store, state_dir, node
        )
        surroundings = Surroundings(
            self._approvals.ask, self._assembly.ask, self._upkeep.count_answer
        )
        self._panel = Panel(surroundings)
        self._reviews = Reviews(registry, recorder.append)
        pleas = Pleas(loaded)
        self._holds = Holds(pleas, registry, self._generations, decoder, recorder, self._panel.ask)
        self._selectors = Selectors(registry, self._enroller, pleas)
        self._newcomers = Newcomers(
            loaded, registry, self._generations, self._enroller, self._announce
        )
        registry.catch_up = recorder.before_decoding = self._newcomers.welcome
        pleas.listeners[PleaKind.NEWCOMER] = lambda *_: self._newcomers.welcome()
        self._kubernetes = Kubernetes(loaded, pleas, registry, self._enroller, recorder, node)
        self._deadlines = Deadlines(registry, self._enroller, self.flush, self._note)
        self._version = version("ebpf-agent")

    async def run(self, policy: Policy) -> None:
        self._panel.seat(await self._panel.prepare(policy.deciders))  # for records that have waited
        await self._install(policy, new_deciders=False)
        self._sensor.attach()
        self._registry.strike(self._registry.doomed())
        self._select(policy)
        memory.give_back()
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        async with asyncio.TaskGroup() as group:
            loop.add_signal_handler(signal.SIGHUP, lambda: group.create_task(self._try_reload()))
            loop.add_signal_handler(signal.SIGTERM, stop.set)
            loop.add_signal_handler(signal.SIGINT, stop.set)
            chores = [
                self._sensor.run(self._note_gap),
                self._recorder.run(),
                self._sweep_for_ever(),
                self._follow(),
                self._holds.run(),
                self._kubernetes.run(),
            ]
            chores += [self._upkeep.run(), self._discovery.run(), self._assembly.run()]
            services: list[AddService] = [
                partial(approvals.add_service, self._approvals),
                self._discovery.add_service,
            ]
            tasks = [group.create_task(chore) for chore in chores]
            async with serve(self, paths.RUN_DIR, services):
                log.info("enforcing policy %s with the %s sensor", policy.digest, self._sensor.kind)
                tasks.append(group.create_task(supervision.reassure()))
                await stop.wait()
            loop.remove_signal_handler(signal.SIGHUP)
            for task in tasks:
                task.cancel()
        self.flush()
        await self._approvals.close()
        await self._reviews.close()
        await self._panel.close()
        await self._upkeep.close()
        if self._sensor.after_the_fact:
            log.warning("stopped; nothing watches the agents until the next daemon starts")
        else:
            log.info("stopped; the kernel goes on enforcing until `ebpf-agent unload`")

    # Policy

    async def reload(self, *, requested: bool = True) -> Status:
        """A reload that a new mount brings keeps the deciders, and what they have answered."""
        async with self._reloading:
            self._watch.loading()
            try:
                policy = await asyncio.to_thread(load, self._watch.path, protect=self._protected)
                changed = policy.digest != self._generations.current.digest
                await self._install(policy, new_deciders=requested or changed)
                if requested or changed:
                    self._select(policy)
            except Error as error:
                if str(error) != self._policy_error:
                    log.error("keeping the old policy: %s", error)
                    self._recorder.note("reload", verdict="deny", reason=str(error))
                self._policy_error = str(error)
                raise
            finally:
                memory.give_back()
        self._policy_error = ""
        return self.status()

    async def _install(self, policy: Policy, *, new_deciders: bool) -> None:
        generations, registry = self._generations, self._registry
        changed = not generations.by_number or policy.digest != generations.current.digest
        self._sensor.check(policy)
        self._selectors.check(policy)
        self._kubernetes.check(policy)
        compiled = await self._compile(policy)
        with ExitStack() as undo:
            deciders = await self._panel.prepare(policy.deciders) if new_deciders else None
            if deciders:
                undo.callback(self._panel.dismiss, deciders)
            await self._assembly.configure(policy.deciders)
            self._sweep()
            in_use = {b.profile for each in registry.instances.values() for b in each.bindings}
            generations.install(policy, compiled, in_use, keep_answers=not new_deciders)
            undo.pop_all()
        self._in_force = policy, compiled
        self._watch.follow(policy.decider_files)
        if generations.current.era == generations.current.number:
            self._holds.release_all()
        if deciders:
            self._panel.seat(deciders)
        self._enroller.configure(policy)
        self._deadlines.configure(policy)
        self._discovery.configure(policy)
        self.flush()
        generations.forget_earlier()
        self._egress.apply(compiled, changed=changed)
        if changed:
            self._approvals.policy_changed()
            self._recorder.note("reload", target=policy.file or "", policy=policy.digest)

    async def _compile(self, policy: Policy) -> Compiled:
        """Most new mounts change no spelling."""
        marks = self._generations.mark_bits(policy, self._registry.marks_in_use())
        if self._in_force:
            last, compiled = self._in_force
            if (policy, marks) == (last, compiled.marks):
                return compiled
        numbers = self._generations.numbering(policy)
        return await asyncio.to_thread(compile_policy, policy, numbers, marks)

    async def policy_as_filed(self) -> tuple[Policy, Compiled] | None:
        async with self._reloading:
            return None if self._policy_error or self._watch.is_edited() else self._in_force

    def _select(self, policy: Policy) -> None:
        """Only once the programs are attached, or a child of what is adopted could slip away."""
        self._kubernetes.configure(policy)
        self._selectors.configure(policy)

    async def _try_reload(self, *, requested: bool = True) -> None:
        with suppress(Error):  # reload() has said why
            await self.reload(requested=requested)

    async def _follow(self) -> None:
        async for _ in self._watch.changes():
            await self._try_reload(requested=False)

    # Agents

    def is_agent(self, caller: Caller) -> bool:
        return self._registry.is_tagged(caller.pidfd)

    def agents(self, owner: int | None) -> list[AgentInfo]:
        self._sweep()
        members = self._registry.members()
        return [
            self.controls.info(
                each, [one.pid for one in members.get(number, [])], self._marks(each)
            )
            for number, each in self._registry.instances.items()
            if owner in (None, each.owner)
        ] + self._discovery.findings(owner)

    def _marks(self, instance: Instance) -> list[str]:
        return self._generations.current.mark_names(self._registry.marks(instance))

    def agent_of(self, caller: Caller) -> AgentInfo | None:
        instance = self._registry.instance_of(caller.pidfd)
        return self.controls.info(instance, [caller.pid]) if instance else None

    def enrol(self, caller: Caller, request: Enrolment) -> AgentInfo:
        return self._policed(self._enroller.enrol(caller, request))

    def register(self, caller: Caller, pid: int, request: Enrolment) -> AgentInfo:
        return self._policed(self._enroller.register(caller, pid, request))

    def _policed(self, instance: Instance) -> AgentInfo:
        """`ungoverned` has its say over a claimant before that hears from us."""
        self._discovery.police(instance)
        return self.controls.info(self._registry.instances[instance.number], [instance.pid])

    def _announce(self, step: str, instance: Instance) -> None:
        self.controls.admit([instance])
        self._deadlines.watch(instance)
        if step == "start" and not instance.ancestors:
            self._resolution.read(instance.view, instance.pid)
        layers = [{"profile": b.profile, "workspace": b.workspace} for b in instance.bindings]
        more: dict[str, object] = {"identity": instance.identity, "layers": layers}
        if step == "register":
            more["registration"] = instance.registrations[-1]
        self._note(step, instance, pid=instance.pid, target=instance.profile, more=more)

    async def kill(self, name: str, caller: Caller) -> Affected:
        self._sweep()
        chosen = self._registry.named(name, caller.uid)
        for instance in chosen:
            reason = f"Killed by {processes.user_name(caller.uid)}."
            self._note("kill", instance, verdict="kill", reason=reason)
        family = self._registry.family([each.number for each in chosen])
        return Affected(self._registry.names(family), await self._registry.kill(family))

    def _act(self, record: Record) -> None:
        if record.instance and record.action == Action.REVIEW:
            self._reviews.submit(record, self._marks(record.instance), self._panel.ask)
        elif record.instance and record.event.op == "mark":
            self._egress.apply_marks(record.instance)
        elif record.instance and record.action == Action.KILL_AGENT:
            self._registry.strike([record.instance.number])
        elif record.action == Action.KILL and self._sensor.after_the_fact:
            hindsight.kill(self._registry, record)
        elif record.instance and record.action >= Action.DENY:
            if record.action == Action.KILL:
                self._registry.kill_process(record.event.pid, record.birth)
            self._egress.hang_up_refused(record.instance)

    def _sweep(self) -> None:
        finished = self._registry.finished()
        self.flush()  # while their records can still be attributed
        for instance in finished:
            self._note("end", instance)
        self.controls.dismiss(finished)
        self._approvals.dismiss(finished)
        self._deadlines.dismiss(finished)
        self._registry.remove(finished)
        if finished:
            self._resolution.keep_only({each.view for each in self._registry.instances.values()})

    async def _sweep_for_ever(self) -> None:
        witnesses = Witnesses(self._registry)
        for turn in cycle(range(_SWEEPS_PER_ROUND)):
            await asyncio.sleep(_SWEEP_INTERVAL)
            self._sensor.set_clock()
            self._newcomers.welcome()  # in case the ring of pleas was full
            if not witnesses.vouch_for_all():
                self._sweep()
                witnesses.appoint()
            if self._registry.instances:
                self._recorder.record_gaps()
                if self._sensor.after_the_fact:
                    hindsight.strike_doomed(self._registry)
                self._resolution.follow_own_view()
            if not turn:
                self.flush()
                self._recorder.record_skipped_hooks()

    # The log

    def flush(self) -> None:
        self._newcomers.welcome()
        self._discovery.flush()
        self._recorder.flush()

    async def stored(self) -> None:
        await self._recorder.next_append()

    def _note(self, op: str, instance: Instance, **fields: object) -> None:
        policy = self._generations.current.digest
        self._recorder.note(op, instance, uid=instance.owner, policy=policy, **fields)

    def _note_gap(self, reason: str, *, count: int = 1, instance: int = 0) -> None:
        whose = self._registry.instances.get(instance)
        self._recorder.note("gap", whose, verdict="flag", reason=reason, count=count)

    def status(self) -> Status:
        self._sweep()
        current = self._generations.current
        return Status(
            sensor=self._sensor.kind,
            enforcing=True,  # the API opens only once the canary has been caught
            node=self._node,
            policy=current.digest,
            policy_file=str(self._watch.path) if self._watch.path else None,
            policy_error=self._policy_error,
            profiles=len(current.profiles),
            rules=len(current.rules),
            agents=len(self._registry.instances),
            events=self._recorder.stored,
            events_lost=self._recorder.lost,
            version=self._version,
            pid=getpid(),
        )
