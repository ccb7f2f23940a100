"""A plan as people get it: a table, a picture and a config file."""

import json
from pathlib import Path
from typing import Any

import yaml

from baton.bench.plot import drawing
from baton.config import ROLES, ClusterConfig, keys
from baton.config.changes import options_in
from baton.config.files.migration import VERSION
from baton.deploy.planning.search import REQUIRED_SHARE, Outcome
from baton.deploy.planning.simulation import START_S, Scenario, Setup, Simulation
from baton.storage.cache import replacing

_NUM_SHOWN = 6
_CHOSEN = "tensor_parallel_size", "threads", "context_urls", "generation_urls"


def name_of(setup: Setup) -> str:
    def workers(count: int, kind: str, degree: int) -> str:
        return f"{count} {kind}" + f" (degree {degree})" * (degree > 1)

    if not setup.context:
        return workers(setup.generation, "unsplit", setup.generation_degree)
    context = workers(setup.context, "context", setup.context_degree)
    return f"{context} + {workers(setup.generation, 'generation', setup.generation_degree)}"


def shown(outcomes: list[Outcome]) -> list[Outcome]:
    """The best ones, among them a split and an unsplit one."""
    kinds = {bool(each.setup.context): each for each in reversed(outcomes)}
    return [each for at, each in enumerate(outcomes) if at < _NUM_SHOWN or each in kinds.values()]


def as_text(scenario: Scenario, outcomes: list[Outcome]) -> str:
    width = max(len(name_of(each.setup)) for each in outcomes)
    lines = [
        f"{'':{width}}  {'within':>7}{'good':>9}{'output':>9}{'first token, ms':>19}{'per token, ms':>17}",
        f"{'':{width}}  {'limits':>7}{'req/s':>9}{'tok/s':>9}{'p50':>10}{'p90':>9}{'p50':>9}{'p90':>8}",
    ]
    for each in shown(outcomes):
        first, later = ([each.latency_ms(name, share) for share in (50, 90)] for name in ("first_token", "per_token"))
        lines.append(
            f"{name_of(each.setup):{width}}  {each.share_within_limits:7.0%}{each.goodput:9.2f}"
            f"{each.report['output_tok_s']:9.0f}{first[0]:10.0f}{first[1]:9.0f}{later[0]:9.1f}{later[1]:8.1f}"
        )
    best = outcomes[0]
    if not best.meets_limits:
        return "\n".join(lines)
    lines += ["", f"Best: {name_of(best.setup)}."]
    if not best.setup.context and any(each.setup.context for each in outcomes):
        lines.append("For this load, not splitting is better.")
    if (num_stages := scenario.num_stages) > 1:
        gpus = ", each with as many GPUs as its degree" if scenario.profile.device == "cuda" else ""
        lines += [
            f"Every worker has {num_stages} stages{gpus}. They were timed on one machine, without a network.",
            "The replay runs a worker's steps one at a time, so it does not count that a prompt's chunks overlap.",
        ]
    if (limits := scenario.config.autoscaling).is_on:
        for role, count in zip(ROLES, best.setup, strict=False):
            least, most = limits.bounds_of(role)
            if not least <= count <= most:
                lines.append(f"Autoscaling will not keep that, since it allows {least} to {most} {role} workers.")
    engine = scenario.config.engine
    if engine.speculation != "none" or engine.kv_offloading_size or engine.kv_cache_dir:
        lines.append("What drafts and KV tiers gain is not counted.")
    return "\n".join(lines)


def why_none_will_do(outcomes: list[Outcome]) -> str:
    nearest = max(outcomes, key=lambda each: each.share_within_limits)
    limits = nearest.report["limits"]
    return (
        f"no set-up meets the limits of {limits['first_token_ms']:g} ms to the first token and "
        f"{limits['per_token_ms']:g} ms per token for {REQUIRED_SHARE:.0%} of the requests. The nearest, "
        f"{name_of(nearest.setup)}, meets them for {nearest.share_within_limits:.1%}: "
        "raise the limits or the budget, or lower the load"
    )


def autoscaled_text(simulation: Simulation, outcome: Outcome) -> str:
    mean = simulation.worker_s / simulation.clock.now
    return (
        f"With its autoscaling, and workers that start in {START_S} s: {outcome.share_within_limits:.0%} "
        f"within limits, on {mean:.1f} workers on average, after {len(simulation.decisions)} changes."
    )


def plot(outcomes: list[Outcome], output: Path) -> None:
    outcomes = shown(outcomes)
    limits = outcomes[0].report["limits"]
    panels = (
        ("Requests/s within limits", [each.goodput for each in outcomes], None),
        ("First token, p90 (ms)", [each.latency_ms("first_token", 90) for each in outcomes], limits["first_token_ms"]),
        ("Per token, p90 (ms)", [each.latency_ms("per_token", 90) for each in outcomes], limits["per_token_ms"]),
    )
    with drawing(output, (11, 1.2 + 0.4 * len(outcomes))) as figure:
        axes = figure.subplots(1, len(panels), sharey=True)
        names = [name_of(each.setup) for each in outcomes]
        colors = ["C0"] + ["silver"] * (len(outcomes) - 1)
        for panel, (title, values, limit) in zip(axes, panels, strict=True):
            panel.bar_label(panel.barh(names, values, color=colors), fmt=" %.0f" if limit else " %.2f")
            panel.set(title=title, xticks=[], xmargin=0.2)
            if limit:
                panel.axvline(limit, color="C3", linestyle=":", zorder=0)
                panel.set_xticks([limit], [f"limit: {limit:g}"])
        axes[0].invert_yaxis()


def write_config(scenario: Scenario, setup: Setup, output: Path) -> None:
    """With every option that was given. It may hold keys, so only its owner can read it."""
    config = scenario.config
    given, defaults = options_in(config), options_in(ClusterConfig())
    context = given.pop("context_servers")
    document = {name: value for name, value in given.items() if value != defaults[name] and name not in _CHOSEN}
    document = {"version": VERSION, "model": config.model} | document
    if autoscaling := {
        name: document.pop(name) for name in keys.options_of(type(config.autoscaling)) if name in document
    }:
        document["autoscaling"] = autoscaling
    document["device"] = scenario.profile.device
    if scenario.shares_cores and not scenario.profile.lends_cores:
        num_ranks = (setup.context + setup.generation) * scenario.num_stages
        document["threads"] = max(scenario.budget // num_ranks, 1)
    groups: dict[str, dict[str, Any]] = {name: {} for name in keys.GROUPS}
    for name in context:
        if context[name] != given[name] and name not in _CHOSEN:
            groups["context_servers"][name] = context[name]
            groups["generation_servers"][name] = document.pop(name, defaults[name])
    for (name, role), size in zip(keys.GROUPS.items(), setup, strict=False):
        degree = {"tensor_parallel_size": setup.degree_of(role)} if scenario.profile.device == "cuda" else {}
        document[name] = {"num_instances": size} | degree | groups[name]
    plain = json.loads(json.dumps(document, default=lambda path: str(path.absolute())))
    text = yaml.safe_dump(plain, sort_keys=False, allow_unicode=True).encode()
    if output.exists() and not output.is_file():  # such as /dev/stdout, which must not be replaced
        output.write_bytes(text)
        return
    with replacing(output) as file:
        file.write(text)
