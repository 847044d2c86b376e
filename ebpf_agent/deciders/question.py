"""What a decider is asked, and what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from ebpf_agent.audit.redact import redact, redact_args
from ebpf_agent.errors import Error


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """One operation of one agent, as the kernel saw it."""

    agent: str
    instance: str
    rule: str
    op: str  # exec, read, write, connect or listen
    target: str
    args: Sequence[str] = ()
    cwd: str = ""
    program: str = ""  # the caller
    user: str = ""
    uid: int
    identity: str = ""
    lineage: Sequence[str] = ()  # IDs, from the root agent down to this one
    team: str = ""
    marks: Sequence[str] = ()
    pod: Mapping[str, str] | None = None
    owner: int = 0  # the user who started the instance
    reason: str = ""  # the rule's

    def redacted(self) -> Self:
        """The form that may leave the daemon."""
        return replace(
            self,
            target=redact(self.target),
            args=redact_args(list(self.args)),
            cwd=redact(self.cwd),
            program=redact(self.program),
        )


@dataclass(frozen=True, slots=True)
class Answer:
    allowed: bool
    reason: str = ""
    approval: str = ""  # the ID of the approval that gave it, here or at a gateway
    approver: str = ""
    lifetime: float = 0  # seconds for which it holds for an equal question
    needs_person: bool = False  # neither yes nor no; `Deciders.ask` never returns it


class DeciderError(Error):
    """The decider gave no answer."""
