"""Approvals."""

import click


@click.command()
def approvals() -> None:
    """Not built yet."""
    raise click.ClickException("not built yet")


approve = reject = revoke = approvals
