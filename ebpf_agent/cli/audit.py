"""`audit`."""

import click


@click.command()
def audit() -> None:
    """Not built yet."""
    raise click.ClickException("not built yet")
