"""The walker's verdicts on logged operations, fast enough for millions.

Paths and arguments for which the automata emit the same lists get the same verdict, so the walker
is asked about only the first of them.
"""

from functools import lru_cache

from msgspec.structs import replace

from ebpf_agent import abi
from ebpf_agent.abi import Automaton, RuleFlag
from ebpf_agent.drafting.history import Binding, Entry
from ebpf_agent.policy import walker
from ebpf_agent.policy.cells import Cells
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.model import RuleInfo
from ebpf_agent.policy.walker import Verdict

_REMEMBERED = 1 << 16
_NOTHING: frozenset[int] = frozenset()
NO_MARKS: frozenset[str] = frozenset()

Emitted = tuple[frozenset[int], ...]


class Judge:
    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self._verdicts: dict[object, Verdict] = {}
        self._moves = _Moves(compiled.cells)
        self._walk = lru_cache(_REMEMBERED)(self._walk_anew)
        self._directory = lru_cache(_REMEMBERED)(self._walk_directory)
        self._emitted = lru_cache(_REMEMBERED)(self._walk_path)
        self._reads_arguments = compiled.starts[Automaton.ARGUMENT]

    def rules_with(self, flag: RuleFlag) -> set[RuleInfo]:
        pairs = zip(self.compiled.rules, self.compiled.entries, strict=True)
        return {info for info, entry in pairs if entry.flags & flag}

    def without(self, flag: RuleFlag) -> Judge:
        entries = [abi.Rule() if entry.flags & flag else entry for entry in self.compiled.entries]
        return Judge(replace(self.compiled, entries=entries))

    def verdict(
        self,
        binding: Binding,
        entry: Entry,
        marks: frozenset[str] = NO_MARKS,
        invoked: str | None = None,
    ) -> Verdict:
        op, target, workspace = entry.op, entry.target, binding.workspace
        subject: object = target
        if target[0] == "/":
            is_within = workspace and target.startswith(workspace)
            subject = self._emitted(target, workspace if is_within else None)
        if op == "exec":
            second = invoked and self._emitted(invoked, workspace)
            subject = subject, second, self._walk_arguments(entry.args)
        elif op == "connect" and target == entry.host:
            op = "lookup"
        key = binding.profile, op, subject, entry.host, entry.program, marks
        verdict = self._verdicts.get(key)
        if verdict is None:
            if len(self._verdicts) == _REMEMBERED:
                self._verdicts.clear()
            verdict = self._verdicts[key] = walker.check(
                self.compiled,
                binding.profile,
                op,
                target,
                entry.args[1:],
                program=entry.program,
                workspace=workspace,
                invoked=invoked,
                host=entry.host,
                marks=marks,
            )
        return verdict

    def _walk_path(self, path: str, workspace: str | None) -> object:
        directory, _, name = path.rpartition("/")
        if not name or path == workspace:
            return path, workspace
        emitted, states = self._directory(directory, workspace)
        last = f"{name}/\0"
        return emitted, *[self._walk(state, last)[1] for state in states]

    def _walk_directory(self, directory: str, workspace: str | None) -> tuple[Emitted, list[int]]:
        """Return what was emitted, and the states that are still alive."""
        subject = f"{directory}/"
        subjects = {Automaton.ANCHORED: subject, Automaton.FLOATING: subject}
        if workspace and subject.startswith(f"{(root := workspace.rstrip('/'))}/"):
            subjects[Automaton.WORKSPACE] = subject[len(root) :]
        walks = [self._walk_on(self.compiled.starts[key], text) for key, text in subjects.items()]
        return tuple(emitted for _, emitted in walks), [state for state, _ in walks if state]

    def _walk_on(self, state: int, text: str) -> tuple[int, frozenset[int]]:
        """Go name by name, since directories share many."""
        emitted = _NOTHING
        for name in text.split("/")[:-1]:
            if not state:
                break
            state, more = self._walk(state, f"{name}/")
            emitted |= more
        return state, emitted

    def _walk_arguments(self, args: tuple[str, ...]) -> Emitted:
        if not (start := self._reads_arguments):
            return ()
        return tuple(filter(None, [self._walk(start, f"{word}\0")[1] for word in args[1:]]))

    def _walk_anew(self, state: int, text: str) -> tuple[int, frozenset[int]]:
        moves, emitted = self._moves, _NOTHING
        for byte in text.encode(errors="surrogateescape"):
            state, more = moves[state << 8 | byte]
            if more:
                emitted |= more
        return state, emitted


class _Moves(dict[int, tuple[int, frozenset[int]]]):
    """For a state and a byte, the next state and what it emits."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells

    def __missing__(self, key: int) -> tuple[int, frozenset[int]]:
        state, emitted = self._cells.walk(key >> 8, bytes([key & 0xFF]))
        return self.setdefault(key, (state, frozenset(emitted)))
