"""Lengths of time as people type them, in policies and on the command line."""

import re

_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """Return the seconds in "500ms", "2s", "5m", "1h", "7d" or a bare number of seconds."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) *(ms|s|m|h|d|)", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a duration; write it like 500ms, 2s, 5m, 1h or 7d")
    return float(match[1]) * _SECONDS[match[2]]
