"""Python values to messages and back, field by field under the same names."""

import os
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.message import Message


class _Layout(NamedTuple):
    """What descriptors say, which are slow to ask for each of a thousand messages."""

    unset: dict[str, object]  # the value of each field that is not set
    repeated: list[str]
    of_bytes: set[str]


@cache
def _layout(descriptor: Any) -> _Layout:
    fields = descriptor.fields
    defaults = {f.name: None if f.has_presence else f.default_value for f in fields}
    return _Layout(
        {name: "" if value == b"" else value for name, value in defaults.items()},
        [field.name for field in fields if field.is_repeated],
        {field.name for field in fields if field.type == field.TYPE_BYTES},
    )


def pack[M: Message](kind: type[M], **values: Any) -> M:
    """A message of these values. None leaves a field unset, and names become bytes where due."""
    of_bytes, fields = _layout(kind.DESCRIPTOR).of_bytes, dict[str, object]()
    for name, value in values.items():
        if value is not None and value != ():
            fields[name] = _encode(value, name in of_bytes)
    return kind(**fields)


def _encode(value: object, as_bytes: bool) -> object:
    if isinstance(value, str):
        return os.fsencode(value) if as_bytes else valid_unicode(value)
    if isinstance(value, (list, tuple)):
        return [_encode(item, as_bytes) for item in value]
    return value


def unpack(message: Message) -> dict[str, Any]:
    """The inverse of `pack`, for a message with none nested in it."""
    unset, repeated, of_bytes = _layout(message.DESCRIPTOR)
    values: dict[str, Any] = unset | {name: [] for name in repeated}
    for field, value in message.ListFields():
        if (name := field.name) in repeated:
            values[name] = list(map(os.fsdecode, value) if name in of_bytes else value)
        else:
            values[name] = os.fsdecode(value) if name in of_bytes else value
    return values


def valid_unicode(text: str) -> str:
    """Spells out lone surrogates, which gRPC can't carry."""
    return text.encode(errors="backslashreplace").decode()
