"""`baton bench` and `baton plot`."""

import asyncio
import json
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from baton import checks
from baton.bench import workloads
from baton.deploy.cli.reporting import one_line_errors
from baton.errors import InvalidRequestError

SHAPE = (
    "num_prompts",
    "concurrency",
    "request_rate",
    "input_len",
    "output_len",
    "trace",
    "time_scale",
    "length_scale",
)
OVERWRITE_HELP = "Replace files that exist already."


def load_option(text: str, **bounds: Any) -> Any:
    return Option(help=text, rich_help_panel="Load", **bounds)


def bench(
    url: Annotated[str, Option(help="An OpenAI-compatible server, or grpc://HOST:PORT.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="By default, the first that the server lists.")] = None,
    extra_body: Annotated[str, Option(help="A JSON object of settings for every request.")] = "{}",
    workload: Annotated[workloads.Preset | None, load_option("A ready-made load.")] = None,
    num_prompts: Annotated[int | None, load_option("By default 32, or the whole trace.", min=1)] = None,
    concurrency: Annotated[int | None, load_option("Open at once: by default 16, or any with arrivals.", min=1)] = None,
    request_rate: Annotated[float | None, load_option("Poisson arrivals, per second.", min=1e-6)] = None,
    input_len: Annotated[int | None, load_option("Tokens in a prompt; by default 128.", min=1)] = None,
    output_len: Annotated[int | None, load_option("Tokens in a reply; by default 128.", min=1)] = None,
    trace: Annotated[Path | None, load_option("Replay a trace in Mooncake's JSONL format.")] = None,
    time_scale: Annotated[float | None, load_option("Multiplies the trace's times.", min=0)] = None,
    length_scale: Annotated[float | None, load_option("Multiplies the trace's lengths.", min=1e-6)] = None,
    max_token_id: Annotated[int, load_option("The highest id in a prompt.", min=1)] = 19_999,
    seed: Annotated[int | None, load_option("By default prompts are new, so no earlier run has cached them.")] = None,
    first_token_limit_ms: Annotated[float, Option(help="For goodput.", min=0)] = 2000,
    per_token_limit_ms: Annotated[float, Option(help="For goodput: a request's mean.", min=0)] = 50,
    label: Annotated[str | None, Option(help="The run's name in a plot.")] = None,
    json_file: Annotated[Path | None, Option("--json", help="Save the figures and every request's times.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help=OVERWRITE_HELP)] = False,
) -> None:
    """Measure a server's latency, throughput and goodput."""
    shape = {name: value for name, value in dict(locals()).items() if name in SHAPE and value is not None}
    from baton.bench import report, run

    with one_line_errors():
        try:
            extra = checks.mapping("--extra-body", json.loads(extra_body))
        except json.JSONDecodeError as error:
            raise InvalidRequestError(f"--extra-body is not JSON: {error}") from None
        check_outputs([json_file], inputs=[trace], overwrite=overwrite)
        load = workload_of(
            workload, shape, workloads.Prompts(secrets.randbits(32) if seed is None else seed, max_token_id)
        )
        console = Console(stderr=True)
        with Progress(console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal) as bar:
            task = bar.add_task("requests", total=len(load.items))
            records = asyncio.run(run.play(load, url, model, extra, lambda: bar.advance(task)))
        summary = report.summarize(label or url, records, report.Limits(first_token_limit_ms, per_token_limit_ms))
        typer.echo(report.as_text(summary))
        if json_file:
            json_file.write_text(json.dumps(summary), encoding="utf-8")
    raise typer.Exit(1 if summary["errors"] else 0)


def check_outputs(outputs: list[Path | None], inputs: list[Path | None], overwrite: bool) -> None:
    """Refuse, before minutes are spent, to write where there is no folder, or over an input or an earlier result."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidRequestError(f"{path} must be a file in a folder that exists")
        if path.resolve() in taken:
            raise InvalidRequestError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
    existing = [str(path) for path in outputs if path and path.is_file() and path.stat().st_size]
    if existing and not overwrite:
        raise InvalidRequestError(f"this would replace {' and '.join(existing)}: name another file, or add --overwrite")


def workload_of(
    preset: workloads.Preset | None, shape: dict[str, Any], prompts: workloads.Prompts
) -> workloads.Workload:
    """Each kind of load takes its options out of `shape`; one that is left over would have been ignored."""
    if preset:
        load = workloads.preset(preset, prompts)
        kind = "with --workload"
    elif "trace" in shape:
        scales = shape.pop("time_scale", 1), shape.pop("length_scale", 1)
        items = workloads.read_trace(shape.pop("trace"), prompts, *scales, shape.pop("num_prompts", None))
        load = workloads.Workload(items, shape.pop("concurrency", None))
        kind = "with --trace"
    else:
        rate = shape.pop("request_rate", None)
        lengths = (shape.pop("input_len", 128), shape.pop("output_len", 128))
        items = workloads.synthetic(prompts, shape.pop("num_prompts", 32), *lengths, rate=rate)
        load = workloads.Workload(items, shape.pop("concurrency", None if rate else 16))
        kind = "without --trace"
    if shape:
        raise InvalidRequestError(f"--{next(iter(shape)).replace('_', '-')} has no effect {kind}")
    return load


def plot(
    runs: Annotated[list[Path], Argument(help="Files from `baton bench --json`.")],
    output: Annotated[Path, Option("--output", "-o", help="A .png, .svg or .pdf file.")] = Path("bench.png"),
    overwrite: Annotated[bool, Option("--overwrite", help=OVERWRITE_HELP)] = False,
) -> None:
    """Draw several runs of `baton bench` side by side."""
    from baton.bench import plot as plotting

    with one_line_errors():
        output = output if output.suffix else output.with_suffix(".png")  # matplotlib would add that ending
        check_outputs([output], inputs=[*runs], overwrite=overwrite)
        plotting.plot([plotting.read_report(path) for path in runs], output)
    typer.echo(f"wrote {output}")
