"""A group that imports only the command in use, so that none pays for another's libraries."""

from pkgutil import resolve_name
from typing import Any

import click


class LazyGroup(click.Group):
    def __init__(self, *args: Any, modules: dict[str, str], **kwargs: Any) -> None:
        """`modules` says which module of this package defines each command, under that name."""
        super().__init__(*args, **kwargs)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        command: click.Command = resolve_name(f"{__package__}.{self._modules[cmd_name]}:{cmd_name}")
        return command
