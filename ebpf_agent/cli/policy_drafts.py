"""The commands that print a policy for a person to edit: `learn` and `import`."""

import gc
import sys
from pathlib import Path
from typing import BinaryIO

import click

from ebpf_agent.cli.output import complain
from ebpf_agent.cli.policy_history import history_options, read_history
from ebpf_agent.cli.policy_offline import compile_file
lazy from ebpf_agent.drafting.assembly import convert
lazy from ebpf_agent.drafting.draft import Draft, profile_name
lazy from ebpf_agent.drafting.learn import draft_profile
lazy from ebpf_agent.drafting.usage import Usage
lazy from ebpf_agent.policy import globs
lazy from ebpf_agent.policy.loader import read_document


def _profile_name(text: str) -> str:
    if text != profile_name(text):
        raise ValueError(f"{text!r} can't name a profile; try {profile_name(text)!r}")
    return text


def _path_pattern(text: str) -> str:
    globs.parse(text)
    return text


_name_option = click.option(
    "--name", type=_profile_name, metavar="NAME", help="The profile's name."
)


@click.command()
@click.option(
    "--agent", required=True, metavar="ID", help="An ID or an instance, with its sub-agents."
)
@history_options
@_name_option
def learn(
    agent: str, since: int | None, until: int | None, events: BinaryIO | None, name: str | None
) -> None:
    """Print a least-privilege policy for what an agent did.

    The agent must have run under a profile that records reads.
    """
    gc.disable()  # Little here is garbage, and looking for it takes a growing share of the time.
    usage = Usage(*compile_file(None))
    usage.gather(read_history(events, agent, since, until))
    _print(draft_profile(usage, name))


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@_name_option
@click.option(
    "--runtime",
    multiple=True,
    type=_path_pattern,
    metavar="GLOB",
    help="What the agent itself must read and execute. Can be repeated.",
)
def import_(file: Path, name: str | None, runtime: tuple[str, ...]) -> None:
    """Convert an Agent Assembly policy.

    Whatever has no equivalent is named in a comment.
    """
    _print(convert(read_document(file), name, runtime))


def _print(draft: Draft) -> None:
    click.echo(draft.text(), nl=False)
    if not sys.stdout.isatty():  # or they have just been shown, as comments
        for note in draft.notes:
            complain(note.replace("\n", r"\n"))


globals()["import"] = import_  # commands are found by name, and this one is a keyword
