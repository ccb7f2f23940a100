"""`baton inspect`."""

from typing import Annotated

import typer
from typer import Argument, Option

from baton.config.engine import EngineConfig, KvDtype
from baton.deploy.cli.reporting import one_line_errors


def inspect(
    model: Annotated[str, Argument(help="A hub name, or a folder with a config.json.")],
    revision: Annotated[str | None, Option(help="A branch, a tag or a commit on the hub.")] = None,
    kv_dtype: Annotated[KvDtype, Option(help="How keys and values are stored.")] = EngineConfig.kv_dtype,
) -> None:
    """Tell whether Baton serves a model, how large it is, and which GPUs it fits.

    It reads only the model's config files. It exits with 0 if the family and the format are served, whatever this
    machine's memory. Otherwise it names all that is missing, and exits with 1.
    """
    with one_line_errors():
        from baton.deploy.inspection.report import inspect_model

        report = inspect_model(model, revision, EngineConfig(kv_dtype=kv_dtype))
    typer.echo("\n".join(report.lines))
    if not report.is_served:
        raise typer.Exit(1)
