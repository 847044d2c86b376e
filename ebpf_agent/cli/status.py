"""`status`: what the daemon is doing."""

import time
from dataclasses import asdict

import click

from ebpf_agent.api.backend import Status
from ebpf_agent.api.dial import UnavailableError
from ebpf_agent.cli.options import json_option
from ebpf_agent.cli.output import print_json, print_table
from ebpf_agent.durations import parse_duration
from ebpf_agent.kernel import bcc
from ebpf_agent.text import count
lazy from ebpf_agent.api.client import connect


@click.command()
@click.option(
    "--wait",
    type=parse_duration,
    default="0",
    metavar="SECONDS",
    help="Wait this long for the daemon to start enforcing.",
)
@json_option
@click.pass_context
def status(context: click.Context, wait: float, as_json: bool) -> None:
    """Show the sensor, the policy and the counters.

    Exits with 0 if the daemon is enforcing, and otherwise with 1.
    """
    state = _wait_for_enforcing(time.monotonic() + wait)
    if as_json:
        print_json(asdict(state))
    else:
        print_table(_rows(state))
    context.exit(0 if state.enforcing else 1)


def describe_policy(state: Status) -> str:
    size = f"{count(state.profiles, 'profile')}, {count(state.rules, 'rule')}"
    return f"{state.policy_file or 'built-in'} ({size}, digest {state.policy})"


def _wait_for_enforcing(deadline: float) -> Status:
    while True:
        try:
            with connect(patience=10) as daemon:
                state = daemon.status()
            if state.enforcing or time.monotonic() >= deadline:
                return state
        except UnavailableError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.1)


def _rows(state: Status) -> list[tuple[str, str]]:
    failure = f"The last reload failed: {state.policy_error}" if state.policy_error else ""
    return [
        ("daemon", f"version {state.version}, pid {state.pid}, on {state.node}"),
        ("sensor", f"{state.sensor}, {'enforcing' if state.enforcing else 'NOT enforcing'}"),
        *(("", line) for line in bcc.LIMITS if state.sensor == bcc.TITLE),
        ("policy", describe_policy(state)),
        *(("", line) for line in failure.splitlines()),
        ("agents", str(state.agents)),
        ("events", f"{state.events} stored, {state.events_lost} lost"),
    ]
