"""`baton plan`."""

import importlib.util
import math
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from baton.bench import workloads
from baton.config import DEFAULT_MODEL, ROLES, ClusterConfig
from baton.config.findings import Findings
from baton.deploy.cli.arguments.flags import with_absolute_paths, with_config_flags
from baton.deploy.cli.arguments.review import reviewed_config
from baton.deploy.cli.bench import OVERWRITE_HELP, SHAPE, check_outputs, load_option, workload_of
from baton.deploy.cli.cluster import FileOption, ModelArgument
from baton.deploy.cli.reporting import one_line_errors
from baton.errors import BatonError, InvalidRequestError

_CHOSEN = "context", "generation", "tensor_parallel_size", "threads"
_LEAST_PROMPTS = 200
_REPLAYED_S = 60
_LIFETIMES = 3  # of a reply; in less, a cluster has not filled up
_ROUNDS = 8  # of requests, for each client of a load without arrivals
_say = partial(typer.echo, err=True)


@dataclass(frozen=True)
class _BlankPrompts(workloads.Prompts):
    """Where nothing is cached only lengths matter, and one list serves for all prompts."""

    made: dict[int, list[int]] = field(default_factory=dict)

    def make(self, key: object, length: int) -> list[int]:
        return self.made.get(length) or self.made.setdefault(length, [0] * length)


