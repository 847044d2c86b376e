"""Containers and pods: whose they are, and which of them are agents."""

from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.registry import Registry
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.kernel.pleas import Pleas
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.policy.model import Policy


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

    def check(self, policy: Policy) -> None:
        """Before each load. An Error refuses the policy."""

    def configure(self, policy: Policy) -> None:
        """Once the policy is in force and the programs are attached."""

    async def run(self) -> None:
        """Until it is cancelled."""
