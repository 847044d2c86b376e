"""`kill`, `freeze`, `thaw`, `quarantine` and `release`: stopping an agent."""

import click

from ebpf_agent.api.backend import Affected
from ebpf_agent.cli.output import print_lines
from ebpf_agent.text import count
lazy from ebpf_agent.api.client import connect

_name = click.argument("name", metavar="ID")


@click.command()
@_name
def kill(name: str) -> None:
    """Kill an agent, along with its sub-agents.

    ID is an agent's ID, meaning all its instances, or one instance.
    """
    with connect() as daemon:
        print_lines([f"Killed {_summary(daemon.kill(name))}"])


@click.command()
@_name
def freeze(name: str) -> None:
    """Stop an agent and its sub-agents where they are.

    ID is an agent's ID, meaning all its instances, or one instance.
    """
    with connect() as daemon:
        print_lines([f"Froze {_summary(daemon.freeze(name))}"])


@click.command()
@_name
def thaw(name: str) -> None:
    """Let a frozen agent and its sub-agents go on."""
    with connect() as daemon:
        print_lines([f"Thawed {_summary(daemon.thaw(name))}"])


@click.command()
@_name
def quarantine(name: str) -> None:
    """Let an agent only read, and end its connections.

    This holds for all present and future instances of the ID, and their sub-agents.
    """
    with connect() as daemon:
        print_lines([f"Quarantined {name}, which has {_summary(daemon.quarantine(name))}"])


@click.command()
@_name
def release(name: str) -> None:
    """End the quarantine of an ID."""
    with connect() as daemon:
        print_lines([f"Released {name}, which has {_summary(daemon.release(name))}"])


def _summary(affected: Affected) -> str:
    if not affected.instances:
        return "no running instance"
    processes = count(affected.processes, "process", "processes")
    instances = count(len(affected.instances), "instance")
    return f"{processes} in {instances}: {', '.join(affected.instances)}"
