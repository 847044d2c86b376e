"""The client of the enrolment socket. Standard library only, because `run` must start fast."""

import json
from collections.abc import Iterator
from typing import Any

from ebpf_agent import paths
from ebpf_agent.api.codes import HUNG_UP, error_of
from ebpf_agent.api.dial import UnavailableError, dial

PATIENCE = 60  # seconds

Reply = dict[str, Any]


def enrol(
    id: str,
    profile: str = "baseline",
    team: str | None = None,
    workspace: str | None = None,
    timeout: float | None = None,
) -> Reply:
    """Makes this process an agent and returns its record, or raises an `errors.Error`."""
    replies = _ask(
        PATIENCE, id=id, profile=profile, team=team, workspace=workspace, timeout=timeout
    )
    agent: Reply = next(replies)["agent"]
    return agent


def why(event: int | None = None, agent: str | None = None) -> Reply:
    """Explains an event, or else the latest violation that this process may ask about."""
    answer: Reply = next(_ask(PATIENCE, ask="why", event=event, agent=agent))["done"]
    return answer


def history(agent: str) -> Iterator[Reply]:
    """Yields the events of an ID or instance, and last {"done": {"lost": count}}."""
    return _ask(PATIENCE, ask="history", agent=agent)


def watch(instance: str, after: int | None, follow: bool) -> Iterator[Reply]:
    """Yields the events that the instance's `run` may print, and {"after": id} to resume from."""
    return _ask(None, ask="watch", agent=instance, after=after, follow=follow)


def _ask(patience: float | None, /, **request: object) -> Iterator[Reply]:
    with dial(paths.ENROL_SOCKET, PATIENCE) as connection, connection.makefile("rb") as replies:
        try:
            connection.sendall(json.dumps(request).encode() + b"\n")
            connection.settimeout(patience)
            while True:
                reply = json.loads(replies.readline())
                if "op" not in reply and "error" in reply:
                    raise error_of(reply["code"], reply["error"])
                yield reply
                if "op" not in reply and "done" in reply:
                    return
        except TimeoutError:
            raise UnavailableError(
                f"the daemon did not answer within {PATIENCE} s; see its log"
            ) from None
        except OSError, ValueError:
            raise UnavailableError(HUNG_UP) from None
