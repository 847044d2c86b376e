"""The policy in force, and what is needed to explain verdicts that earlier ones gave."""

from collections.abc import Collection
from itertools import count

import msgspec

from ebpf_agent.abi import MAX_MARKS
from ebpf_agent.errors import Error, InputError
from ebpf_agent.kernel.pins import Notes
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.policy.compiler import Compiled, first_mark_bits, mark_names
from ebpf_agent.policy.model import Policy, RuleInfo
from ebpf_agent.policy.selection import Assignment


class Generation(msgspec.Struct, frozen=True):
    number: int
    digest: str
    profiles: dict[str, int]  # a profile keeps its number, by which agents' slots refer to it
    rules: list[RuleInfo]
    marks: dict[str, int]  # likewise a mark keeps its bit, while an agent may have it
    assignments: tuple[Assignment, ...] = ()  # of its selectors, in their order
    era: int = 0  # the generation since which answers hold

    def mark_names(self, bits: int) -> list[str]:
        return mark_names(self.marks, bits)


class Generations:
    def __init__(self, sensor: Sensor, notes: Notes) -> None:
        self._sensor, self._notes = sensor, notes
        self.by_number = {each.number: each for each in notes.read("policy-*", Generation)}

    @property
    def current(self) -> Generation:
        return self.by_number[max(self.by_number)]

    def assignments(self, prints: Collection[int]) -> list[Assignment]:
        """Those that have these prints, in the policy's order."""
        newest_first = (self.by_number[number] for number in sorted(self.by_number, reverse=True))
        known = dict.fromkeys(each for one in newest_first for each in one.assignments)
        return [each for each in known if each.print in prints]

    def numbering(self, policy: Policy) -> dict[str, int]:
        earlier = self.current.profiles if self.by_number else {}
        kept = {name: number for name, number in earlier.items() if name in policy.profiles}
        free = (number for number in count() if number not in kept.values())
        return kept | {name: next(free) for name in policy.profiles if name not in kept}

    def mark_bits(self, policy: Policy, in_use: int) -> dict[str, int]:
        """An agent may yet gain any mark that the policy in force sets."""
        if not self.by_number:
            return first_mark_bits(policy)
        wanted = {*policy.marks, *(rule.mark for rule in self.current.rules)}
        bits = {n: bit for n, bit in self.current.marks.items() if n in wanted or bit & in_use}
        free = [1 << index for index in range(MAX_MARKS) if 1 << index not in bits.values()]
        new = [name for name in policy.marks if name not in bits]
        if len(new) > len(free):
            raise InputError(
                f"{policy.file}: with those that running agents have, it is over the limit of "
                f"{MAX_MARKS} marks. End some of them first."
            )
        return bits | dict(zip(new, free, strict=False))

    def install(
        self, policy: Policy, compiled: Compiled, in_use: Collection[str], *, keep_answers: bool
    ) -> None:
        if missing := sorted(set(in_use) - policy.profiles.keys()):
            raise InputError(
                f"{policy.file or 'the built-in policy'}: running agents use the profile "
                f"{missing[0]!r}, which is missing. Put it back, or end them first."
            )
        number = max(self.by_number, default=0) + 1
        assignments = tuple(each.assignment for each in policy.criteria if each.assignment)
        same = keep_answers and self.by_number and compiled.rules == self.current.rules
        era = self.current.era if same else number
        generation = Generation(
            number,
            policy.digest,
            compiled.numbers,
            compiled.rules,
            compiled.marks,
            assignments,
            era,
        )
        self._notes.write(f"policy-{number}", generation)
        try:
            self._sensor.install(number, era, policy, compiled)
        except OSError as error:
            self._notes.remove(f"policy-{number}")
            raise Error(f"the kernel would not take the policy: {error.strerror}") from error
        self.by_number[number] = generation

    def forget_earlier(self) -> None:
        """For when the ring holds no record of theirs."""
        for number in sorted(self.by_number)[:-1]:
            self._notes.remove(f"policy-{number}")
            del self.by_number[number]
