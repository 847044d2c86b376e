"""`completion`."""

import click


@click.command()
def completion() -> None:
    """Not built yet."""
    raise click.ClickException("not built yet")
