"""The `jaxprec` command."""

from typing import Any

import click

from jaxprec import __version__
from jaxprec.cli.train import train
from jaxprec.errors import JaxprecError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except JaxprecError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, commands=[train])
@click.version_option(__version__)
def main() -> None:
    """Mixed-precision training for JAX and Flax that you can check."""
