"""Cedar entities: those of a file, joined with those of a request."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from ebpf_agent.decision_point.query import Query, Record, to_cedar
from ebpf_agent.errors import InputError

MAX_ENTITIES = 256  # in one request; the work on their ancestry is quadratic

Uid = tuple[str, str]  # type and id


def references(value: Any) -> Iterator[Uid]:
    """Every entity that a piece of Cedar's JSON names."""
    if isinstance(value, dict):
        if isinstance(value.get("type"), str) and isinstance(value.get("id"), str):
            yield value["type"], value["id"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            if not isinstance(item, str):
                yield from references(item)


class EntityStore:
    def __init__(self, entities: Iterable[Record] = ()) -> None:
        self._stored: dict[Uid, Record] = {}
        for entity in entities:
            _add(self._stored, entity)
        self._links = {uid: set(references(entity)) for uid, entity in self._stored.items()}
        self.types = {kind for links in self._links.values() for kind, _ in links}

    def all(self) -> list[Record]:
        return list(self._stored.values())

    def for_query(self, query: Query, context: Record, named: Iterable[Uid]) -> list[Record]:
        """The request's entities, and only those stored ones that a policy could reach."""
        given = query.entities or _ancestry(query, context)
        if len(given) > MAX_ENTITIES:
            raise InputError(f"a request may have at most {MAX_ENTITIES} entities")
        found: dict[Uid, Record] = {}
        for entity in given:
            _add(found, entity)
        parties = query.subject, query.resource
        for party in parties:
            if party.properties:
                _add(
                    found, {"uid": {"type": party.type, "id": party.id}, "attrs": party.properties}
                )
        if self._stored:
            roots = {*named, *references([context, *found.values()])}
            for uid in self._reachable(roots | {(party.type, party.id) for party in parties}):
                _merge(found, uid, self._stored[uid])
        return list(found.values())

    def _reachable(self, roots: set[Uid]) -> set[Uid]:
        reached: set[Uid] = set()
        while roots := {uid for uid in roots if uid in self._stored} - reached:
            reached |= roots
            roots = {link for uid in roots for link in self._links[uid]}
        return reached


def _add(entities: dict[Uid, Record], entity: Record) -> None:
    entity = {"attrs": {}, "parents": [], "tags": {}} | to_cedar(entity)
    uid = next(references(entity.get("uid")), None)
    shape = [type(entity[key]) for key in ("attrs", "parents", "tags")]
    if not uid or shape != [dict, list, dict]:
        raise InputError('an entity must be {"uid": {"type", "id"}, "attrs": {}, "parents": []}')
    _merge(entities, uid, entity)


def _merge(entities: dict[Uid, Record], uid: Uid, entity: Record) -> None:
    """Parents add up, and the later attribute wins."""
    if earlier := entities.get(uid):
        entity = entity | {
            "attrs": earlier["attrs"] | entity["attrs"],
            "tags": earlier["tags"] | entity["tags"],
            "parents": earlier["parents"] + entity["parents"],
        }
    entities[uid] = entity


def _ancestry(query: Query, context: Record) -> list[Record]:
    """AuthZEN carries no entities, yet `principal in Agent::"lead"` must bind a sub-agent."""
    lineage = context.get("lineage")
    if query.subject.type != "Agent" or not isinstance(lineage, list):
        return []
    ancestors = dict.fromkeys(str(agent) for agent in lineage if agent != query.subject.id)
    uids = [{"type": "Agent", "id": agent} for agent in [*ancestors, query.subject.id]]
    return [{"uid": child, "parents": [parent]} for parent, child in pairwise(uids)]
