"""`policy sim`: what a policy would have changed."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import click

from ebpf_agent.cli.options import json_option
from ebpf_agent.cli.output import print_json, print_lines
from ebpf_agent.cli.policy_history import history_options, read_history
from ebpf_agent.cli.policy_offline import compile_file
from ebpf_agent.errors import InputError
from ebpf_agent.text import count
lazy from ebpf_agent.drafting.findings import Change, Doubt, Result, Tally
lazy from ebpf_agent.drafting.history import Entry, timestamp
lazy from ebpf_agent.drafting.sim import Simulation

_EXAMPLE_WIDTH = 160


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--agent", metavar="ID", help="An ID or an instance, with its sub-agents.")
@history_options
@click.option("--profile", metavar="NAME", help="Try this in place of each agent's own profile.")
@click.option(
    "--examples",
    type=click.IntRange(min=0),
    default=3,
    show_default=True,
    metavar="N",
    help="How many targets to show for each rule and agent.",
)
@json_option
def sim(
    file: Path,
    agent: str | None,
    since: int | None,
    until: int | None,
    events: BinaryIO | None,
    profile: str | None,
    examples: int,
    as_json: bool,
) -> None:
    """Replay the audit log against a policy.

    Exits with 1 if that would refuse anything new.
    """
    simulation = Simulation(*compile_file(file), profile, examples)
    entries = read_history(events, agent, None if simulation.needs_whole_runs else since, until)
    result = simulation.replay(entries, timestamp(since or 0))
    if not result.replayed:
        causes = [text for _, _, text in _doubts(result)]
        raise InputError("\n".join(["the log has no operation to replay", *causes]))
    if as_json:
        for fields in _objects(result):
            print_json(fields)
    else:
        print_lines(_lines(result))
    if result.total(new_denials=True):
        raise click.exceptions.Exit(1)


def _changes(result: Result) -> list[tuple[Change, list[tuple[str, Tally]]]]:
    """New denials come first, and then whatever is most frequent."""
    groups = [(change, sorted(agents.items())) for change, agents in result.changes.items()]
    return sorted(groups, key=lambda g: (not g[0].is_new_denial, -sum(t.count for _, t in g[1])))


def _doubts(result: Result) -> Iterator[tuple[str, int, str]]:
    for doubt in Doubt:
        if number := result.doubts[doubt]:
            noun, text = doubt.value
            text = text.format(", ".join(sorted(result.unknown_profiles)))
            yield doubt.name.lower().replace("_", "-"), number, f"{count(number, noun)} {text}"


def _lines(result: Result) -> Iterator[str]:
    yield (
        f"Replayed {count(result.replayed, 'operation')} of {count(result.runs, 'run')}: "
        f"{count(result.total(new_denials=True), 'new denial')}, "
        f"{count(result.total(new_denials=False), 'other change')}."
    )
    for change, agents in _changes(result):
        if rule := change.rule:
            cause = f"rule {rule.id} of {rule.profile} ({rule.source})"
        else:
            cause = f"rule {change.old_rule} no longer applies"
        yield from ("", f"{change.was} -> {change.now}: {cause}")
        for agent, tally in agents:
            yield f"  {agent}: {count(tally.count, 'operation')}"
            yield from (f"    {_example(entry)}" for entry in tally.examples.values())
    if doubts := [f"  {text}" for _, _, text in _doubts(result)]:
        yield from ("", "What the log could not tell:", *doubts)


def _example(entry: Entry) -> str:
    text = shlex.join([entry.target, *entry.args[1:]])
    if len(text) > _EXAMPLE_WIDTH and entry.args[1:]:
        text = f"{text[: max(_EXAMPLE_WIDTH, len(entry.target))]}..."
    if entry.host and not entry.target.startswith(entry.host):
        text += f" ({entry.host})"
    return f"event {entry.id}: {entry.op} {text}"


def _objects(result: Result) -> Iterator[dict[str, object]]:
    for change, agents in _changes(result):
        for agent, tally in agents:
            yield {
                "kind": "change",
                "was": change.was,
                "now": change.now,
                "new_denial": change.is_new_denial,
                "rule": change.rule and change.rule.id,
                "profile": change.rule and change.rule.profile,
                "source": change.rule and change.rule.source,
                "old_rule": change.old_rule or None,
                "agent": agent,
                "count": tally.count,
                "examples": [
                    {"id": entry.id, "op": entry.op, "target": entry.target, "host": entry.host}
                    for entry in tally.examples.values()
                ],
            }
    for name, number, text in _doubts(result):
        yield {"kind": "doubt", "doubt": name, "count": number, "text": text}
    yield {
        "kind": "summary",
        "replayed": result.replayed,
        "runs": result.runs,
        "new_denials": result.total(new_denials=True),
        "other_changes": result.total(new_denials=False),
    }
