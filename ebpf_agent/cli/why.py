"""`why`: what stopped an agent, and what would let it through."""

import textwrap
from collections.abc import Iterator
from typing import Any

import click

from ebpf_agent.api import enrol_client
from ebpf_agent.cli.options import json_option
from ebpf_agent.cli.output import print_json, print_lines
from ebpf_agent.explain.wording import OPERATIONS, deed, outcome, shorten

_ROOM = 400  # characters of one command; --json has them all
_CALLERS = 4


@click.command()
@click.argument("event", type=click.IntRange(1, 2**63 - 1), required=False)
@click.option("--agent", metavar="ID", help="An ID or an instance, with its sub-agents.")
@json_option
def why(event: int | None, agent: str | None, as_json: bool) -> None:
    """Explain a refusal, and give the exception that would allow it.

    EVENT is an event's id; the default is the latest violation. Inside an agent this covers that
    agent, for a user the agents that they started, and for root all.
    """
    answer = enrol_client.why(event, agent)
    if as_json:
        facts = answer.pop("event")
        print_json(facts | answer)
    else:
        print_lines(_describe(answer))


def _describe(answer: dict[str, Any]) -> Iterator[str]:
    event = answer["event"]
    verdict = f"{outcome(event)}: " if event["op"] in OPERATIONS else ""
    yield verdict + deed(event, 4096 if event["op"] != "exec" else _ROOM)
    for label, value in _facts(answer):
        if value:
            yield f"  {label:9}{value}"
    if answer["no_exception"]:
        yield ""
        yield from textwrap.wrap(f"There is no exception to paste. {answer['no_exception']}", 100)
    for number, edit in enumerate(answer["exception"]):
        yield ""
        yield "And, because the strictest layer wins:" if number else "To allow it:"
        yield from textwrap.wrap(
            edit["instruction"], 100, break_long_words=False, break_on_hyphens=False
        )
        yield ""
        yield from (f"{_indent(edit)}{line}" for line in edit["yaml"].splitlines())


def _indent(edit: dict[str, str]) -> str:
    """As it would stand in a policy that is indented by two spaces."""
    if edit["kind"] == "profile":
        return "" if edit["yaml"].startswith("version:") else "  "
    return " " * (6 if edit["yaml"].startswith("-") else 4)


def _facts(answer: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    event = answer["event"]
    written = f" of {event['profile']} ({event['source']})" if "source" in event else ""
    yield "rule", event["rule"] and event["rule"] + written
    yield "reason", event["reason"]
    yield "decider", event.get("decider")
    yield "approver", event.get("approver")
    lineage = " > ".join(event["lineage"])
    yield "agent", lineage and f"{lineage} (instance {event['instance']})"
    yield "command", answer["command"] and shorten(answer["command"], _ROOM)
    for command in answer["started_by"][:_CALLERS]:
        yield "from", shorten(command, _ROOM // 2)
    yield "process", event["program"] and f"{event['program']} (pid {event['pid']})"
    times = f", {event['count']} times" if event["count"] > 1 else ""
    yield "event", f"{event['id']} at {event['time'][:19]}Z{times}"
