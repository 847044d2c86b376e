"""`events`: the audit log."""

import json
import shlex
from typing import Any

import click

from ebpf_agent.cli.options import json_option, moment
from ebpf_agent.cli.output import print_json_lines, print_lines
from ebpf_agent.explain.wording import VIOLATIONS
lazy from ebpf_agent.api.client import connect

_VERDICTS = click.Choice(["allow", *VIOLATIONS], case_sensitive=False)
_DETAILS = "state", "approval", "approver", "mark", "records", "removed"


@click.command()
@click.option("--agent", metavar="ID", help="An ID or an instance, with its sub-agents.")
@click.option("--since", type=moment, metavar="TIME", help="From this time on.")
@click.option("--until", type=moment, metavar="TIME", help="Up to this time.")
@click.option(
    "--op",
    "ops",
    multiple=True,
    type=str.lower,
    metavar="OP",
    help="exec, read, write, connect, listen or a lifecycle step. Can be repeated.",
)
@click.option("--target", metavar="GLOB", help="The program, file or address; * also matches /.")
@click.option("--verdict", "verdicts", multiple=True, type=_VERDICTS, help="Can be repeated.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing events as they happen.")
@json_option
def events(as_json: bool, **request: object) -> None:
    """Print the audit log, oldest first.

    A TIME is a duration ago, like 10m, or an ISO 8601 time, which is local unless it names a zone.
    """
    with connect() as daemon:
        for lines in daemon.events(**request):
            if as_json:
                print_json_lines(lines)
            else:
                print_lines(map(describe, json.loads(b"[%b]" % b",".join(lines))))


def describe(event: dict[str, Any]) -> str:
    verdict = event["verdict"] if event["enforced"] else f"({event['verdict']})"
    line = (
        f"{event['time'][:23]}Z {verdict:6} {event['agent'] or '-'}[{event['pid']}] {event['op']}"
    )
    # Quoted, so that a name can't pass for the rule that follows it.
    if event["target"]:
        line += f" {shlex.join([event['target'], *event.get('args', ())[1:]])}"
    if (host := event.get("host")) and not event["target"].startswith(host):
        line += f" ({host})"
    if details := [f"{key} {shlex.quote(str(event[key]))}" for key in _DETAILS if event.get(key)]:
        line += f" ({', '.join(details)})"
    if event.get("truncated"):
        line += " (truncated)"
    if event["count"] > 1:
        line += f" ({event['count']} times)"
    if why := ": ".join(filter(None, (event["rule"], event["reason"]))):
        line += f"  # {why}"
    return line
