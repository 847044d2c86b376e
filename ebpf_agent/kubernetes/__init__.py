"""Containers and pods: whose they are, and which of them are agents."""

import os
from pathlib import Path

from ebpf_agent.abi import PleaKind
from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.registry import Registry
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.errors import Error, InputError
from ebpf_agent.kernel.filesystems import root_cgroup
from ebpf_agent.kernel.pleas import Pleas
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.policy.model import Policy
lazy from ebpf_agent.kubernetes.cluster import serve
lazy from ebpf_agent.kubernetes.gate import Gate
lazy from ebpf_agent.kubernetes.reports import Reports

CREDENTIALS = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Kubernetes:
    def __init__(
        self,
        sensor: Sensor,
        pleas: Pleas,
        registry: Registry,
        enroller: Enroller,
        recorder: Recorder,
        node: str,
    ) -> None:
        self._node = node
        self._in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ and CREDENTIALS.exists()
        if self._in_cluster:
            _check_cgroup_namespace()
            self._gate, self._reports = Gate(sensor, registry, enroller, recorder), Reports()
            pleas.listeners[PleaKind.CONTAINER] = self._gate.hear
            enroller.complete = self._gate.complete
            recorder.watchers.append(self._reports.hear)

    def check(self, policy: Policy) -> None:
        """Before each load. An Error refuses the policy."""
        for selector in policy.pod_selectors[:1]:
            where = f"{policy.file}: the selector {selector.id!r} matches pods"
            if not self._in_cluster:
                raise InputError(
                    f"{where}, but this daemon is not in a cluster. Run it as the DaemonSet, or "
                    "match containers by cgroup."
                )
            if root_cgroup() != Path("/sys/fs/cgroup"):
                raise InputError(f"{where}, which needs a node with cgroup v2")

    def configure(self, policy: Policy) -> None:
        """Once the policy is in force and the programs are attached."""
        if self._in_cluster:
            self._gate.configure(policy.pod_selectors)

    async def run(self) -> None:
        """Until it is cancelled."""
        if self._in_cluster:
            daemon_set = os.environ.get("EBPF_AGENT_DAEMONSET", "")
            await serve(CREDENTIALS, self._node, daemon_set, self._gate, self._reports)


def _check_cgroup_namespace() -> None:
    """In a pod's own, we would see neither the node's containers nor their packets."""
    shared = Path("/proc/self/ns/cgroup").samefile("/proc/1/ns/cgroup")
    if not shared or (root_cgroup() / "cgroup.type").exists():  # only the real root has no type
        raise Error(
            "in a pod the daemon needs hostPID, the node's /sys/fs/cgroup and its cgroup "
            "namespace. Start it as the Helm chart does."
        )
