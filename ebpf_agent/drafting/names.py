"""Patterns for the names that differ from one run to the next."""

import re

from ebpf_agent.audit.redact import REDACTED

# Globs have no escapes, and a policy is UTF-8.
_UNSPELLABLE = re.compile(r"[*?\0\ud800-\udfff]|\$\{|\A\.\.?\Z|\A\Z|" + re.escape(REDACTED))
_EDGE, _END = r"(?<![A-Za-z0-9])", r"(?![A-Za-z0-9])"
_SERIAL = re.compile(
    _EDGE + r"([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # a UUID
    r"|\d{4}-\d\d-\d\d([T_ -]\d\d([:-]?\d\d){1,2}Z?)?"
    r"|(?=[a-f]*\d)[0-9a-f]{8,}|\d{4,})" + _END
)
# What mkstemp() and its kin make: a capital within a word, or a digit before a letter.
_RANDOM = re.compile(
    r"(?<=\Atmp)\w{6,}|" + _EDGE + r"(\d+|(?=[A-Za-z0-9]{6})[A-Za-z0-9]*"
    r"([a-z][A-Z][A-Z0-9]|[A-Z]{2}[a-z]|\d[A-Za-z]|[A-Z]\d|[a-z][A-Z][a-z]?[A-Z0-9])[A-Za-z0-9]*)"
    + _END,
    re.ASCII,
)
_TEMPORARY_PREFIX = re.compile(r"\.?[A-Za-z]{2,}[-.](?=[^.]{5}|\d)|tmp|cc(?=\w{6}(\.|\Z))")
_CHOSEN = re.compile(r"\.?(?!tmp)[a-z]{1,7}(\.[a-z0-9]{1,5})*")  # out.txt, by a person


def can_spell(name: str) -> bool:
    return not _UNSPELLABLE.search(name)


def widen(name: str) -> str:
    """Return a pattern that matches a name which can't be spelled, among others."""
    return re.sub(r"\*+", "*", _UNSPELLABLE.sub("*", name))


def varying(name: str, *, written: bool, keep_length: bool) -> str:
    """Put wildcards for pids, times, hashes and, in what the agent wrote, random letters."""

    def wildcard(found: re.Match[str]) -> str:
        return "?" * len(found[0]) if keep_length and not found[0].isdigit() else "*"

    pattern = _SERIAL.sub(wildcard, name)
    return _RANDOM.sub(wildcard, pattern) if written else pattern


def temporary(name: str) -> str:
    """Keep what a program chose of a name that it made in /tmp, since the rest is random."""
    if _CHOSEN.fullmatch(name):
        return name
    if prefix := _TEMPORARY_PREFIX.match(name):
        return f"{prefix[0]}*"
    stem, dot, suffix = name.partition(".")
    if len(stem) > 10 and stem[:3].isalpha():
        return f"{stem[:3]}*"
    suffix = varying(suffix, written=True, keep_length=False)
    return ("*" if stem.isdigit() else "?" * len(stem)) + dot + suffix
