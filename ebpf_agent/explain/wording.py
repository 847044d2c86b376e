"""What an event comes to in words. Standard library only, because `run` must start fast."""

import shlex
from typing import Any

from ebpf_agent.explain.commands import real_command

Event = dict[str, Any]  # as in `events --json`

# What agents do. Every other `op` is a step in the life of an agent or of the daemon.
OPERATIONS = ("exec", "read", "write", "connect", "listen", "trace", "signal", "mount", "kernel")
VIOLATIONS = ("flag", "deny", "kill")  # strictest last
REFUSALS = ("deny", "kill")

_DONE = {"allow": "allowed", "flag": "flagged", "deny": "denied", "kill": "killed"}


def is_violation(event: Event) -> bool:
    return event["verdict"] in VIOLATIONS and event["op"] in OPERATIONS


def is_refusal(event: Event) -> bool:
    return is_violation(event) and event["verdict"] in REFUSALS and event["enforced"]


def is_wait(event: Event) -> bool:
    return event["op"] == "approval" and event.get("state") == "waiting"


def outcome(event: Event) -> str:
    done = _DONE.get(event["verdict"], str(event["verdict"]))
    return done if event["enforced"] else f"would be {done}"


def subject(event: Event) -> str:
    """The target as a person knows it: a command line, a path, or a host with its port."""
    target: str = event["target"]
    if event.get("args"):
        return real_command(target, [target, *event["args"][1:]], event["args"][0])
    if (host := event.get("host")) and not target.startswith(host):
        return f"{host}:{target.rpartition(':')[2]}"
    return target


def deed(event: Event, room: int) -> str:
    """The operation and its subject, quoted so that a name can't pass for the words after it."""
    text = shorten(subject(event), room)
    plain = event.get("args") or event["op"] not in ("read", "write", "connect", "listen")
    return f"{event.get('operation', event['op'])} {text if plain else shlex.quote(text)}".strip()


def shorten(text: str, room: int) -> str:
    """Keeps both ends, since a path or a command says most at those."""
    return text if len(text) <= room else f"{text[: room // 2]}...{text[-(room // 2) :]}"
