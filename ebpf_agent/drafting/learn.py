"""Drafts a least-privilege profile from what an agent did."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec.structs import replace

from ebpf_agent.abi import Op, RuleFlag
from ebpf_agent.drafting import history, names, peers, places
from ebpf_agent.drafting.draft import Draft, profile_name
from ebpf_agent.drafting.history import Binding, Entry, Gaps, Instances
from ebpf_agent.drafting.judge import Judge
from ebpf_agent.drafting.paths import Generaliser, Patterns, fewest, spell
from ebpf_agent.drafting.places import WORKSPACE, Path
from ebpf_agent.errors import InputError
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.model import Policy

_BASELINE = Binding("baseline")
_MAX_REFUSED_COMMANDS = 10  # of one program that was also allowed; beyond it, that is left out
_CROWD = 32  # this many files of a directory, whatever their names, stand for all of them
_MAX_ARGS = 16
_MAX_PATTERN = 1000  # characters, of up to 4 bytes
_SHOWN = 3


class Learner:
    def __init__(self, built_in: Policy, compiled: Compiled) -> None:
        self._judge = Judge(compiled)
        self._judge_of_own_servers = self._judge.without(RuleFlag.SPARES_OWN)
        rules = (rule for layer in built_in.layers.values() for rule in layer.rules)
        self._paths = Generaliser(
            glob for rule in rules if rule.refuses and Op.READ in rule.ops for glob in rule.paths
        )
        self._workspace = lru_cache(4096)(self._usable_workspace)
        self._directory = lru_cache(1 << 16)(self._survey)
        self._instances = Instances()
        self._used: defaultdict[str, set[Path]] = defaultdict(set)  # by op
        self._entries: defaultdict[tuple[str, Path], set[str]] = defaultdict(set)
        self._trees: defaultdict[str, set[Path]] = defaultdict(set)
        self._refused: defaultdict[str, set[Path]] = defaultdict(set)
        self._refused_commands: defaultdict[Path, set[tuple[str, ...]]] = defaultdict(set)
        self._entrusted: defaultdict[tuple[str, str], set[Path]] = defaultdict(set)
        self._peers: defaultdict[str, set[peers.Peer]] = defaultdict(set)
        self._refused_peers: defaultdict[str, set[peers.Peer]] = defaultdict(set)
        self._abstract: defaultdict[str, set[str]] = defaultdict(set)
        self._left_out: Counter[str] = Counter()  # operations, by the rule that objected
        self._unspellable: set[str] = set()
        self._used_proxy = False

    def learn(self, entries: Iterable[Entry], name: str | None) -> Draft:
        gaps, first, last, agent, seen = Gaps(), "", "", "", set()
        for entry in entries:
            if entry.op in history.LOSSES:
                gaps.add(entry)
                continue
            first, last = first or entry.time, entry.time
            if entry.op in history.OPERATIONS:
                agent = agent or entry.agent
                seen.add(entry.instance)
                self._take(entry)
            else:
                self._instances.follow(entry)
        for (op, directory), used in self._entries.items():
            self._used[op].update((*directory, n) for n in (used if len(used) < _CROWD else "*"))
        if not agent:
            raise InputError("the log has no operation of that agent; see `ebpf-agent events`")
        if not (self._used["read"] or self._trees["read"]):
            raise InputError(
                f"the log has no allowed read of {agent}; run it again under a profile "
                "with record: [exec, read, write, connect]"
            )
        runs = "1 run" if len(seen) == 1 else f"{len(seen)} runs"
        draft = Draft(
            name or profile_name(agent.rpartition("/")[2].partition("@")[0]),
            f"Learned from {runs} of {agent}. Read it, and try it with `ebpf-agent policy sim`.",
            default=dict.fromkeys(("exec", "file", "connect", "listen", "socket"), "deny"),
        )
        self._draft_paths(draft)
        self._draft_peers(draft)
        draft.notes += self._notes(gaps.between(first, last))
        return draft

    def _take(self, entry: Entry) -> None:
        op, target = entry.op, entry.target
        objection = "" if entry.verdict == "allow" and not entry.decider else entry.rule or "?"
        if not target or (objection and not history.is_for_rules(entry)):
            self._left_out[objection] += entry.count
            return
        if target[0] == "/":
            objection = self._take_path(entry, objection)
        elif target[0] == "@":
            self._abstract[f"refused {op}" if objection else op].add(target)
        elif op in ("connect", "listen") and not history.reaches_resolver(entry):
            if peer := peers.peer_of(entry):
                (self._refused_peers if objection else self._peers)[op].add(peer)
                self._used_proxy |= target.startswith(f"{entry.host}:")
            elif not objection:
                self._unspellable.add(entry.host or target)
        if objection:
            self._left_out[objection] += entry.count

    def _take_path(self, entry: Entry, objection: str) -> str:
        """Return the id of the rule that objects to the operation, if any does."""
        op, target = entry.op, entry.target
        own = self._instances.of(entry).top.own
        workspace = self._workspace(own and own.workspace)
        verdict = self._judge.verdict(_BASELINE, entry)
        if op == "connect" and places.locate(target, workspace) in self._used["listen"]:
            verdict = self._judge_of_own_servers.verdict(_BASELINE, entry)
        if verdict.action and verdict.rule:
            objection = objection or verdict.rule.id
            if verdict.refused:
                return objection  # as it will go on doing
        if objection:
            path = places.locate(target, workspace)
            self._refused[op].add(path)
            if op == "exec":
                self._refused_commands[path].add(entry.args[1 : 1 + _MAX_ARGS])
        elif op in ("read", "write"):
            self._take_file(
                entry, workspace if workspace and target.startswith(workspace) else None
            )
        else:
            self._used[op].add(places.locate(target, workspace))
        return objection

    def _take_file(self, entry: Entry, workspace: str | None) -> None:
        op, target = entry.op, entry.target
        parent, _, name = target.rpartition("/")
        directory, tree, is_open = self._directory(op, parent, workspace)
        if tree and not places.is_secret(name):
            self._trees[op].add(tree)
        elif is_open and target != workspace and not places.is_secret(name):
            if len(entries := self._entries[op, directory]) < _CROWD:
                entries.add(name)
        elif entry.program and self._judge.verdict(_BASELINE, replace(entry, program="")).refused:
            self._entrusted[op, entry.program].add(places.locate(target, workspace))
        else:
            self._used[op].add(places.locate(target, workspace))

    def _usable_workspace(self, workspace: str | None) -> str | None:
        """A home or /etc is too much to grant whole, even if the agent was started there."""
        path = places.locate(workspace or "/", None)[: places.MAX_DEPTH]
        return None if places.is_mixed(path) or self._paths.shut_below(path) else workspace

    def _survey(self, op: str, name: str, workspace: str | None) -> tuple[Path, Path | None, bool]:
        path = places.locate(name, workspace)
        return (
            path,
            self._whole_tree(op, path),
            self._paths.is_open(path) and not places.in_secret_tree(path),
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
        return (*root, "**", "__pycache__", "**") if "__pycache__" in path else None

    def _draft_paths(self, draft: Draft) -> None:
        used = {op: self._used[op] - self._refused[op] for op in history.OPERATIONS}
        writable = self._trees["write"] | self._paths.patterns(used["write"], written=True)
        # What can be written can be read, or the kernel would refuse to rename it to what can.
        own = Patterns(writable)
        secrets = {
            path
            for path in used["read"]
            if places.is_secret(path[-1]) or places.in_secret_tree(path)
        }
        others = {path for path in used["read"] - secrets if not own.match(path)}
        readable = self._trees["read"] | self._paths.patterns(others, written=False)

        self._draft_programs(draft, writable, own)
        for op, granted in ("read", Patterns(readable | writable)), ("write", own):
            if covered := [path for path in self._refused[op] if granted.match(path)]:
                condition = {"path": _widened(covered), "access": op}
                draft.add(f"refused-{op}s", "deny", file=condition)
        for number, ((op, program), paths) in enumerate(sorted(self._entrusted.items()), 1):
            listed = fewest(set(self._paths.stable(paths, written=False)))
            if listed and all(map(names.can_spell, program.split("/")[1:])):
                condition = {"path": listed, "access": op}
                draft.add(f"credentials-{number}", "allow", file=condition, by_program=program)
        if listed := fewest(self._paths.secrets(secrets, own)):
            draft.add("secrets-in-use", "allow", file={"path": listed, "access": "read"})
        draft.add(
            "no-secrets",
            "deny",
            file={"path": list(places.SECRETS), "access": "read"},
            reason="A file of this name may hold credentials.",
        )
        if writable:
            draft.add("read-and-write", "allow", file={"path": fewest(writable)})
        if listed := fewest(readable, beside=writable):
            draft.add("read-only", "allow", file={"path": listed, "access": "read"})
        for op in "connect", "listen":
            made = {path for path in used[op] if own.match(path) or path in used["listen"]}
            sockets = {*self._paths.stable(made, written=True)}
            sockets.update(self._paths.stable(used[op] - made, written=False))
            if listed := fewest(sockets) + self._abstract_names(op):
                draft.add(f"{op}-sockets", "allow", **{op: {"socket": listed}})

    def _draft_programs(self, draft: Draft, writable: set[Path], own: Patterns) -> None:
        refused = set(self._refused["exec"])
        for program in sorted(refused & self._used["exec"]):
            commands = self._refused_commands[program]
            if all(commands) and len(commands) <= _MAX_REFUSED_COMMANDS:
                refused.remove(program)
                for args in sorted(commands):
                    condition = {"program": _widened([program]), "args": _argument_globs(args)}
                    draft.add(f"refused-command-{len(draft.rules) + 1}", "deny", exec=condition)
        programs = self._used["exec"] - refused
        built = {path for path in programs if own.match(path)}
        patterns = set(self._paths.stable(programs - built, written=False))
        if built:
            # It can run whatever it writes, by giving that the name of what it built.
            patterns.update(filter(_is_working_space, writable))
            patterns.update(self._paths.stable(built, written=True))
        granted = Patterns(patterns)
        if covered := [path for path in refused if granted.match(path)]:
            draft.add("refused-programs", "deny", exec={"program": _widened(covered)})
        if patterns:
            draft.add("programs", "allow", exec={"program": fewest(patterns)})

    def _abstract_names(self, op: str) -> list[str]:
        used = self._abstract[op] - self._abstract[f"refused {op}"]
        spelled = set(filter(names.can_spell, used))
        self._unspellable |= used - spelled
        made = self._abstract["listen"]
        return sorted({names.varying(n, written=n in made, keep_length=True) for n in spelled})

    def _draft_peers(self, draft: Draft) -> None:
        for op in "connect", "listen":
            refused = self._refused_peers[op]
            conditions = list(peers.conditions(self._peers[op] - refused, self._peers["listen"]))
            open_peers = {n for c in conditions if "port" not in c for v in c.values() for n in v}
            for key, name, port in sorted(peer for peer in refused if peer.name in open_peers):
                condition = {key: name, "port": port}
                draft.add(f"refused-{op}-{len(draft.rules) + 1}", "deny", **{op: condition})
            for number, each in enumerate(conditions, 1):
                draft.add(f"{op}-{number}", "allow", **{op: each})

    def _notes(self, lost: int) -> Iterator[str]:
        if self._left_out:
            yield (
                f"Left out what these rules refused, flagged or sent to a decider "
                f"({self._left_out.total()} in all): {', '.join(sorted(self._left_out))}."
            )
        if odd := self._unspellable | set(map(spell, self._paths.left_out)):
            yield f"Left out names that no safe pattern matches: {_some(odd)}."
        reached = self._peers["connect"]
        if bare := {peer.name for peer in reached if peer.key == "address" and not peer.is_local}:
            yield (
                f"No host name was recorded for {_some(bare)}. "
                "Names are recorded under a profile that has a host rule."
            )
        if ports := peers.doubtful_ports(reached, self._peers["listen"]):
            yield f"If {_some(ports)} is at another port next time, remove port from its rule."
        if self._used_proxy:
            yield "The agent used a proxy. List that under proxies, and remove its rule here."
        if lost:
            yield f"The log lost {lost} events meanwhile, so something may be missing."


def _is_working_space(pattern: Path) -> bool:
    return pattern[:-1] in places.TEMPORARY or (
        pattern[-1] == "**" and "__pycache__" not in pattern
    )


def _widened(paths: Iterable[Path]) -> list[str]:
    """A denial may take in more than was refused."""
    return sorted({_cut(spell((path[0], *map(names.widen, path[1:]))), "**") for path in paths})


def _argument_globs(args: tuple[str, ...]) -> list[str]:
    return [_cut(names.widen(word), "*") for word in args]


def _cut(pattern: str, wildcard: str) -> str:
    return pattern if len(pattern) <= _MAX_PATTERN else pattern[:_MAX_PATTERN] + wildcard


def _some(items: set[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(item[:200] for item in sorted(items)[:_SHOWN]) + more