def _plan_option(text: str, *names: str, **bounds: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Plan", **bounds)


@with_config_flags
def plan(
    flags: dict[str, Any],
    findings: Findings,
    model: ModelArgument = None,
    file: FileOption = None,
    gpus: Annotated[int | None, _plan_option("The budget; by default this machine's.", min=1, max=4096)] = None,
    cores: Annotated[int | None, _plan_option("The budget, without GPUs.", min=1)] = None,
    first_token_limit_ms: Annotated[float | None, _plan_option("By default autoscaling's, or 2000.", min=1)] = None,
    per_token_limit_ms: Annotated[float | None, _plan_option("A request's mean; the same, or 50.", min=0.1)] = None,
    link_speed: Annotated[float, _plan_option("GB/s of KV between machines.", min=0.001)] = 1.0,
    profile: Annotated[Path | None, _plan_option("Read a saved profile, and measure nothing.")] = None,
    save_profile: Annotated[Path | None, _plan_option("Keep what was measured.")] = None,
    output: Annotated[Path, _plan_option("The config file to write.", "--output", "-o")] = Path("plan.yaml"),
    plot: Annotated[Path | None, _plan_option("By default a .png beside the config file.")] = None,
    overwrite: Annotated[bool, _plan_option(OVERWRITE_HELP, "--overwrite")] = False,
    workload: Annotated[workloads.Preset | None, load_option("A ready-made load.")] = None,
    num_prompts: Annotated[int | None, load_option("By default enough to settle, or the whole trace.", min=1)] = None,
    concurrency: Annotated[int | None, load_option("Open at once: by default 16, or any with arrivals.", min=1)] = None,
    request_rate: Annotated[float | None, load_option("Poisson arrivals, per second.", min=1e-6, max=1e5)] = None,
    input_len: Annotated[int | None, load_option("Tokens in a prompt; by default 128.", min=1, max=2**24)] = None,
    output_len: Annotated[int | None, load_option("Tokens in a reply; by default 128.", min=1)] = None,
    trace: Annotated[Path | None, load_option("Replay a trace in Mooncake's JSONL format.")] = None,
    time_scale: Annotated[float | None, load_option("Multiplies the trace's times.", min=0)] = None,
    length_scale: Annotated[float | None, load_option("Multiplies the trace's lengths.", min=1e-6)] = None,
    seed: Annotated[int, load_option("Of the arrivals.")] = 0,
) -> None:
    """Find how many workers of each role suit a load, and write that config."""
    shape = {name: value for name, value in dict(locals()).items() if name in SHAPE and value is not None}
    from baton.bench.report import Limits
    from baton.deploy.planning import advice, measuring, search
    from baton.deploy.planning.profile import read_profile
    from baton.deploy.planning.simulation import Scenario, Simulation

    with one_line_errors():
        config = _config(file, model, flags, findings, gpus, cores, loads_model=profile is None)
        if profile and save_profile:
            raise InvalidRequestError("--save-profile has no effect with --profile")
        if not plot and importlib.util.find_spec("matplotlib") and (output.is_file() or not output.exists()):
            plot = output.with_suffix(".png")
        elif plot and not plot.suffix:
            plot = plot.with_suffix(".png")  # matplotlib would add that ending
        check_outputs([output, plot, save_profile], inputs=[file, profile, trace], overwrite=overwrite)
        limits = Limits(
            first_token_limit_ms or config.autoscaling.first_token_limit_ms,
            per_token_limit_ms or config.autoscaling.per_token_limit_ms,
        )
        if not (workload or trace):
            replayed_s = max(_REPLAYED_S, _LIFETIMES * (output_len or 128) * min(limits.per_token_ms / 1000, 0.1))
            enough = math.ceil(replayed_s * request_rate) if request_rate else _ROUNDS * (concurrency or 16)
            shape.setdefault("num_prompts", max(enough, _LEAST_PROMPTS))
        load = workload_of(workload, shape, (workloads.Prompts if trace else _BlankPrompts)(seed, 19_999))

        if profile:
            measured = read_profile(profile)
            config = replace(config, model=config.model if model or config.model != DEFAULT_MODEL else measured.model)
            measured.check_suits(config, profile)
        else:
            measured = measuring.measure(
                config, "cuda" if gpus else "cpu" if cores else config.engine.device, gpus or cores, _say
            )
            if save_profile:
                measured.save(save_profile)
        if cores if measured.device == "cuda" else gpus:
            raise InvalidRequestError(f"the profile is of {'GPUs: give --gpus' if cores else 'a CPU: give --cores'}")

        budget = gpus or cores or measured.machine_size
        scenario = Scenario(measured, config, load, budget, 1e9 * link_speed, repeats_prefixes=bool(trace))
        outcomes = search.search(scenario, limits, lambda setup: _say(f"Replaying on {advice.name_of(setup)}"))
        best = outcomes[0].setup
        typer.echo(advice.as_text(scenario, outcomes))
        if not outcomes[0].meets_limits:
            raise BatonError(advice.why_none_will_do(outcomes))
        if config.autoscaling.is_on:
            simulation = Simulation(scenario, best, autoscales=True)
            typer.echo(advice.autoscaled_text(simulation, search.outcome_of(simulation, best, limits)))
        advice.write_config(scenario, best, output)
        typer.echo(f"wrote {output}")
        if plot:
            advice.plot(outcomes, plot)
            typer.echo(f"wrote {plot}")
        elif not importlib.util.find_spec("matplotlib"):
            _say("For a plot too: pip install matplotlib")


def _config(
    file: Path | None,
    model: str | None,
    flags: dict[str, Any],
    findings: Findings,
    gpus: int | None,
    cores: int | None,
    loads_model: bool,
) -> ClusterConfig:
    for name in _CHOSEN:
        if name in flags:
            findings.refuse(f"--{name.replace('_', '-')} is what a plan chooses: give --gpus or --cores")
    if gpus and cores:
        findings.refuse("the budget is either --gpus or --cores")
    flags = with_absolute_paths(flags | ({} if model is None else {"model": model}))
    config = reviewed_config(file, flags, findings, loads_model=loads_model)
    if config.engine.backend != "native":
        raise InvalidRequestError("a plan replays Baton's own scheduler, so it is not for --backend tensorrt_llm")
    if len({config.engine_of(role).pipeline_parallel_size for role in ROLES}) > 1:
        raise InvalidRequestError("a plan times one kind of worker, so both roles need one --pipeline-parallel-size")
    if (gpus and config.engine.device == "cpu") or (cores and config.engine.device == "cuda"):
        raise InvalidRequestError(f"--{'gpus' if gpus else 'cores'} conflicts with --device {config.engine.device}")
    return config
