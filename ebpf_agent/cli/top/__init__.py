"""`top`: a live view of the agents."""

import sys

import click
lazy from rich.console import Console

lazy from ebpf_agent.api.client import connect
lazy from ebpf_agent.cli.output import print_lines
lazy from ebpf_agent.cli.top import frame, terminal
lazy from ebpf_agent.cli.top.monitor import Monitor


@click.command()
def top() -> None:
    """Watch agents, violations and approvals live.

    q quits, and the arrow and page keys scroll. Without a terminal, it prints one frame.
    """
    console = Console()
    if sys.stdout.isatty() and not console.is_dumb_terminal:
        terminal.show(console)
        return
    with connect() as daemon:
        snapshot = Monitor(daemon).look(patient=True)
    print_lines(line.plain.rstrip() for line in frame.printed(snapshot))
