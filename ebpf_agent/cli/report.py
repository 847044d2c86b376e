"""`report`: a page about one agent's run."""

import gc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from ebpf_agent.api.enrol_client import history
from ebpf_agent.cli import files
lazy from ebpf_agent.explain.page import render
lazy from ebpf_agent.explain.summary import Summary


@click.command()
@click.option("--agent", required=True, metavar="ID", help="An ID or an instance.")
@click.option("--html", required=True, metavar="FILE", help="Where the page goes; - for stdout.")
def report(agent: str, html: str) -> None:
    """Write a page about what an agent and its sub-agents did."""
    write_report(history(agent), None if html == "-" else files.destination(html))


def write_report(replies: Iterable[dict[str, Any]], path: Path | None) -> None:
    gc.disable()  # Nothing here is garbage, and looking for it would take half of the time.
    summary = Summary()
    for reply in replies:
        if "op" in reply:
            summary.add(reply)
        else:
            summary.lost = reply["done"]["lost"]
    page = render(summary).encode()
    if path:
        files.replace(path, page)
    else:
        click.echo(page, nl=False)
