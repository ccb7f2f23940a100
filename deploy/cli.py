"""The `baton` command. Heavy imports wait until a command needs them."""

from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

import typer
from typer import Argument, Option

from baton import config as c
from baton.params import SamplingParams
from deploy import bench_cli, client_cli
from deploy.flags import with_config_flags
from deploy.reporting import one_line_errors

app = typer.Typer(
    help="Serve language models with the same answer however a request is split, batched or cached.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _pick(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


@app.command()
@with_config_flags
def serve(
    flags: dict[str, Any],
    model: Annotated[str, Argument(help="A hub name, or a folder with safetensors.")] = c.DEFAULT_MODEL,
    prompt: Annotated[str | None, Option(help="Stream an answer to this once the cluster is up.")] = None,
) -> None:
    """Start a cluster on this machine, and serve until Ctrl-C."""
    with one_line_errors(), suppress(KeyboardInterrupt):
        parts = {"engine": c.EngineConfig, "router": c.RouterConfig, "intake": c.IntakeConfig}
        built = {name: kind(**_pick(kind, flags)) for name, kind in parts.items()}
        config = c.ClusterConfig(model, **_pick(c.ClusterConfig, flags), **built)
        from deploy.launch import launch

        with launch(config) as cluster:
            typer.echo(cluster.describe())
            if prompt is not None:
                typer.echo()
                params = SamplingParams(max_tokens=64, temperature=0, echo=True)
                client_cli.print_stream(cluster.grpc_address, prompt, params)
                typer.echo("\nStill serving. Ctrl-C stops it.")
            cluster.wait()


for command in client_cli.COMMANDS:
    app.command()(command)
app.command()(bench_cli.bench)
app.command()(bench_cli.plot)
