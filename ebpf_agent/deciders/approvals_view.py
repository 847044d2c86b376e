"""A request for approval as people see it. The daemon and its clients share this type."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Approval:
    """Holds no secrets. Times are nanoseconds since 1970."""

    id: str
    state: str  # waiting, approved, rejected or revoked
    agent: str
    instance: str
    lineage: Sequence[str]
    user: str
    op: str
    target: str
    args: Sequence[str]
    cwd: str
    program: str
    rule: str
    reason: str  # the rule's
    marks: Sequence[str]
    asked: int
    held: int  # operations that wait for it now
    expires: int | None  # None while one does
    approver: str | None
    reusable: bool  # approved until it expires, and not for one use
    may_decide: bool

    @property
    def operation(self) -> str:
        """Quoted, so that one argument can't pass for two."""
        return f"{self.op} {shlex.join([self.target, *self.args[1:]])}"
