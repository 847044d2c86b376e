"""The kinds of value and section that the policy's schema is built from."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from ebpf_agent.durations import parse_duration

# To an editor, that is. The loader reads each as text.
Scalar = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]


class KeyFaultError(ValueError):
    """A fault of a mapping that is best shown at one of its keys."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def suggest(word: str, known: Iterable[str]) -> str:
    """End a message about an unknown word."""
    known = list(known)
    if nearest := difflib.get_close_matches(word[:128].lower(), known, n=1, cutoff=0.5):
        return f"did you mean {nearest[0]!r}?"
    return f"expected one of {', '.join(known[:20])}" if known else "there are none"


def scalar(parse: Callable[[str], object], written_as: object = Scalar) -> PlainValidator:
    def validate(value: object) -> object:
        if not isinstance(value, str):
            raise ValueError("a value is missing" if value is None else "expected a single value")
        return parse(value)

    return PlainValidator(validate, json_schema_input_type=written_as)


def choice(noun: str, choices: Mapping[str, object]) -> PlainValidator:
    def choose(text: str) -> object:
        word = text.strip().lower().replace("_", "-")
        if word not in choices:
            raise ValueError(f"{text!r} is no {noun}; expected one of {', '.join(choices)}")
        return choices[word]

    return scalar(choose, written_as=Literal[tuple(choices)])


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", text):
        raise ValueError(f"{text!r} is not a name: up to 128 letters, digits and _.-")
    return text


def _seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


def listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def filled[T](values: tuple[T, ...]) -> tuple[T, ...]:
    if not values:
        raise ValueError("an empty list matches nothing; give a value or remove the key")
    return values


T = TypeVar("T")  # a `type` statement would give each use a definition in the JSON Schema
Many = Annotated[tuple[T, ...], BeforeValidator(listed)]
Some = Annotated[Many[T], AfterValidator(filled)]
Name = Annotated[str, scalar(_name)]
Seconds = Annotated[float, BeforeValidator(_seconds, json_schema_input_type=str | float)]
Text = Annotated[str, scalar(str)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    may_be_blank: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        fields = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in data.items():
            if key not in fields:
                raise KeyFaultError(key, f"unknown key {key!r}; {suggest(key, fields)}")
            # Dropping a condition that was left blank would widen its rule.
            if value is None and key not in cls.may_be_blank:
                raise KeyFaultError(key, f"{key!r} has no value")
        return {key: value for key, value in data.items() if value is not None}
