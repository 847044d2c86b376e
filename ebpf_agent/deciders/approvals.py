"""Questions that wait for a person."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from ebpf_agent.deciders.question import Answer, DeciderError, Question

if TYPE_CHECKING:
    from ebpf_agent.agents.instance import Instance
    from ebpf_agent.policy.decider_schema import Decider


class Approvals:
    def __init__(
        self, node: str, instances: Mapping[int, "Instance"], note: Callable[..., None]
    ) -> None:
        """`note` is `Recorder.note`."""

    async def ask(self, question: Question, config: "Decider") -> Answer:
        """Takes the unredacted question. Cancelled when the operation no longer waits."""
        raise DeciderError("nobody can be asked yet")

    def dismiss(self, instances: Collection["Instance"]) -> None:
        """These have ended."""

    def policy_changed(self) -> None:
        """The digest of the policy in force is another."""

    async def close(self) -> None:
        """The daemon is stopping."""
