"""The daemon's flags that concern the log."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    pass
