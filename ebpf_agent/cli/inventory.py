"""`inventory`."""

import click


@click.command()
def inventory() -> None:
    """Not built yet."""
    raise click.ClickException("not built yet")
