"""Tells the kernel whose each container is. Until then, its first program waits at the exec."""

import asyncio
import ctypes
import logging
import signal
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_uint64
from pathlib import Path

import psutil

from ebpf_agent import abi, pidfds
from ebpf_agent.agents import cgroups, processes
from ebpf_agent.agents.adoption import GONE
from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.places import Place
from ebpf_agent.agents.registry import Registry
from ebpf_agent.agents.workloads import is_runtime
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.errors import Error
from ebpf_agent.kernel.filesystems import root_cgroup
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.kubernetes import pods
from ebpf_agent.kubernetes.pods import Pod
from ebpf_agent.policy.identity_schema import Selector
from ebpf_agent.policy.selection import Assignment

_PATIENCE = 2  # seconds, as in bpf/selectors.h
_UNKNOWN = "This container started before the API server had told of it, so no selector was tried."
_LATE = "This container ran ungoverned until now: the daemon was down, or did not know it yet."
_MISSED = "Containers started and ended while no daemon could try the pod selectors on them."

log = logging.getLogger(__name__)


class _Key(ctypes.Structure):
    _fields_ = (("cgroup", c_uint64),)


class Gate:
    def __init__(
        self, sensor: Sensor, registry: Registry, enroller: Enroller, recorder: Recorder
    ) -> None:
        self._answers = sensor.maps["containers"]
        self._registry, self._enroller, self._recorder = registry, enroller, recorder
        self._own = Place.of(cgroups.path_of(Path("/proc/self")))
        self._selectors: Sequence[Selector] = ()
        self._pods: Mapping[str, Pod] = {}
        self._waiting: dict[str, set[int]] = {}  # the pids at an exec, by cgroup
        self._sandboxes: dict[str, set[str]] = {}  # what was taken for each pod's, by its UID
        self._record_missed()

    def configure(self, selectors: Sequence[Selector]) -> None:
        self._selectors = selectors
        self._review(self._pods.keys())

    def learn(self, known: Mapping[str, Pod], news: Collection[str]) -> None:
        before, self._pods = self._pods, dict(known)
        news = {uid for uid in news if uid in known and known[uid].differs(before.get(uid))}
        self._sandboxes = {uid: ids for uid, ids in self._sandboxes.items() if uid in known}
        for instance in list(self._registry.instances.values()):
            if (place := instance.place) and place.is_partial and place.pod_uid in news:
                self._enroller.amend(instance, place=self.complete(place, instance.pid))
        self._review(news)

    def complete(self, place: Place, pid: int) -> Place:
        pod = self._pods.get(place.pod_uid or "")
        return pod.complete(place, pid) if pod else place

    def hear(self, plea: abi.Plea, _: bytes) -> None:
        with suppress(*GONE):
            cgroup = cgroups.path_of(Path(f"/proc/{plea.pid}"))
            self._waiting.setdefault(cgroup, set()).add(plea.pid)
            self._settle(cgroup)
            if cgroup in self._waiting:
                asyncio.get_running_loop().call_later(_PATIENCE, self._give_up, cgroup)

    def _give_up(self, cgroup: str) -> None:
        if self._waiting.pop(cgroup, None):
            self._recorder.note("gap", verdict="flag", reason=_UNKNOWN, place=Place.of(cgroup))

    def _review(self, uids: Collection[str]) -> None:
        if self._selectors and uids:
            for cgroup in _occupied():
                if (place := Place.of(cgroup)) and place.pod_uid in uids:
                    self._settle(cgroup)

    def _settle(self, cgroup: str) -> None:
        try:
            key = _key(cgroup)
            if (instance := self._whose(cgroup, key)) is not None:
                self._answers.set(key, abi.Container(0, instance))
                self._waiting.pop(cgroup, None)
        except GONE:
            pass  # a process that is left will ask again, or be found at the pod's next change
        except (Error, OSError) as error:
            log.warning("can't apply the selectors to %s: %s", cgroup, error)

    def _whose(self, cgroup: str, key: _Key) -> int | None:
        """Its instance's number, 0 if it is no agent, or None if that can't be told yet."""
        place = Place.of(cgroup)
        if not place or not self._may_be_selected(place):
            return 0
        holder, waiting = self._holder(place), self._waiting.get(cgroup, set())
        running = _workload(cgroup)
        pids = [*running, *waiting.difference(running)]
        pod = self._pods.get(place.pod_uid or "")
        containers = pod.containers(place.container_id, pids[0]) if pod and pids else None
        if not pod or containers is None:
            return holder.number if holder else None
        sandboxes = self._sandboxes.setdefault(pod.metadata.uid, set())
        if not containers:
            sandboxes.add(place.container_id)
        if not (wanted := pods.assignments(self._selectors, pod, containers)):
            return holder.number if holder else 0
        asked = self._answers.get(key, abi.Container)
        slipped = (asked and asked.deadline) or place.container_id in sandboxes
        with self._or_killed(self.complete(place, pids[0]), pids):
            instance = self._govern(cgroup, holder, pids, wanted)
            if running and not holder and slipped:
                self._recorder.note("gap", instance, verdict="flag", reason=_LATE)
            return instance.number

    def _may_be_selected(self, place: Place) -> bool:
        """A static pod's UID has no dashes. Only its mirror tells of it, which could be forged."""
        uid = place.pod_uid or ""
        return "-" in uid and not (self._own and self._own.pod_uid == uid)

    def _holder(self, place: Place) -> Instance | None:
        for each in self._registry.instances.values():
            if each.is_container and each.place and each.place.container_id == place.container_id:
                return each
        return None

    def _govern(
        self, cgroup: str, holder: Instance | None, pids: list[int], wanted: Sequence[Assignment]
    ) -> Instance:
        enroller = self._enroller
        holder = holder and enroller.extend(holder, wanted)
        # Tagged processes pass the tag on by themselves, so the passes soon find nothing new.
        seen: set[int] = set()
        while pids:
            seen.update(pids)
            tagged = False
            for pid in pids:
                with suppress(*GONE), processes.held(pid) as pidfd:
                    if cgroups.path_of(Path(f"/proc/{pid}")) != cgroup:
                        continue
                    if root := self._root_of(pidfd):
                        root = enroller.extend(root, wanted)
                    if not holder:
                        holder = root or enroller.enclose(pid, pidfd, wanted[0])
                        holder = enroller.extend(enroller.amend(holder, is_container=True), wanted)
                    if not root:
                        self._registry.tag(pidfd, holder)
                        tagged = True
            pids = [pid for pid in _workload(cgroup) if pid not in seen] if tagged else []
        if not holder:
            raise ProcessLookupError
        return holder

    def _root_of(self, pidfd: int) -> Instance | None:
        try:
            instance = self._registry.instance_of(pidfd)
        except Error:  # it is being killed
            raise ProcessLookupError from None
        return instance and self._registry.instances[instance.numbers[0]]

    @contextmanager
    def _or_killed(self, place: Place, pids: Sequence[int]) -> Iterator[None]:
        """A container must not get out of a layer by meeting a limit."""
        try:
            yield
        except Error as error:
            reason = f"The selectors could not be applied to this container: {error}."
            self._recorder.note("kill", verdict="kill", reason=reason, place=place)
            for pid in pids:
                with suppress(*GONE), processes.held(pid) as pidfd:
                    now = Place.of(cgroups.path_of(Path(f"/proc/{pid}")))
                    if now and now.container_id == place.container_id:
                        pidfds.send_signal(pidfd, signal.SIGKILL)
            raise

    def _record_missed(self) -> None:
        """The kernel keeps the questions that no daemon answered."""
        answers = {
            key.cgroup: self._answers.get(key, abi.Container) for key in self._answers.keys(_Key)
        }
        missed = {id for id, answer in answers.items() if answer and answer.deadline}
        for cgroup in _occupied() if missed else ():
            with suppress(FileNotFoundError):
                missed.discard(_key(cgroup).cgroup)
        for id in missed:
            self._answers.discard(_Key(id))
        if missed:
            self._recorder.note("gap", verdict="flag", reason=_MISSED, count=len(missed))


def _key(cgroup: str) -> _Key:
    return _Key((root_cgroup() / cgroup.lstrip("/")).stat().st_ino)


def _occupied() -> list[str]:
    """The cgroups that hold a process, outer ones first."""
    found = set()
    for pid in psutil.pids():
        with suppress(*GONE):
            found.add(cgroups.path_of(Path(f"/proc/{pid}")))
    return sorted(found)


def _workload(cgroup: str) -> list[int]:
    """A container's processes without the runtime's, oldest first."""
    started = {}
    for pid in map(int, (root_cgroup() / cgroup.lstrip("/") / "cgroup.procs").read_text().split()):
        with suppress(*GONE):
            if not is_runtime(pid):
                started[pid] = psutil.Process(pid).create_time()
    return sorted(started, key=lambda pid: (started[pid], pid))
