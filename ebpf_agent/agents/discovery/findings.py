"""A finding, and the lines of JSON in which a node exports its findings."""

from datetime import UTC, datetime

import msgspec

HEARTBEAT_INTERVAL = 300  # seconds
STATES = "client", "suspected", "ungoverned"  # in rising order of certainty


class Finding(msgspec.Struct, frozen=True, kw_only=True, tag_field="op", tag="discovery"):
    node: str
    id: str
    instance: str
    state: str
    identity: str = "discovered"
    wrapped: bool = False
    user: str
    uid: int
    workload: str | None = None
    container_id: str | None = None
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    image: str | None = None
    program: str = ""
    pid: int = 0
    evidence: tuple[str, ...] = ()
    first_seen: datetime
    last_seen: datetime
    running: bool = False
    runs: int = 1  # a client's runs share one entry once they have ended

    @property
    def rank(self) -> int:
        return STATES.index(self.state) if self.state in STATES else len(STATES)


class Heartbeat(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="op", tag="heartbeat"):
    node: str
    time: datetime
    silent: bool | None = None  # only a fleet's merge can tell


def moment(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(nanoseconds // 1000 / 1e6, UTC)
