"""A policy's selectors and `ungoverned`, fitted to this host."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ebpf_agent.abi import MAX_SELECTORS, Role
from ebpf_agent.agents.discovery import signatures
from ebpf_agent.policy import globs, schema, selection
from ebpf_agent.policy.document import Document
from ebpf_agent.policy.fields import suggest
from ebpf_agent.policy.identity_schema import Match, Selector, Ungoverned
from ebpf_agent.policy.loader.spellings import Speller
from ebpf_agent.policy.selection import Assignment, Criterion, criterion

_MAX_MATCHES = 1000


def identities(
    source: schema.PolicyFile, document: Document, profiles: Collection[str], speller: Speller
) -> tuple[tuple[Selector, ...], Ungoverned, tuple[Criterion, ...]]:
    named: dict[tuple[str | int, ...], str] = {("ungoverned",): source.ungoverned.profile}
    named |= {("agents", index): each.profile for index, each in enumerate(source.agents)}
    for where, name in named.items():
        if name not in profiles:
            cause = f"unknown profile {name!r}; {suggest(name, profiles)}"
            raise document.error(cause, *where, "profile")
    if len(source.agents) + len(source.ungoverned.ignore) > _MAX_MATCHES:
        raise document.error(f"over the limit of {_MAX_MATCHES} selectors and ignores", "agents")
    selectors = tuple(
        each.model_copy(update={"match": speller.match(each.match, restrictive=True)})
        for each in source.agents
    )
    ignore = tuple(speller.match(each, restrictive=False) for each in source.ungoverned.ignore)
    files = tuple(str(Path(document.file).parent / each) for each in source.ungoverned.signatures)
    ungoverned = source.ungoverned.model_copy(update={"ignore": ignore, "signatures": files})
    criteria = tuple(_criteria(selectors, ungoverned, speller))
    if len(criteria) > MAX_SELECTORS:
        cause = f"with the known agents, this is over the limit of {MAX_SELECTORS} selectors"
        raise document.error(cause, "ungoverned", "signatures")
    return selectors, ungoverned, criteria


def _criteria(
    selectors: Sequence[Selector], ungoverned: Ungoverned, speller: Speller
) -> Iterator[Criterion]:
    governs = ungoverned.action == "govern"
    known = (
        signatures.known_programs(ungoverned.signatures) if ungoverned.signatures or governs else {}
    )
    at_exec = [each for each in selectors if not each.match.needs_registration]
    if not (at_exec or governs):
        return
    yield from (selection.selecting(each) for each in at_exec if not each.match.needs_pod)
    if governs:
        for name, programs in known.items():
            assignment = Assignment(name, ungoverned.profile, vouched=False)
            yield criterion(Role.GOVERN, Match.model_validate({"program": programs}), assignment)
        yield from (criterion(Role.IGNORE, match) for match in ungoverned.ignore)
    yield criterion(Role.LAUNCHER, speller.match(selection.LAUNCHERS, restrictive=False))
    yield criterion(Role.CONTAINER, selection.CONTAINERS)
    yield selection.wide(speller.spell(map(globs.parse, ("/", "/home", "~")), restrictive=True))
