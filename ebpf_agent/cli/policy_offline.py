"""The policy commands that need neither root nor a daemon."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import click
lazy from msgspec.structs import replace

from ebpf_agent.cli.output import complain, print_json, print_lines
from ebpf_agent.errors import InputError
from ebpf_agent.text import count
lazy from ebpf_agent.policy import advice, json_schema, walker
lazy from ebpf_agent.policy.compiler import Compiled, compile_policy
lazy from ebpf_agent.policy.fields import suggest
lazy from ebpf_agent.policy.loader import load
lazy from ebpf_agent.policy.model import Policy
lazy from ebpf_agent.policy.walker import Verdict

_PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("file", type=_PATH)
def validate(file: Path) -> None:
    """Check that a policy file would load."""
    policy, _ = compile_file(file)
    for warning in advice.warnings(policy):
        complain(warning)
    files = [rule.info.file for layer in policy.layers.values() for rule in layer.rules]
    rules = count(files.count(str(file)), "rule")
    profiles = ", ".join(sorted(policy.profiles))
    print_lines([f"Valid: policy {policy.digest}, {rules}; profiles {profiles}"])


@click.command()
def schema() -> None:
    """Print the JSON Schema of a policy file, for editors."""
    click.echo(json_schema.text(), nl=False)


# An exec's arguments may start with a dash, and -h would be found in the likes of -lh.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("file", type=_PATH)
@click.argument(
    "op", type=click.Choice(["exec", "read", "write", "connect", "listen"]), metavar="OP"
)
@click.argument("target")
@click.argument("args", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
@click.option(
    "--profile", default="baseline", show_default=True, metavar="NAME", help="The agent's profile."
)
@click.option("--program", help="The program that attempts the operation.", metavar="PATH")
@click.option("--workspace", type=_PATH, help="What ${workspace} stands for.", metavar="DIR")
@click.option(
    "--mark",
    "marks",
    multiple=True,
    metavar="NAME",
    help="A mark that the agent has. Can be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def check(
    file: Path,
    op: str,
    target: str,
    args: tuple[str, ...],
    profile: str,
    program: str | None,
    workspace: Path | None,
    marks: tuple[str, ...],
    as_json: bool,
) -> None:
    """Give the verdict on one operation.

    Exits with 1 if it is refused, and otherwise with 0.

    OP is exec, read, write, connect or listen. TARGET is a path, ADDRESS:PORT or @name, or, for
    connect, NAME:PORT, which is not looked up.
    Put -- before arguments of an exec that look like this command's own options.
    """
    if args and op != "exec":
        raise click.UsageError(f"Got {args[0]!r}, but only exec takes arguments.")
    policy, compiled = compile_file(file)
    for mark in marks:
        if mark not in policy.marks:
            raise InputError(f"no rule sets the mark {mark!r}; {suggest(mark, policy.marks)}")
    second_names: list[str | None] = [None]
    if op == "exec":
        invoked = _find_program(target)
        target, second_names = os.path.realpath(invoked), [invoked]
    elif op in ("read", "write"):
        target = os.path.realpath(target)
        second_names += _protected_links(policy, target)
    elif target.startswith(("/", ".")):
        target = os.path.realpath(target)
    caller = os.path.realpath(_find_program(program)) if program else None
    root = os.path.realpath(workspace) if workspace else None
    verdicts = [
        walker.check(
            compiled,
            profile,
            op,
            target,
            args,
            program=caller,
            workspace=root,
            invoked=name,
            marks=marks,
        )
        for name in second_names
    ]
    verdict = max(verdicts, key=lambda each: each.action)
    if not verdict.refused:  # each name of the file may set its own
        verdict = replace(verdict, marks=tuple(sorted({m for v in verdicts for m in v.marks})))
    if as_json:
        print_json(_fields(op, target, verdict))
    else:
        print_lines(_lines(op, target, verdict))
    if verdict.refused:
        raise click.exceptions.Exit(1)


def compile_file(file: Path | None) -> tuple[Policy, Compiled]:
    policy = load(file)
    return policy, compile_policy(policy, {name: n for n, name in enumerate(policy.profiles)})


def _find_program(name: str) -> str:
    path = name if "/" in name else shutil.which(name)
    if path is None:
        raise InputError(f"{name!r} is not on PATH; give the program's full path")
    return str(Path(path).absolute())


def _protected_links(policy: Policy, path: str) -> list[str]:
    try:
        inode = Path(path).stat().st_ino
        names = (name for key, names in policy.links.items() if key[1] == inode for name in names)
        return [name for name in map(os.fsdecode, names) if Path(name).samefile(path)]
    except OSError:
        return []


def _word(verdict: Verdict) -> str:
    return verdict.action.name.lower().replace("_", "-")


def _lines(op: str, target: str, verdict: Verdict) -> Iterator[str]:
    yield f"{_word(verdict)}: {op} {target}"
    if rule := verdict.rule:
        place = f"{rule.file}:{rule.line}" if rule.line else rule.file
        yield f"  rule {rule.id} of {rule.profile} ({place})"
        if rule.reason:
            yield f"  {rule.reason}"
        if rule.decider and verdict.enforced:
            when = "first, and a no would refuse it" if _word(verdict) == "ask" else "afterwards"
            yield f"  the decider {rule.decider} would be asked {when}"
    else:
        yield "  no rule applies"
    yield from (f"  going ahead would set the mark {mark}" for mark in verdict.marks)
    if not verdict.enforced:
        yield "  not enforced in this profile's mode"


def _fields(op: str, target: str, verdict: Verdict) -> dict[str, object]:
    return {
        "op": op,
        "target": target,
        "verdict": _word(verdict),
        "enforced": verdict.enforced,
        "rule": verdict.rule.id if verdict.rule else None,
        **{
            key: getattr(verdict.rule, key, None)
            for key in ("profile", "reason", "file", "line", "decider")
        },
        "marks": verdict.marks,
    }
