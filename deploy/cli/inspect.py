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
    language_model_only: Annotated[bool, Option(help="Leave the vision tower out.")] = False,
) -> None:
    """Tell whether Baton serves a model, whether it takes images, how large it is, and which GPUs it fits.

    It reads only the model's config files. It exits with 0 if the family and the format are served, whatever this
    machine's memory. Otherwise it names all that is missing, and exits with 1.
    """
    with one_line_errors():
        from baton.deploy.inspection.report import inspect_model

        config = EngineConfig(kv_dtype=kv_dtype, language_model_only=language_model_only)
        report = inspect_model(model, revision, config)
    typer.echo("\n".join(report.lines))
    if not report.is_served:
        raise typer.Exit(1)
