"""How `policy learn` and `policy sim` choose the events that they read."""

from collections.abc import Iterator
from typing import BinaryIO

import click

from ebpf_agent.cli.options import moment, together
lazy from ebpf_agent.drafting import history
lazy from ebpf_agent.drafting.history import Entry

history_options = together(
    click.option("--since", type=moment, metavar="TIME", help="From this time on, like 7d."),
    click.option("--until", type=moment, metavar="TIME", help="Up to this time."),
    click.option(
        "--events",
        type=click.File("rb"),
        metavar="FILE",
        help="Read the lines of `events --json` from a file, or -, and not from the daemon.",
    ),
)


def read_history(
    file: BinaryIO | None, agent: str | None, since: int | None, until: int | None
) -> Iterator[Entry]:
    selection = history.Selection(agent, since, until)
    return history.from_file(file, selection) if file else history.from_daemon(selection)
