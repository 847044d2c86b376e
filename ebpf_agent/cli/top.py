"""`top`."""

import click


@click.command()
def top() -> None:
    """Not built yet."""
    raise click.ClickException("not built yet")
