"""What a sighting amounts to. Only `ungoverned` can get a process killed, so it needs both a
signature that is the agent's own and a sign that the agent is at work."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from ebpf_agent.agents.discovery.abi import ENOUGH_SHELLS, Sign
from ebpf_agent.agents.discovery.clues import CODE, Catalogue, Clue, Kind
from ebpf_agent.agents.discovery.signatures import Signatures
from ebpf_agent.agents.discovery.trails import Sighting

_ID = "[A-Za-z0-9_.-]{1,128}"
_TRACES = {Kind.STATE, Kind.MARKER, Kind.HOST, Kind.SOCKET}
_BLAND = {"main", "__main__", "index", "cli", "app", "dist", "build", "bin", "src", "lib", "server"}
_OWN_COMMANDS = "ebpf-agent", "ebpf_agent"  # `run` only passes the variable on
_WORDS = {
    Kind.PROGRAM: "is the program of {agent}",
    Kind.COMMAND: "has the name of {agent}'s program",
    Kind.IMPORT: "loads {agent}",
    Kind.READ: "loads {agent}",
    Kind.STATE: "writes {agent}'s state, in {text}",
    Kind.MARKER: "gives its tools {agent}'s variable {text}",
    Kind.HOST: "talks to {agent}'s service, {text}",
    Kind.SOCKET: "connects to {agent}'s socket",
}


class Verdict(NamedTuple):
    state: str | None  # None for a bystander
    id: str
    agent: str | None  # the signature that fits best
    kinds: dict[str, set[Kind]]  # of the clues to each signature
    evidence: tuple[str, ...]
    known: bool  # its program is that agent's, at work or not
    claimed: bool
    wrapped: bool
    mcp: Kind | None  # the best clue that it is an MCP server


def judge(seen: Sighting, catalogue: Catalogue) -> Verdict:
    signatures = catalogue.signatures.agents
    clues = catalogue.clues(seen.bits)
    kinds: defaultdict[str, set[Kind]] = defaultdict(set)
    for clue in clues:
        kinds[clue.agent].add(clue.kind)
    agents = [name for name in kinds if signatures[name].kind in ("agent", "sdk")]
    states = {name: _state(seen, kinds[name]) for name in agents}
    agent = min(
        agents,
        key=lambda name: (
            states[name] != "ungoverned",
            not states[name],
            not _is_known(kinds[name]),
        ),
        default=None,
    )
    claim = _claim(seen, catalogue.signatures)
    state = (states[agent] if agent else None) or _state_by_behaviour(seen, claimed=bool(claim))
    known = bool(agent and _is_known(kinds[agent]))
    name = agent if agent and (states[agent] or known) else None
    serving = set().union(*(kinds[each] for each in kinds if signatures[each].kind == "mcp-server"))
    mcp = None if agents or not serving else Kind.PROGRAM if Kind.PROGRAM in serving else Kind.READ
    return Verdict(
        state=state,
        id=claim or name or _own_name(seen, serves=bool(mcp and not state)),
        agent=name,
        kinds=kinds,
        evidence=tuple(dict.fromkeys(_evidence(seen, clues, claim))),
        known=known,
        claimed=bool(claim),
        wrapped=any(signatures[each].kind == "sdk" for each in kinds),
        mcp=mcp,
    )


def _is_known(kinds: set[Kind]) -> bool:
    return Kind.PROGRAM in kinds or (Kind.COMMAND in kinds and len(kinds) > 1)


def _state(seen: Sighting, kinds: set[Kind]) -> str | None:
    talks = seen.shows(Sign.CONTACT | Sign.CALL)
    if _is_known(kinds) and (talks or seen.shells or seen.shows(Sign.OLDER)):
        return "ungoverned"
    if Kind.COMMAND in kinds and talks:
        return "ungoverned"
    if kinds & CODE and (talks or Kind.SOCKET in kinds):
        return "ungoverned"
    # A renamed or bundled agent leaves these.
    traces = kinds & _TRACES
    busy = seen.shows(Sign.CONNECTED) and seen.shells
    if (traces and talks) or (len(traces) > 1 and busy) or Kind.SOCKET in traces:
        return "suspected"
    # Its model may be one that nobody listed. Then again, it may be a test suite.
    needed = 1 if seen.shows(Sign.CONNECTED) else ENOUGH_SHELLS
    return "suspected" if Kind.IMPORT in kinds and seen.shells >= needed else None


def _state_by_behaviour(seen: Sighting, *, claimed: bool) -> str | None:
    if seen.shells_since_contact >= ENOUGH_SHELLS:
        return "suspected"
    # A variable reaches every command of a shell, so it counts only where it might mean something.
    given = seen.shows(Sign.FIRST_CLAIMANT) and seen.shows(Sign.INTERPRETER)
    given &= PurePosixPath(seen.script).name not in _OWN_COMMANDS
    if claimed and (given or seen.shows(Sign.CONTACT)):
        return "suspected"
    return "client" if seen.shows(Sign.CONTACT) else None


def _claim(seen: Sighting, signatures: Signatures) -> str | None:
    for signature in signatures.agents.values() if seen.claim else ():
        for form in *signature.id_sockets, *(f"{name}=*" for name in signature.id_variables):
            before, _, after = map(re.escape, form.partition("*"))
            if found := re.fullmatch(f"{before}({_ID}){after}", seen.claim):
                return found[1]
    return None


def _own_name(seen: Sighting, *, serves: bool) -> str:
    """An ID for what has no signature: its script, or the directory that says more than that."""
    path = PurePosixPath(seen.script or seen.program)
    last = path.stem if seen.script.startswith("/") else path.name
    names = [last, *reversed(path.parent.parts[1:])]
    name = next((each for each in names if each not in _BLAND), last)
    name = re.sub("[^A-Za-z0-9_.-]", "_", name)[:64] or "unknown"
    return f"mcp-{name}" if serves and "mcp" not in name else name


def _evidence(seen: Sighting, clues: list[Clue], claim: str | None) -> Iterator[str]:
    yield f"runs {seen.program} {seen.script}".rstrip()
    if seen.shows(Sign.OLDER):
        yield "was running before the daemon"
    yield from (_WORDS[clue.kind].format(agent=clue.agent, text=clue.text) for clue in clues)
    if claim:
        yield f"claims the ID {claim}"
    if seen.shows(Sign.CONTACT):
        yield f"talks to a model at {seen.peer}"
    elif seen.shows(Sign.CALL):
        yield f"calls a model's API at {seen.peer}"
    if seen.shells_since_contact >= ENOUGH_SHELLS:
        yield "keeps starting shells after talking to the model"
    elif seen.shells:
        yield "has started a shell"
