"""The `baton` command. Heavy imports wait until a command needs them."""

from typing import Annotated

import typer

from baton.deploy.cli import bench, client, cluster
from baton.version import __version__

app = typer.Typer(
    help="Serve language models with the same answer however a request is split, batched or cached.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"baton {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and leave.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """The options that come before a command."""


for command in cluster.COMMANDS + client.COMMANDS:
    app.command()(command)
app.command()(bench.bench)
app.command()(bench.plot)
