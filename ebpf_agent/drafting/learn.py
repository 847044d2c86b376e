"""Drafts a least-privilege profile from what an agent used."""

from collections.abc import Iterable, Iterator

from ebpf_agent.drafting import names, peers, places
from ebpf_agent.drafting.draft import Draft, profile_name
from ebpf_agent.drafting.paths import Patterns, fewest, spell
from ebpf_agent.drafting.places import Path
from ebpf_agent.drafting.usage import Usage
from ebpf_agent.errors import InputError

_MAX_REFUSED_COMMANDS = 10  # of one program that was also allowed; beyond it, that is left out
_MAX_PATTERN = 1000  # characters, of up to 4 bytes
_NULL = "", "dev", "null"
_SHOWN = 3


def draft_profile(usage: Usage, name: str | None) -> Draft:
    if not (agent := usage.agent):
        raise InputError("the log has no operation of that agent; see `ebpf-agent events`")
    if not (usage.used["read"] or usage.trees["read"]):
        raise InputError(
            f"the log has no allowed read of {agent}; run it again under a profile "
            "with record: [exec, read, write, connect]"
        )
    runs = "1 run" if len(usage.runs) == 1 else f"{len(usage.runs)} runs"
    draft = Draft(
        name or profile_name(agent.rpartition("/")[2].partition("@")[0]),
        f"Learned from {runs} of {agent}. Read it, and try it with `ebpf-agent policy sim`.",
        default=dict.fromkeys(("exec", "file", "connect", "listen", "socket"), "deny"),
    )
    _draft_paths(usage, draft)
    _draft_peers(usage, draft)
    draft.notes += _notes(usage)
    return draft


def _draft_paths(usage: Usage, draft: Draft) -> None:
    used = {op: usage.used[op] - usage.refused[op] for op in ("read", "write")}
    writable = {_NULL, *usage.trees["write"], *usage.paths.patterns(used["write"], written=True)}
    # What can be written can be read, or the kernel would refuse to rename it to what can.
    own = Patterns(writable)
    secrets = {
        path for path in used["read"] if places.is_secret(path[-1]) or places.in_secret_tree(path)
    }
    others = {path for path in used["read"] - secrets if not own.match(path)}
    readable = usage.trees["read"] | usage.paths.patterns(others, written=False)

    _draft_programs(usage, draft, writable, own)
    for op, granted in ("read", Patterns(readable | writable)), ("write", own):
        if covered := [path for path in usage.refused[op] if granted.match(path)]:
            condition = {"path": _widened(covered), "access": op}
            draft.add(f"refused-{op}s", "deny", file=condition)
    for number, ((op, program), paths) in enumerate(sorted(usage.entrusted.items()), 1):
        listed = fewest(set(usage.paths.stable(paths, written=False)))
        if listed and all(map(names.can_spell, program.split("/")[1:])):
            condition = {"path": listed, "access": op}
            draft.add(f"credentials-{number}", "allow", file=condition, by_program=program)
    if listed := fewest(usage.paths.secrets(secrets, own)):
        draft.add("secrets-in-use", "allow", file={"path": listed, "access": "read"})
    draft.add(
        "no-secrets",
        "deny",
        file={"path": list(places.SECRETS), "access": "read"},
        reason="A file of this name may hold credentials.",
    )
    draft.add("read-and-write", "allow", file={"path": fewest(writable)})
    if listed := fewest(readable, beside=writable):
        draft.add("read-only", "allow", file={"path": listed, "access": "read"})
    for op in "connect", "listen":
        _draft_sockets(usage, draft, op, own)


def _draft_sockets(usage: Usage, draft: Draft, op: str, own: Patterns) -> None:
    used = usage.used[op] - usage.refused[op]
    made = {path for path in used if own.match(path) or path in usage.used["listen"]}
    paths = {
        *usage.paths.stable(made, written=True),
        *usage.paths.stable(used - made, written=False),
    }
    abstract = _abstract_names(usage, op)
    covered = _widened(filter(Patterns(paths).match, usage.refused[op]))
    if any("*" in name or "?" in name for name in abstract):
        covered += sorted(map(names.widen, usage.refused_abstract[op]))
    if covered:
        draft.add(f"refused-{op}-sockets", "deny", **{op: {"socket": covered}})
    if listed := fewest(paths) + abstract:
        draft.add(f"{op}-sockets", "allow", **{op: {"socket": listed}})


def _draft_programs(usage: Usage, draft: Draft, writable: set[Path], own: Patterns) -> None:
    refused = set(usage.refused["exec"])
    for program in sorted(refused & usage.used["exec"]):
        commands = usage.refused_commands[program]
        if all(commands) and len(commands) <= _MAX_REFUSED_COMMANDS:
            refused.remove(program)
            for args in sorted(commands):
                condition = {"program": _widened([program]), "args": _argument_globs(args)}
                draft.add(f"refused-command-{len(draft.rules) + 1}", "deny", exec=condition)
    programs = usage.used["exec"] - refused
    built = {path for path in programs if own.match(path)}
    patterns = set(usage.paths.stable(programs - built, written=False))
    if built:
        # It can run whatever it writes, by giving that the name of what it built.
        patterns.update(filter(_is_working_space, writable))
        patterns.update(usage.paths.stable(built, written=True))
    granted = Patterns(patterns)
    if covered := [path for path in refused if granted.match(path)]:
        draft.add("refused-programs", "deny", exec={"program": _widened(covered)})
    if patterns:
        draft.add("programs", "allow", exec={"program": fewest(patterns)})


def _abstract_names(usage: Usage, op: str) -> list[str]:
    used = usage.abstract[op] - usage.refused_abstract[op]
    spelled = set(filter(names.can_spell, used))
    usage.unspellable |= used - spelled
    made = usage.abstract["listen"]
    return sorted({names.varying(n, written=n in made, keep_length=True) for n in spelled})


def _draft_peers(usage: Usage, draft: Draft) -> None:
    for op in "connect", "listen":
        refused = usage.refused_peers[op]
        conditions = list(peers.conditions(usage.peers[op] - refused, usage.peers["listen"]))
        open_peers = {n for c in conditions if "port" not in c for v in c.values() for n in v}
        for key, name, port in sorted(peer for peer in refused if peer.name in open_peers):
            condition = {key: name, "port": port}
            draft.add(f"refused-{op}-{len(draft.rules) + 1}", "deny", **{op: condition})
        for number, each in enumerate(conditions, 1):
            draft.add(f"{op}-{number}", "allow", **{op: each})


def _notes(usage: Usage) -> Iterator[str]:
    if usage.left_out:
        yield (
            f"Left out what these rules refused, flagged or sent to a decider "
            f"({usage.left_out.total()} in all): {', '.join(sorted(usage.left_out))}."
        )
    if odd := usage.unspellable | set(map(spell, usage.paths.left_out)):
        yield f"Left out names that no safe pattern matches: {_some(odd)}."
    reached = usage.peers["connect"]
    if bare := {peer.name for peer in reached if peer.key == "address" and not peer.is_local}:
        yield (
            f"No host name was recorded for {_some(bare)}. "
            "Names are recorded under a profile that has a host rule."
        )
    if ports := peers.doubtful_ports(reached, usage.peers["listen"]):
        yield f"If {_some(ports)} is at another port next time, remove port from its rule."
    if usage.used_proxy:
        yield "The agent used a proxy. List that under proxies, and remove its rule here."
    if usage.lost:
        yield f"The log lost {usage.lost} events meanwhile, so something may be missing."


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
