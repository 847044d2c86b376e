"""The client of the enrolment socket. Standard library only, because `run` must start fast."""

import json
from typing import Any

from ebpf_agent import paths
from ebpf_agent.api.codes import HUNG_UP, error_of
from ebpf_agent.api.dial import UnavailableError, dial

PATIENCE = 60  # seconds


def enrol(
    id: str,
    profile: str = "baseline",
    team: str | None = None,
    workspace: str | None = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Makes this process an agent and returns its record, or raises an `errors.Error`."""
    request = {
        "id": id,
        "profile": profile,
        "team": team,
        "workspace": workspace,
        "timeout": timeout,
    }
    with dial(paths.ENROL_SOCKET, PATIENCE) as connection, connection.makefile("rb") as replies:
        try:
            connection.sendall(json.dumps(request).encode() + b"\n")
            reply = json.loads(replies.readline())
        except TimeoutError:
            raise UnavailableError(
                f"the daemon did not answer within {PATIENCE} s; see its log"
            ) from None
        except (OSError, ValueError):
            raise UnavailableError(HUNG_UP) from None
    if "error" in reply:
        raise error_of(reply["code"], reply["error"])
    agent: dict[str, Any] = reply["agent"]
    return agent
