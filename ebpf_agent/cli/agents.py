"""`ps` and `register`: listing running agents, and adding one."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import click

from ebpf_agent.api.backend import AgentInfo
from ebpf_agent.cli.options import agent_options, json_option
from ebpf_agent.cli.output import print_json, print_lines, print_table
from ebpf_agent.text import count
lazy from ebpf_agent.api.client import connect

_HEADINGS = "AGENT INSTANCE PROFILE IDENTITY WRAPPED USER TEAM AGE STATE PIDS"
_PIDS_SHOWN = 4
_REGISTRATION = {
    "team": "in team",
    "parent": "child of",
    "spawned_by_tool": "by the tool",
    "delegation_reason": "because",
}


@click.command()
@json_option
def ps(as_json: bool) -> None:
    """List the running agents as a tree, and what is known of each."""
    with connect() as daemon:
        tree = list(lineage_tree(daemon.agents()))
    if as_json:
        for _, agent in tree:
            print_json(_plain(agent))
    else:
        print_table([_HEADINGS.split(), *(_row(branch, agent) for branch, agent in tree)])
        for _, agent in tree:
            if notes := [f"  {note}" for note in _notes(agent)]:
                print_lines(["", f"{agent.id} ({agent.instance})", *notes])


@click.command()
@click.option(
    "--pid",
    type=click.IntRange(1, 2**31 - 1),
    required=True,
    metavar="PID",
    help="The process at the top of the tree.",
)
@agent_options
@json_option
def register(as_json: bool, **request: object) -> None:
    """Adopt a running process tree as an agent."""
    with connect() as daemon:
        agent = daemon.register(**request)
    if as_json:
        print_json(_plain(agent))
    else:
        processes = count(len(agent.pids), "process", "processes")
        print_lines([f"Registered {agent.id} as instance {agent.instance}, with {processes}"])


def lineage_tree(agents: Sequence[AgentInfo]) -> Iterator[tuple[str, AgentInfo]]:
    """Each agent after its parent, with the branch to draw before it."""
    listed = {agent.instance for agent in agents}
    children: defaultdict[str | None, list[AgentInfo]] = defaultdict(list)
    for agent in sorted(agents, key=lambda agent: agent.started):
        # A parent that has ended, or is not the caller's to see, leaves its child at the top.
        children[agent.parent_instance if agent.parent_instance in listed else None].append(agent)

    def below(parent: AgentInfo, indent: str) -> Iterator[tuple[str, AgentInfo]]:
        for child in children[parent.instance]:
            last = child is children[parent.instance][-1]
            yield indent + ("└─ " if last else "├─ "), child
            yield from below(child, indent + ("   " if last else "│  "))

    for root in children[None]:
        yield "", root
        yield from below(root, "")


def _row(branch: str, agent: AgentInfo) -> tuple[str, ...]:
    pids = ",".join(map(str, agent.pids[:_PIDS_SHOWN])) or "-"
    if len(agent.pids) > _PIDS_SHOWN:
        pids += f" and {len(agent.pids) - _PIDS_SHOWN} more"
    return (
        branch + agent.id + (f" ({agent.name})" if agent.name else ""),
        agent.instance,
        agent.profile or "-",
        agent.identity,
        "yes" if agent.wrapped else "no",
        agent.user,
        agent.team or "-",
        _age(max(0, time.time_ns() - agent.started) // 10**9),
        _state(agent),
        pids,
    )


def _state(agent: AgentInfo) -> str:
    words = {
        agent.state: agent.state != "registered",
        "frozen": agent.frozen,
        "quarantined": agent.quarantined,
    }
    return ",".join(word for word, holds in words.items() if holds) or "running"


def _notes(agent: AgentInfo) -> Iterator[str]:
    if agent.pod:
        container = f", container {agent.container} ({agent.image})" if agent.container else ""
        yield f"runs on {agent.node} in pod {agent.namespace}/{agent.pod}{container}"
    elif agent.container_id:
        yield f"runs in container {agent.container_id[:12]}"
    yield from agent.evidence
    for each in map(json.loads, agent.registrations):
        details = "".join(
            f", {words} {each[key]}" for key, words in _REGISTRATION.items() if each.get(key)
        )
        yield f"registered as {each['name']} ({each['did']}){details}"
    if agent.marks:
        yield f"is marked {', '.join(agent.marks)}"


def _plain(agent: AgentInfo) -> dict[str, object]:
    return asdict(agent) | {"registrations": list(map(json.loads, agent.registrations))}


def _age(seconds: int) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
