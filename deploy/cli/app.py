"""The `baton` command. Heavy imports wait until a command needs them."""

from typing import Annotated

import typer

from baton.deploy.cli import bench, client, cluster, inspect, plan, verify
from baton.deploy.cli.arguments.command import Command, StartCommand
from baton.version import __version__

app = typer.Typer(
    help="Serve language models with the same answer however a request is split, batched or cached.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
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


for command in (cluster.serve, cluster.up, cluster.restart, verify.verify, plan.plan, cluster.tune):
    app.command(cls=StartCommand)(command)
for other in (
    inspect.inspect,
    cluster.status,
    cluster.scale,
    cluster.down,
    client.generate,
    client.chat,
    bench.bench,
    bench.plot,
):
    app.command(cls=Command)(other)
