"""A line of JSON for each decision, without secrets."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec

from ebpf_agent.audit.redact import REDACTED, redact, redact_args
from ebpf_agent.audit.secret_names import is_secret_name
from ebpf_agent.decision_point.query import MAX_DEPTH, Record
from ebpf_agent.errors import Error, InputError


class DecisionLog:
    """Opens the file for each write, so that it can be rotated at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.failing = False
        try:
            self.write(b"")
        except Error as error:
            raise InputError(str(error)) from error

    @staticmethod
    def line(record: Record) -> bytes:
        return msgspec.json.encode({"time": datetime.now(UTC)} | _clean(record)) + b"\n"

    def recovered(self) -> bool:
        """Tries a record, since a server that isn't ready is sent no question to try."""
        with suppress(Error):
            self.write(self.line({"result": "resumed"}))
        return not self.failing

    def write(self, lines: bytes) -> None:
        try:
            with open(self._path, "ab", buffering=0, opener=_private) as file:
                _append(file, lines)
        except OSError as error:
            self.failing = True
            raise Error(f"Can't write to {self._path}: {error.strerror}.") from error
        self.failing = False


def _append(file: FileIO, lines: bytes) -> None:
    """Leaves no half of a line behind on a full disk."""
    written = 0
    try:
        while written < len(lines):
            written += file.write(lines[written:])
    except OSError:
        if written:
            file.truncate(file.tell() - written)
        raise


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _clean(value: Any, depth: int = MAX_DEPTH + 3) -> Any:
    if isinstance(value, str):
        return redact(value)
    if depth < 0:
        return REDACTED
    if isinstance(value, dict):
        return {
            redact(key): REDACTED if is_secret_name(key) else _clean(item, depth - 1)
            for key, item in value.items()
            if item is not None
        }
    if not isinstance(value, list):
        return value
    if all(isinstance(item, str) and "\0" not in item for item in value):
        return redact_args(value)  # a secret may follow its option
    return [_clean(item, depth - 1) for item in value]
