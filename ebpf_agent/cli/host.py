"""The commands that work on this host's kernel, and not through the API."""

import socket
from pathlib import Path
from typing import Any

import click

from ebpf_agent.cli.log_options import log_options, state_dir_option
from ebpf_agent.cli.output import print_lines
lazy from ebpf_agent.audit.settings import Settings
lazy from ebpf_agent.daemon import run
lazy from ebpf_agent.kernel import loading
lazy from ebpf_agent.kernel.doctor import examine

sensor_option = click.option(
    "--sensor",
    type=click.Choice(["auto", "lsm", "fmod_ret", "bcc"], case_sensitive=False),
    default="auto",
    envvar="EBPF_AGENT_SENSOR",
    show_envvar=True,
    help="How to attach to the kernel. auto never means bcc, which can only kill after the fact.",
)


@click.command(context_settings={"show_default": True})
@click.option(
    "--policy",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="EBPF_AGENT_POLICY",
    show_envvar=True,
    help="The policy. Without one there are only the built-in profiles.",
)
@state_dir_option
@sensor_option
@click.option(
    "--node",
    metavar="NAME",
    default=socket.gethostname,
    show_default="the host name",
    envvar="EBPF_AGENT_NODE",
    show_envvar=True,
    help="This host's name in events.",
)
@log_options
def daemon(policy: Path | None, state_dir: Path, sensor: str, node: str, **log: Any) -> None:
    """Run the daemon in the foreground.

    SIGHUP or a change to the file reloads the policy.
    """
    run(policy, state_dir, sensor, node, Settings(**log))


@click.command()
@sensor_option
@click.pass_context
def doctor(context: click.Context, sensor: str) -> None:
    """Check what this host can do, and say how to mend the rest."""
    healthy = True
    for finding in examine() if sensor == "auto" else examine(sensor):
        first, *rest = finding.detail.split("\n")
        print_lines([f"{'ok' if finding.ok else 'FAIL':4}  {finding.name}: {first}"])
        print_lines(f"      {line}" for line in rest)
        healthy &= finding.ok
    context.exit(0 if healthy else 1)


@click.command()
def unload() -> None:
    """Remove ebpf-agent from the kernel, which ends all enforcement."""
    print_lines([loading.unload()])
