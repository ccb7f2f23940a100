"""The `baton` command. Heavy imports wait until a command needs them."""

import typer

from deploy import bench_cli, client_cli, cluster_cli

app = typer.Typer(
    help="Serve language models with the same answer however a request is split, batched or cached.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for command in cluster_cli.COMMANDS + client_cli.COMMANDS:
    app.command()(command)
app.command()(bench_cli.bench)
app.command()(bench_cli.plot)
