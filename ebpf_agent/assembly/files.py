"""The little that is kept in the state directory. No token is ever among it."""

import os
from pathlib import Path

from ebpf_agent.errors import Error


def load(path: Path) -> bytes:
    """Empty if there is no such file."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise Error(f"can't read {path}: {error.strerror}") from None


def save(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.new")
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
        draft.replace(path)
    except OSError as error:
        raise Error(f"can't write {path}: {error.strerror}") from None
