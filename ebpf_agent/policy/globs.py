"""The glob language: what a pattern may say, and what it comes to for an automaton."""

import os
import re
from collections.abc import Iterator
from enum import Enum
from fnmatch import fnmatchcase
from typing import NamedTuple

from ebpf_agent import abi
from ebpf_agent.policy.automaton import Pattern, Token, Wildcard

# Bytes are a file's exact name, even if that holds a `*`; text is a pattern with a wildcard.
Parts = tuple[bytes | str, ...]
Names = tuple[bytes, ...]

_IN_PATH = {"**": Wildcard.TEXT, "*": Wildcard.NAME, "?": Wildcard.NAME_CHARACTER}
_IN_TEXT = {"**": Wildcard.TEXT, "*": Wildcard.TEXT, "?": Wildcard.CHARACTER}


class Base(Enum):
    ROOT = ""
    HOME = "~"
    WORKSPACE = "${workspace}"


class Glob(NamedTuple):
    base: Base
    parts: Parts

    @property
    def floating(self) -> bool:
        first = self.parts[0] if self.parts else b""
        return self.base is Base.ROOT and isinstance(first, str) and first.startswith("**")


def check_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("a pattern can't hold a NUL")
    if len(text.encode()) >= abi.MAX_PATH:
        raise ValueError(f"a pattern is over the limit of {abi.MAX_PATH - 1} bytes")
    return text


def parse(text: str) -> Glob:
    """Read a path pattern. One that could never match is a ValueError."""
    first, *words = re.sub(r"\*{3,}", "**", check_text(text)).split("/")
    if first.startswith("**"):
        first, words = "", [first, *words]
    if not text or first not in (base.value for base in Base):
        raise ValueError(f"{text!r} must start with /, **/, ~/ or ${{workspace}}/")
    if text.endswith("/") and text != "/":
        whole = text.rstrip("/")
        raise ValueError(f"{text!r} ends in /; write {whole}/** for a directory and all in it")
    if ".." in words:
        raise ValueError(f"{text!r} holds '..', which no real path does")
    if any("${" in word for word in words):
        raise ValueError(f"{text!r}: the only variable is ${{workspace}}, at the start")
    parts: list[bytes | str] = []
    for word in words:
        if "*" not in word and "?" not in word:
            parts += [word.encode()] if word not in ("", ".") else []
        elif word != "**" or not parts or not _is_any_depth(parts[-1]):
            parts.append(word)
    if not first and parts[:2] in ([b"proc", b"self"], [b"proc", b"thread-self"]):
        raise ValueError(f"{text!r} is a different file for each process; write /proc/*/")
    return Glob(Base(first), tuple(parts))


def split(path: bytes) -> Names:
    return tuple(name for name in path.split(b"/") if name)


def join(names: Names) -> bytes:
    return b"/" + b"/".join(names)


def subject(names: Names) -> bytes:
    """Return what an automaton is fed for a path."""
    return b"".join(b"/" + name for name in names) + b"/\0"


def literal_prefix(parts: Parts) -> tuple[Names, Parts]:
    """Divide a pattern before its first wildcard."""
    names = []
    for part in parts:
        if isinstance(part, str):
            break
        names.append(part)
    return tuple(names), parts[len(names) :]


def descend(parts: Parts, name: bytes) -> Iterator[Parts]:
    """Yield what is left of a pattern to match below a directory entry."""
    if not parts:
        return
    first, rest = parts[0], parts[1:]
    if isinstance(first, bytes):
        if first == name:
            yield rest
    elif first == "**":
        yield parts
        yield from descend(rest, name)
    else:
        if fnmatchcase(os.fsdecode(name), first.replace("[", "[[]")):
            yield rest
        for crossing in re.finditer(r"\*\*", first):
            head, tail = first[: crossing.start()], first[crossing.end() :]
            if fnmatchcase(os.fsdecode(name), head.replace("[", "[[]") + "*"):
                yield ("**", "*" + tail, *rest)


def is_matched(parts: Parts) -> bool:
    """Tell whether what is left of a pattern matches with no further name."""
    return all(map(_is_any_depth, parts))


def path_pattern(parts: Parts) -> Pattern:
    tokens: list[Token] = [b"/"]
    for part in parts:
        if isinstance(part, bytes):
            tokens += [part, b"/"]
        elif part == "**":
            tokens.append(Wildcard.DIRECTORIES)
        else:
            tokens += [*_tokens(part, _IN_PATH), b"/"]
    # What matches whatever follows is emitted at once, so that no state has to remember it.
    if tokens[-1] is Wildcard.DIRECTORIES:
        return tokens[:-1]
    if tokens[-2:] == [Wildcard.TEXT, b"/"]:
        return tokens[:-2]
    return [*tokens, b"\0"]


def text_pattern(text: str) -> Pattern:
    """Translate the glob of an argument or abstract socket, in which '/' is not special."""
    tokens = _tokens(text, _IN_TEXT)
    if tokens and tokens[-1] is Wildcard.TEXT:
        return tokens[:-1] or [range(256)]
    return [*tokens, b"\0"]


def _tokens(text: str, wildcards: dict[str, Wildcard]) -> list[Token]:
    pieces = re.findall(r"\*+|\?|[^*?]+", text)
    return [wildcards[piece[:2]] if piece[0] in "*?" else piece.encode() for piece in pieces]


def _is_any_depth(part: bytes | str) -> bool:
    return isinstance(part, str) and part == "**"
