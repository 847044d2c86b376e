"""Text for people. Agents choose much of it, so none may be able to drive a terminal."""

import json
import re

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


def ascii_json(data: bytes) -> bytes:
    """The same JSON, with all but plain ASCII escaped."""
    if data.isascii() and b"\x7f" not in data:
        return data
    text = data.decode(errors="replace")
    return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text).encode()


def count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
