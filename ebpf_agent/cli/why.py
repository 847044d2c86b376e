"""`why`."""

import click


@click.command()
def why() -> None:
    """Not built yet."""
    raise click.ClickException("not built yet")
