"""Printing, all of it made harmless to a terminal."""

import json
from collections.abc import Iterable, Sequence

import click

from ebpf_agent.text import ascii_json, printable


def print_lines(lines: Iterable[str]) -> None:
    click.echo("".join(f"{printable(line)}\n" for line in lines), nl=False)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_lines("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def print_json(value: object) -> None:
    click.echo(json.dumps(value))


def print_json_lines(lines: Sequence[bytes]) -> None:
    """Prints JSON that is already encoded, in ASCII as `print_json` does."""
    click.echo(ascii_json(b"\n".join(lines)))


def complain(message: str) -> None:
    click.echo("ebpf-agent: " + "\n".join(map(printable, message.split("\n"))), err=True)
