"""Python values to messages and back, field by field under the same names."""

import os
from typing import Any, TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)


def pack(kind: type[M], **values: object) -> M:
    """A message of these values. None leaves a field unset, and names become bytes where due."""
    fields = kind.DESCRIPTOR.fields_by_name

    def encode(name: str, value: object) -> object:
        if isinstance(value, list | tuple):
            return [encode(name, item) for item in value]
        if not isinstance(value, str):
            return value
        field = fields[name]
        return os.fsencode(value) if field.type == field.TYPE_BYTES else valid_unicode(value)

    return kind(**{name: encode(name, value) for name, value in values.items()})


def unpack(message: Message) -> dict[str, Any]:
    """The inverse of `pack`, for a message with none nested in it."""

    def decode(value: object) -> object:
        return os.fsdecode(value) if isinstance(value, bytes) else value

    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            values[field.name] = [decode(item) for item in value]
        elif field.has_presence and not message.HasField(field.name):
            values[field.name] = None
        else:
            values[field.name] = decode(value)
    return values


def valid_unicode(text: str) -> str:
    """Spells out lone surrogates, which gRPC can't carry."""
    return text.encode(errors="backslashreplace").decode()
