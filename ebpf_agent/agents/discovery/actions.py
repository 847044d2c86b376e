"""What is done to an agent once it is found: `ungoverned`'s action, and making sub-agents."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ebpf_agent import pidfds
from ebpf_agent.agents.discovery import trails
from ebpf_agent.agents.discovery.findings import Finding
from ebpf_agent.agents.discovery.ledger import Ledger, joined
from ebpf_agent.agents.discovery.trails import Sighting, Trails
from ebpf_agent.agents.discovery.verdicts import Verdict
from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.agents.workloads import Workload, matches
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.errors import Error, InputError
from ebpf_agent.policy.model import Policy

OBSERVING = "baseline-observe"

log = logging.getLogger(__name__)


class Actions:
    def __init__(
        self,
        registry: Registry,
        enroller: Enroller,
        recorder: Recorder,
        ledger: Ledger,
        trails: Trails,
    ) -> None:
        self._registry, self._enroller, self._recorder = registry, enroller, recorder
        self._ledger, self._trails = ledger, trails
        self._policed: set[int] = set()  # the instances that this policy has been applied to
        self._policed_at: int | None = None  # the registry's revision

    def configure(self, policy: Policy) -> None:
        self._wanted, self._digest = policy.ungoverned, policy.digest
        self._policed, self._policed_at = set(), None
        # An earlier policy may have left these as they were.
        for pid, (start, name) in list(self._ledger.roots.items()):
            if (finding := self._ledger.live[name]).state == "ungoverned":
                with acting_on(pid), trails.held(pid, start) as pidfd:
                    if not self._ignores_process(pid):
                        self._adopt(pid, pidfd, finding)

    def ignores(self, chain: list[Sighting]) -> bool:
        ignored = self._wanted.ignore
        return any(matches(match, seen.workload()) for match in ignored for seen in chain)

    def _ignores_process(self, pid: int) -> bool:
        if seen := self._trails.sighting(pid):
            return self.ignores([seen])
        with suppress(ProcessLookupError):
            return any(matches(match, Workload.of(pid)) for match in self._wanted.ignore)
        return False

    def take(self, chain: list[Sighting], finding: Finding) -> None:
        """Adopts the outermost process that is left: a wrapper may exit before its agent."""
        for each in reversed(chain):
            with suppress(ProcessLookupError), trails.held(each.pid, each.start) as pidfd:
                self._adopt(each.pid, pidfd, finding)
                return

    def _adopt(self, pid: int, pidfd: int, finding: Finding) -> None:
        action = self._wanted.action
        if action == "inventory" or self._registry.is_tagged(pidfd):
            return
        try:
            instance = self._enroller.adopt(
                pid,
                pidfd,
                finding.id.partition("@")[0],
                self._wanted.profile if action == "govern" else OBSERVING,
                name=finding.instance,
                identity=finding.identity,
                state="ungoverned",
                evidence=finding.evidence,
                wrapped=finding.wrapped,
            )
        except Error as error:
            # Using up one's instances is no way out. An InputError spares the daemon's ancestors.
            if action == "kill" and not isinstance(error, InputError):
                pidfds.send_signal(pidfd, signal.SIGKILL)
            raise
        self.police(instance)

    def make_sub_agent(self, parent: Instance, root: Sighting, verdict: Verdict) -> None:
        with trails.held(root.pid, root.start) as pidfd:
            self._enroller.adopt(
                root.pid,
                pidfd,
                verdict.id,
                parent.profile,
                state=parent.state,
                evidence=verdict.evidence,
                wrapped=verdict.wrapped,
            )

    def amend(self, instance: Instance, evidence: tuple[str, ...], *, wrapped: bool) -> None:
        evidence, wrapped = joined(instance.evidence, evidence), instance.wrapped or wrapped
        if (evidence, wrapped) != (instance.evidence, instance.wrapped):
            instance = self._enroller.amend(instance, evidence=evidence, wrapped=wrapped)
            if instance.name in self._ledger.live:
                self._ledger.follow(instance)

    def police_newcomers(self) -> None:
        if self._policed_at == self._registry.revision:
            return
        instances, self._policed_at = self._registry.instances, self._registry.revision
        self._policed.intersection_update(instances)
        for number in sorted(instances.keys() - self._policed):
            with acting_on(instances[number].pid):
                self.police(instances[number])

    def police(self, instance: Instance) -> None:
        """Applies the action to an instance that nobody vouches for. Any other is left alone."""
        self._policed.add(instance.number)
        if instance.ancestors:
            return
        if instance.state == "ungoverned":
            if not instance.evidence:  # the kernel tagged it at its exec
                evidence = (f"is the program of {instance.id}",)
                instance = self._enroller.amend(instance, evidence=evidence)
            self._ledger.follow(instance)
        elif instance.identity != "claimed":
            return
        strict = self._wanted.action in ("govern", "kill")
        if instance.admitted or not strict or self._ignores_process(instance.pid):
            return
        if self._wanted.action == "govern":
            self._enroller.bind(instance, self._wanted.profile)
        elif self._registry.strike([instance.number]):
            self._recorder.note(
                "kill",
                instance,
                uid=instance.owner,
                pid=instance.pid,
                verdict="kill",
                policy=self._digest,
                reason="Nobody vouches for this agent, and `ungoverned.action` is kill.",
            )


@contextmanager
def acting_on(pid: int) -> Iterator[None]:
    """One process that can't be dealt with must not stop the daemon."""
    try:
        yield
    except ProcessLookupError:
        pass  # too late to act; any finding has been made
    except (Error, OSError) as error:
        log.warning("can't act on the agent with pid %d: %s", pid, error)
