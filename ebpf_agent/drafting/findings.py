"""What a replay finds: the verdicts that would change, and what the log could not tell."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ebpf_agent.drafting.history import Entry
from ebpf_agent.explain.wording import REFUSALS
from ebpf_agent.policy.model import RuleInfo


class Doubt(Enum):
    """What the log could not tell: the thing that is counted, and what to say of it."""

    UNKNOWN_PROFILE = "operation", "not replayed: the policy lacks the profile {}; try --profile"
    NO_START = "operation", "not replayed: the start of the run is not in the log; try --profile"
    NO_WORKSPACE = "run", "replayed with no ${{workspace}}, since the start is not in the log"
    NOT_FOR_RULES = "operation", "not replayed: unresolved, in quarantine, a raw socket or a rename"
    UNRECORDED_READS = "run", "with no allowed read in the log; add read to the profile's record"
    GAPS = "event", "lost in gaps"
    RETENTION = "event", "of this host removed by retention, perhaps some of these runs'"
    HIDDEN_TEXT = "operation", "judged with a redacted or truncated target or arguments"
    INVOKED_PATH = "exec", "judged by the invoked path, which is guessed from the first argument"
    UNKNOWN_HOST = "connect", "judged by address alone, since no name was recorded"
    RESOLVER = "connect", "to port 53 taken to reach a resolver; allowed lookups are not recorded"
    DECIDER = "operation", "left to a decider, whose answer is unknown"
    REPEATS = "run", "given a mark; a repeat of what was recorded before that is not in the log"
    CALLERS = "rule", "with a condition on the program; only a target's first user is recorded"
    AFTER_REFUSAL = (
        "operation",
        "after a new denial in the same run, which might have gone otherwise",
    )
    AFTER_ADMISSION = "refused operation", "now let through; what would have followed is unknown"


class Change(NamedTuple):
    """A verdict that would not be enforced is in parentheses."""

    was: str
    now: str
    rule: RuleInfo | None  # the new one
    old_rule: str  # given if no new one applies

    @property
    def is_new_denial(self) -> bool:
        return self.now in REFUSALS and self.was not in REFUSALS


@dataclass
class Tally:
    count: int = 0
    examples: dict[tuple[str, str], Entry] = field(default_factory=dict)


@dataclass
class Result:
    replayed: int = 0
    runs: int = 0
    changes: dict[Change, dict[str, Tally]] = field(default_factory=dict)  # then by agent
    doubts: Counter[Doubt] = field(default_factory=Counter)
    unknown_profiles: set[str] = field(default_factory=set)

    def total(self, *, new_denials: bool) -> int:
        groups = (agents for c, agents in self.changes.items() if c.is_new_denial == new_denials)
        return sum(tally.count for agents in groups for tally in agents.values())
