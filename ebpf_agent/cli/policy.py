"""The `policy` group, and the one command in it that needs the daemon."""

import click

from ebpf_agent.cli.lazy import LazyGroup
from ebpf_agent.cli.output import print_lines
lazy from ebpf_agent.api.client import connect
lazy from ebpf_agent.cli.status import describe_policy

COMMANDS = {
    "validate": "policy_offline",
    "check": "policy_offline",
    "learn": "policy_drafts",
    "sim": "policy_sim",
    "import": "policy_drafts",
    "schema": "policy_offline",
    "reload": "policy",
    "serve": "policy_serve",
}


@click.group(cls=LazyGroup, modules=COMMANDS)
def policy() -> None:
    """Draft, validate, try out, reload and serve policies."""


@click.command()
def reload() -> None:
    """Make the daemon read its policy file again.

    A bad file leaves the old policy in force.
    """
    with connect() as daemon:
        print_lines([f"Loaded {describe_policy(daemon.reload())}"])
