"""`inventory`: all that discovery has found, on this node or on many."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import click
lazy import msgspec

from ebpf_agent.cli.options import json_option, moment
from ebpf_agent.cli.output import complain, print_json, print_lines, print_table
from ebpf_agent.durations import parse_duration
from ebpf_agent.errors import InputError
lazy from ebpf_agent.agents.discovery import findings
lazy from ebpf_agent.agents.discovery.findings import Finding, Heartbeat
lazy from ebpf_agent.agents.discovery.fleet import Fleet
lazy from ebpf_agent.api.client import connect
lazy from ebpf_agent.api.inventory_client import export

_HEADINGS = ("NODE", "AGENT", "STATE", "USER", "WORKLOAD", "FIRST SEEN", "LAST SEEN", "EVIDENCE")
_LONGEST = timedelta.max.days * 86400


@click.command()
@click.option("--since", type=moment, metavar="TIME", help="Only those seen from this time on.")
@click.option(
    "--from",
    "merging",
    is_flag=True,
    help="Merge the FILEs that `inventory --json` or `events --json` wrote, and ask no daemon.",
)
@click.option(
    "--silent-after",
    type=parse_duration,
    default="15m",  # three heartbeats
    show_default=True,
    metavar="DURATION",
    help="With --from, name the nodes whose last heartbeat is older.",
)
@json_option
@click.argument(
    "files",
    nargs=-1,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    metavar="[FILE]...",
)
def inventory(
    since: int | None, merging: bool, silent_after: float, as_json: bool, files: Sequence[str]
) -> None:
    """List the agents and LLM clients that nobody registered.

    Those that have ended are listed too.

    A TIME is a duration ago, like 10m, or an ISO 8601 time, which is local unless it names a zone.
    """
    if merging != bool(files):
        raise click.UsageError("give --from and one or more files, or neither")
    fleet = Fleet()
    if merging:
        _merge(fleet, files)
    else:
        _ask_daemon(fleet, since or 0)
    found = fleet.findings(findings.moment(since or 0))
    beats = fleet.heartbeats(datetime.now(UTC), timedelta(seconds=min(silent_after, _LONGEST)))
    if as_json:
        for record in *found, *beats:
            print_json(msgspec.to_builtins(record))
        return
    silent = {beat.node for beat in beats if beat.silent}
    print_table([_HEADINGS, *(_row(each, silent=each.node in silent) for each in found)])
    if merging:
        print_lines(["", *_silence(beats)])


def _ask_daemon(fleet: Fleet, since: int) -> None:
    with connect() as daemon:
        fleet.read("the daemon's answer", map(bytes.decode, export(daemon, since)))


def _merge(fleet: Fleet, files: Sequence[str]) -> None:
    for name in files:
        try:
            with click.open_file(name, encoding="utf-8-sig") as file:
                if not fleet.read(name, file):
                    complain(f"{name!r} has no heartbeat and no finding")
        except UnicodeDecodeError:
            raise InputError(f"{name}: not UTF-8 text") from None


def _row(finding: Finding, *, silent: bool) -> tuple[str, ...]:
    runs = f" ({finding.runs} runs)" if finding.runs > 1 else ""
    return (
        finding.node,
        finding.id,
        finding.state + runs,
        finding.user,
        f"pod {finding.namespace}/{finding.pod}" if finding.pod else finding.workload or "-",
        _time(finding.first_seen),
        _time(finding.last_seen) + (" (running)" if finding.running and not silent else ""),
        "; ".join(finding.evidence),
    )


def _silence(beats: Sequence[Heartbeat]) -> list[str]:
    silent = [beat for beat in beats if beat.silent]
    lines = [f"Silent: {beat.node}, last heard at {_time(beat.time)}" for beat in silent]
    return [f"Nodes reporting: {len(beats) - len(silent)} of {len(beats)}", *lines]


def _time(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"
