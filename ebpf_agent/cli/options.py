"""Options and kinds of value that several commands share."""

import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from ebpf_agent.durations import parse_duration


def together[F: Callable[..., Any]](*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator, which --help lists in this order."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")


# What `run` and `register` need to know of a new agent.
agent_options = together(
    click.option("--id", required=True, metavar="ID", help="The agent's name."),
    click.option(
        "--profile", default="baseline", show_default=True, metavar="NAME", help="Its rules."
    ),
    click.option("--team", metavar="NAME", help="The team that it works for."),
    click.option(
        "--workspace",
        type=click.Path(exists=True, file_okay=False, readable=False),
        callback=lambda _context, _option, path: path and str(Path(path).resolve()),
        help="What ${workspace} means in its rules.  "
        "[default: its working directory, unless that is / or a home]",
    ),
)


def moment(text: str) -> int:
    """Nanoseconds since 1970, from a duration ago or an ISO time, which is local by default."""
    try:
        microseconds = round(datetime.fromisoformat(text).timestamp() * 1e6)
    except ValueError, OverflowError:
        try:
            microseconds = round((time.time() - parse_duration(text)) * 1e6)
        except ValueError:
            raise ValueError(
                f"{text!r} is neither a duration ago, like 10m, nor a time, like 2027-01-02T14:03Z"
            ) from None
    return min(max(microseconds * 1000, 0), 2**63 - 1)
