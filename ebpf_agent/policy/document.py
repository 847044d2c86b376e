"""YAML as dicts, lists and strings that remember their lines.

Every scalar stays text, so that `no`, `0443` and `~` mean what the schema says they do. The tree
is built from the parser's events because libyaml's composer overflows the stack on deep nesting.
"""

from collections.abc import Iterable
from typing import Any

import yaml

from ebpf_agent.errors import InputError

MAX_SIZE = 4 << 20
MAX_DEPTH = 32
_NODE_SIZE = 16  # what a value counts for beside its text, which also bounds the number of values
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "seq", "map"))}


class _Mapping(dict[str, Any]):
    lines: dict[str, int]


class _Sequence(list[Any]):
    lines: dict[int, int]


class Document:
    def __init__(self, file: str, text: bytes) -> None:
        self.file = file
        self.root = _Builder(file, text).document()

    def line(self, *location: str | int) -> int:
        """Return the line of the value at these keys and indices, or of what is nearest."""
        return self._find(location)[0]

    def error(self, cause: str, *location: str | int) -> InputError:
        line, parents = self._find(location)
        return _error(self.file, line, parents, cause)

    def _find(self, location: Iterable[str | int]) -> tuple[int, list[Any]]:
        line, values = 1, [self.root]
        for step in location:
            if step in getattr(values[-1], "lines", ()):
                line = values[-1].lines[step]
                values.append(values[-1][step])
        return line, values


def _error(file: str, line: int, parents: list[Any], cause: str) -> InputError:
    for parent in reversed(parents):
        if isinstance(parent, dict) and isinstance(parent.get("id"), str):
            return InputError(f"{file}:{line}: {cause} (in rule {parent['id'][:128]!r})")
    return InputError(f"{file}:{line}: {cause}")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    def __init__(self, file: str, text: bytes) -> None:
        self._file = file
        self._text = text
        self._events = yaml.parse(text, Loader=yaml.CBaseLoader)
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._open: list[Any] = []
        self._size = 0

    def document(self) -> Any:
        if len(self._text) > MAX_SIZE:
            raise self._error(1, f"the file is over the limit of {MAX_SIZE >> 20} MiB")
        root = None
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    value = self._value(event)
                    if root is not None and value is not None:
                        raise self._error(_line(event), "a policy is one YAML document, not two")
                    root = value if root is None else root
        except yaml.reader.ReaderError as error:
            line = self._text.count(b"\n", 0, error.position) + 1
            raise self._error(line, f"{error.reason}; save the file as UTF-8 text") from None
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        return root

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        cause = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            cause += f" {error.context} that starts on line {error.context_mark.line + 1}"
        hint = "indent with spaces, and quote values that hold any of * @ : { }"
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        return self._error(line, f"{cause}; {hint}")

    def _value(self, event: Any) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                cause = f"no anchor &{event.anchor} is complete here; if this is a glob, quote it"
                raise self._error(_line(event), cause)
            value, size = self._anchors[event.anchor]
            self._grow(size, event)
            return value
        if event.tag not in _TAGS:
            raise self._error(_line(event), f"the YAML tag {event.tag} is not supported")
        before = self._size
        if isinstance(event, yaml.ScalarEvent):
            self._grow(_NODE_SIZE + len(event.value), event)
            value = None if not event.style and event.value in ("", "null") else event.value
        elif len(self._open) == MAX_DEPTH:
            raise self._error(_line(event), f"nested deeper than the limit of {MAX_DEPTH} levels")
        else:
            self._grow(_NODE_SIZE, event)
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            value = self._mapping() if is_mapping else self._sequence()
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _sequence(self) -> _Sequence:
        sequence = _Sequence()
        sequence.lines = {}
        self._open.append(sequence)
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            sequence.lines[len(sequence)] = _line(event)
            sequence.append(self._value(event))
        self._open.pop()
        return sequence

    def _mapping(self) -> _Mapping:
        mapping = _Mapping()
        mapping.lines = {}
        self._open.append(mapping)
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._value(event)
            if not isinstance(key, str):
                raise self._error(_line(event), "a key must be a word")
            if key in mapping:
                cause = f"duplicate key {key!r}, first given on line {mapping.lines[key]}"
                raise self._error(_line(event), cause)
            mapping.lines[key] = _line(event)
            mapping[key] = self._value(next(self._events))
        if "<<" in mapping:
            self._merge(mapping)
        self._open.pop()
        return mapping

    def _merge(self, mapping: _Mapping) -> None:
        sources, line = mapping.pop("<<"), mapping.lines.pop("<<")
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, _Mapping):
                raise self._error(line, "<< merges a mapping or a list of mappings")
            for key, value in source.items():
                mapping.setdefault(key, value)
                mapping.lines.setdefault(key, source.lines[key])

    def _grow(self, size: int, event: Any) -> None:
        self._size += size
        if self._size > MAX_SIZE:
            cause = (
                f"with its aliases expanded, the policy passes the limit of {MAX_SIZE >> 20} MiB"
            )
            raise self._error(_line(event), cause)

    def _error(self, line: int, cause: str) -> InputError:
        return _error(self._file, line, self._open, cause)
