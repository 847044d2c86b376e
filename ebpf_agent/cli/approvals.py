"""`approvals`, `approve`, `reject` and `revoke`: answering operations that wait for a person."""

import shlex
import time
from collections.abc import Iterator
from pathlib import PurePath

import click

from ebpf_agent.cli.options import json_option
from ebpf_agent.cli.output import print_json, print_lines
from ebpf_agent.durations import parse_duration
from ebpf_agent.text import count
lazy from ebpf_agent.api.approvals_client import connect
lazy from ebpf_agent.deciders.approvals_view import Approval

_id = click.argument("id", type=str.strip)


@click.command()
@json_option
def approvals(as_json: bool) -> None:
    """List the operations that wait for a person.

    Answers that are still in force are listed too.
    """
    with connect() as daemon:
        listed = daemon.approvals()
    if as_json:
        for approval in listed:
            print_json(vars(approval))
    elif not listed:
        print_lines(["Nothing waits for you."])
    else:
        print_lines([line for approval in listed for line in ("", *_describe(approval))][1:])


@click.command()
@_id
@click.option(
    "--for",
    "seconds",
    type=parse_duration,
    metavar="DURATION",
    help="Allow this same operation for this long, like 1h.  [default: once]",
)
def approve(id: str, seconds: float | None) -> None:
    """Let a waiting operation go ahead.

    ID is a request's, from `approvals`. If the operation has given up, its retry goes ahead.
    """
    with connect() as daemon:
        approval = daemon.approve(id, seconds)
    extent = f"for {_left(approval)}" if approval.reusable else "once"
    print_lines([f"Approved {extent}: {_summary(approval)}", *_late(approval, "go ahead")])


@click.command()
@_id
@click.option("--reason", default="", metavar="TEXT", help="Recorded, and shown to the agent.")
def reject(id: str, reason: str) -> None:
    """Refuse a waiting operation.

    ID is a request's, from `approvals`. If the operation has given up, its retry is refused.
    """
    with connect() as daemon:
        approval = daemon.reject(id, reason)
    print_lines([f"Rejected: {_summary(approval)}", *_late(approval, "be refused")])


@click.command()
@_id
def revoke(id: str) -> None:
    """Take back an answer that is still in force."""
    with connect() as daemon:
        print_lines([f"Revoked: {_summary(daemon.revoke(id))}"])


def _describe(approval: Approval) -> Iterator[str]:
    """All of it, however long, since what is cut off would be approved unseen."""
    op, _, operands = approval.operation.partition(" ")
    # Some programs act by the name that they are given.
    name = approval.args[0] if approval.args else approval.target
    renamed = PurePath(name).name != PurePath(approval.target).name
    facts = {
        op: operands,
        "as": shlex.quote(name) if renamed else "",
        "in": approval.cwd,
        "by": approval.program,
        "agent": f"{approval.agent} (instance {approval.instance}, user {approval.user})",
        "lineage": " > ".join(approval.lineage) if len(approval.lineage) > 1 else "",
        "marks": ", ".join(approval.marks),
        "rule": ": ".join(filter(None, (approval.rule, approval.reason))),
    }
    yield f"{approval.id}  {_standing(approval)}"
    yield from (f"  {label:8}{text}" for label, text in facts.items() if text)


def _standing(approval: Approval) -> str:
    if approval.approver:
        extent = "" if approval.reusable else " for the next try"
        return f"{approval.state} by {approval.approver}{extent}, {_left(approval)} left"
    waiting = f"waiting for {span(time.time_ns() - approval.asked)}"
    held = f"{count(approval.held, 'operation')} held" if approval.held else "for the next try"
    return f"{waiting}, {held}" + ("" if approval.may_decide else "; not yours to decide")


def _summary(approval: Approval) -> str:
    return f"{approval.agent} {approval.operation}"


def _late(approval: Approval, outcome: str) -> list[str]:
    if approval.held:
        return []
    return [f"It no longer waits. A retry within {_left(approval)} will {outcome}."]


def _left(approval: Approval) -> str:
    return span((approval.expires or 0) - time.time_ns())


def span(nanoseconds: int) -> str:
    """Rounded to the largest unit that leaves little out: 45s, 90m, 5h."""
    seconds = max(0, nanoseconds) / 1e9
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60):
        whole = round(seconds / size)
        if whole and (whole > 2 or abs(seconds / size - whole) < 0.05):
            return f"{whole}{unit}"
    return f"{round(seconds)}s"
