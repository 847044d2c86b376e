"""A policy of one profile, on its way to a person who will read and edit it."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import yaml

from ebpf_agent.policy import protection

_BUILT_IN = "baseline", "baseline-observe", "baseline-sdk", protection.NAME


@dataclass
class Draft:
    name: str
    origin: str
    rules: list[dict[str, Any]] = field(default_factory=list)
    default: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what the reader must know before using it

    def add(self, id: str, action: str, **conditions: object) -> None:
        reason = {"reason": conditions.pop("reason")} if "reason" in conditions else {}
        self.rules.append({"id": id, **conditions, "action": action, **reason})

    def text(self) -> str:
        """Return YAML in ASCII, so that no name can drive a terminal or end a comment."""
        profile = {"extends": "baseline", "rules": self.rules, "default": self.default}
        profiles = {self.name: {key: value for key, value in profile.items() if value}}
        body = yaml.dump(
            {"version": 1, "profiles": profiles},
            Dumper=_Dumper,
            default_flow_style=None,
            sort_keys=False,
            width=76,
        )
        return "".join(f"{line}\n" for line in _comments([self.origin, *self.notes])) + body


def profile_name(text: str) -> str:
    """Make a profile's name of another name."""
    name = "".join(c if c.isascii() and (c.isalnum() or c in "_.") else "-" for c in text)
    name = name.strip("-")[:120] or "agent"
    return f"{name}-agent" if name in _BUILT_IN else name


def _comments(paragraphs: Iterable[str]) -> Iterable[str]:
    for paragraph in paragraphs:
        text = paragraph.encode("unicode_escape").decode()
        yield from textwrap.wrap(
            text, 100, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False
        )


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def ignore_aliases(self, data: object) -> bool:
        return True
