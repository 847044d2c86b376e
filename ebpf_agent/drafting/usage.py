"""Gathers what an agent used and what it was refused, in memory that grows with its directories."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from ebpf_agent.abi import Op, RuleFlag
from ebpf_agent.drafting import history, names, places
from ebpf_agent.drafting.history import Binding, Entry, Gaps, Instances
from ebpf_agent.drafting.judge import Judge
from ebpf_agent.drafting.paths import Generaliser
from ebpf_agent.drafting.peers import Peer, peer_of
from ebpf_agent.drafting.places import WORKSPACE, Path
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.model import Policy

_BASELINE = Binding("baseline")
_CROWD = 32  # this many files of a directory, whatever their names, stand for all of them
_MAX_ARGS = 16


class Usage:
    def __init__(self, built_in: Policy, compiled: Compiled) -> None:
        rules = (rule for layer in built_in.layers.values() for rule in layer.rules)
        self.paths = Generaliser(
            glob for rule in rules if rule.refuses and Op.READ in rule.ops for glob in rule.paths
        )
        self.agent = ""
        self.runs: set[str] = set()
        self.lost = 0
        self.left_out: Counter[str] = Counter()  # operations, by the rule that objected
        self.unspellable: set[str] = set()
        self.used_proxy = False
        self.refused_commands: defaultdict[Path, set[tuple[str, ...]]] = defaultdict(set)
        # What baseline opens only to some programs, by op and program.
        self.entrusted: defaultdict[tuple[str, str], set[Path]] = defaultdict(set)

        # These are by op. Whatever was flagged or sent to a decider counts as refused.
        self.used: defaultdict[str, set[Path]] = defaultdict(set)
        self.trees: defaultdict[str, set[Path]] = defaultdict(set)
        self.refused: defaultdict[str, set[Path]] = defaultdict(set)
        self.peers: defaultdict[str, set[Peer]] = defaultdict(set)
        self.refused_peers: defaultdict[str, set[Peer]] = defaultdict(set)
        self.abstract: defaultdict[str, set[str]] = defaultdict(set)
        self.refused_abstract: defaultdict[str, set[str]] = defaultdict(set)

        self._judge = Judge(compiled)
        self._judge_of_own_servers = self._judge.without(RuleFlag.SPARES_OWN)
        self._workspace = lru_cache(4096)(self._usable_workspace)
        self._directory = lru_cache(1 << 16)(self._survey)
        self._instances = Instances()
        self._entries: defaultdict[tuple[str, Path], set[str]] = defaultdict(set)

    def gather(self, entries: Iterable[Entry]) -> None:
        gaps, first, last = Gaps(), "", ""
        for entry in entries:
            if entry.op in history.LOSSES:
                gaps.add(entry)
                continue
            first, last = first or entry.time, entry.time
            if entry.op in history.OPERATIONS:
                self.agent = self.agent or entry.agent
                self.runs.add(entry.instance)
                self._take(entry)
            else:
                self._instances.follow(entry)
        self.lost = gaps.between(first, last)
        for (op, directory), used in self._entries.items():
            self.used[op].update((*directory, n) for n in (used if len(used) < _CROWD else ["*"]))

    def _take(self, entry: Entry) -> None:
        op, target = entry.op, entry.target
        objection = "" if entry.verdict == "allow" and not entry.decider else entry.rule or "?"
        if not target or (objection and not history.is_for_rules(entry)):
            self.left_out[objection] += entry.count
            return
        if target[0] == "/":
            objection = self._take_path(entry, objection)
        elif target[0] == "@":
            (self.refused_abstract if objection else self.abstract)[op].add(target)
        elif op in ("connect", "listen") and not history.reaches_resolver(entry):
            if peer := peer_of(entry):
                (self.refused_peers if objection else self.peers)[op].add(peer)
                self.used_proxy |= target.startswith(f"{entry.host}:")
            elif not objection:
                self.unspellable.add(entry.host or target)
        if objection:
            self.left_out[objection] += entry.count

    def _take_path(self, entry: Entry, objection: str) -> str:
        """Return the id of the rule that objects to the operation, if any does."""
        op, target = entry.op, entry.target
        own = self._instances.of(entry).top.own
        workspace = self._workspace(own and own.workspace)
        verdict = self._judge.verdict(_BASELINE, entry)
        if op == "connect" and places.locate(target, workspace) in self.used["listen"]:
            verdict = self._judge_of_own_servers.verdict(_BASELINE, entry)
        if verdict.action and verdict.rule:
            objection = objection or verdict.rule.id
            if verdict.refused:
                return objection  # as it will go on doing
        if objection:
            path = places.locate(target, workspace)
            self.refused[op].add(path)
            if op == "exec":
                self.refused_commands[path].add(entry.args[1 : 1 + _MAX_ARGS])
        elif op in ("read", "write"):
            self._take_file(
                entry, workspace if workspace and target.startswith(workspace) else None
            )
        else:
            self.used[op].add(places.locate(target, workspace))
        return objection

    def _take_file(self, entry: Entry, workspace: str | None) -> None:
        op, target = entry.op, entry.target
        parent, _, name = target.rpartition("/")
        directory, tree, is_open = self._directory(op, parent, workspace)
        if tree and not places.is_secret(name):
            self.trees[op].add(tree)
        elif is_open and target != workspace and not places.is_secret(name):
            if len(entries := self._entries[op, directory]) < _CROWD:
                entries.add(name)
        elif entry.program and self._judge.verdict(_BASELINE, replace(entry, program="")).refused:
            self.entrusted[op, entry.program].add(places.locate(target, workspace))
        else:
            self.used[op].add(places.locate(target, workspace))

    def _usable_workspace(self, workspace: str | None) -> str | None:
        """A home or /etc is too much to grant whole, even if the agent was started there."""
        path = places.locate(workspace or "/", None)[: places.MAX_DEPTH]
        return None if places.is_mixed(path) or self.paths.shut_below(path) else workspace

    def _survey(self, op: str, name: str, workspace: str | None) -> tuple[Path, Path | None, bool]:
        path = places.locate(name, workspace)
        return (
            path,
            self._whole_tree(op, path),
            self.paths.is_open(path) and not places.in_secret_tree(path),
        )

    @staticmethod
    def _whole_tree(op: str, path: Path) -> Path | None:
        """Return a pattern for the tree that one use of this directory is reason to grant."""
        if places.in_secret_tree(path):
            return None
        if path[0] == WORKSPACE:
            return WORKSPACE, "**"
        root = places.software_tree(path)
        if not root or not all(map(names.can_spell, root[1:])):
            return None
        if (
            root[:2] in places.TEMPORARY
            or root[:3] in places.TEMPORARY
            or places.holds_secrets(root)
        ):
            return None
        if op == "read":
            return *root, "**"
        return (*root, "**", "__pycache__", "**") if "__pycache__" in path[len(root) :] else None
