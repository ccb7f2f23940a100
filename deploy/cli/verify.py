"""`baton verify`."""

from functools import partial
from typing import Annotated, Any

import typer
from typer import Option

from baton.config.findings import Findings
from baton.deploy.cli.arguments.flags import with_config_flags
from baton.deploy.cli.arguments.review import reviewed_config
from baton.deploy.cli.cluster import FileOption, ModelArgument
from baton.deploy.cli.reporting import one_line_errors


@with_config_flags
def verify(
    flags: dict[str, Any],
    findings: Findings,
    model: ModelArgument = None,
    file: FileOption = None,
    prompt: Annotated[
        str | None, Option(help="One more prompt. About its last 300 tokens are used, or 4,500 on a GPU.")
    ] = None,
) -> None:
    """Check that replies have the same bits however they are served, with your model, options and hardware.

    It takes the options of `baton serve`, and starts clusters of its own, on free ports and with keys of their own.
    It compares replies alone, batched, split, cached, drafted, preempted, after a killed worker, at other degrees and
    in stages, and with images too if the model takes them. It exits with 1 if any bit differs, or if the workers'
    counters show that a path did not run.
    """
    with one_line_errors():
        given = flags if model is None else flags | {"model": model}
        config = reviewed_config(file, given, findings, on_this_machine=True)
        from baton.deploy.cli.banner import inexactness
        from baton.deploy.verification import judging, procedure

        report = procedure.verify(config, prompt, say=partial(typer.echo, err=True))
    workers = report.summary.workers
    processors = " and ".join(sorted({worker.processor for worker in workers}))
    lines = ["", f"{config.model} on {processors}", *judging.table(report.rows), "", *report.notes]
    lines += [f"These options are outside the promise of equal bits: {reason}." for reason in inexactness(workers)]
    typer.echo("\n".join([*lines, judging.conclusion(report.rows)]))
    if any(row.has_failed for row in report.rows):
        raise typer.Exit(1)
