"""What each kind of decider implements."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from ebpf_agent.deciders.question import Answer, DeciderError, Question

BATCH_BYTES = 60_000  # agentguard refuses a body over 64 KiB


class TransientError(DeciderError):
    """The same question may fare better in a moment."""


class Client(ABC):
    """Is built in a thread, where it reads its files and may raise `InputError`.

    It is given redacted questions, and a call that takes too long is cancelled.
    """

    trouble = ""  # what would explain a timeout now

    async def start(self) -> None:  # noqa: B027
        """Does what the first question should not wait for."""

    @abstractmethod
    async def ask(self, question: Question) -> Answer: ...

    def bytes_in_batch(self, question: Question) -> int:
        """`BATCH_BYTES` or more for a question that must go alone."""
        return BATCH_BYTES

    def batch_key(self, question: Question) -> Hashable:
        """No two questions of a batch have the same."""
        return id(question)

    async def ask_batch(self, questions: Sequence[Question]) -> Sequence[Answer | DeciderError]:
        raise NotImplementedError

    async def close(self) -> None:  # noqa: B027
        """Comes after the last question."""
