"""Printing. Agents choose much of the text, so none of it may be able to drive a terminal."""

import json
import re
from collections.abc import Iterable, Sequence

import click

_NOT_ASCII = re.compile(r"[^\n -~]+")


def printable(text: str) -> str:
    """Spells out control characters, direction marks and bytes that are not UTF-8."""
    return text if text.isprintable() else "".join(map(_spell, text))


def _spell(character: str) -> str:
    if character.isprintable():
        return character
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return ascii(character)[1:-1]


def print_lines(lines: Iterable[str]) -> None:
    click.echo("".join(f"{printable(line)}\n" for line in lines), nl=False)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_lines("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_json(value: object) -> None:
    click.echo(json.dumps(value))


def print_json_lines(lines: Sequence[bytes]) -> None:
    """Prints JSON that is already encoded, in ASCII as `print_json` does."""
    data = b"\n".join(lines)
    if not data.isascii() or b"\x7f" in data:
        data = _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], data.decode()).encode()
    click.echo(data)


def complain(message: str) -> None:
    click.echo("ebpf-agent: " + "\n".join(map(printable, message.split("\n"))), err=True)


def count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
