"""Which set-ups of a budget are worth replaying, and how they rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton.bench.report import Limits, summarize
from baton.deploy.planning.simulation import Scenario, Setup, Simulation
from baton.errors import InvalidRequestError

_TIE = 0.98  # of the best goodput
REQUIRED_SHARE = 0.95  # a set-up meets the limits if this share of its requests does


@dataclass(frozen=True)
class Outcome:
    setup: Setup
    report: dict[str, Any]  # as `baton bench` gives it, without the records and gaps

    @property
    def goodput(self) -> float:
        return float(self.report["goodput_requests_s"])

    @property
    def share_within_limits(self) -> float:
        return float(self.goodput * self.report["duration_s"] / self.report["requests"])

    @property
    def meets_limits(self) -> bool:
        return round(self.share_within_limits, 9) >= REQUIRED_SHARE  # the share comes from a quotient of floats

    def latency_ms(self, name: str, share: int) -> float:
        return float((self.report[f"{name}_ms"] or {}).get(f"p{share}", 0))

    @property
    def strain(self) -> float:
        """How near the slower requests come to a limit."""
        limits = self.report["limits"]
        return float(max(self.latency_ms(name, 90) / limits[f"{name}_ms"] for name in ("first_token", "per_token")))


def outcome_of(simulation: Simulation, setup: Setup, limits: Limits) -> Outcome:
    report = summarize("", simulation.records, limits)
    del report["records"], report["between_tokens_ms"]
    return Outcome(setup, report)


def rank(outcomes: list[Outcome]) -> list[Outcome]:
    """Put the set-ups that meet the limits first, and sort by goodput.

    Of those that are level with the best, the one with the most room to its limits wins.
    """
    best = max(each.goodput for each in [each for each in outcomes if each.meets_limits] or outcomes)

    def key(outcome: Outcome) -> tuple[bool, float, float]:
        if best and outcome.goodput >= _TIE * best:
            return not outcome.meets_limits, -best, outcome.strain
        return not outcome.meets_limits, -outcome.goodput, -outcome.report["output_tok_s"]

    return sorted(outcomes, key=key)


def search(scenario: Scenario, limits: Limits, on_replay: Callable[[Setup], object] = lambda _: None) -> list[Outcome]:
    """The best comes first."""
    outcomes: dict[Setup, Outcome] = {}

    def best_of(setups: list[Setup]) -> Setup:
        for setup in setups:
            if setup not in outcomes:
                on_replay(setup)
                outcomes[setup] = outcome_of(Simulation(scenario, setup), setup, limits)
        return rank([outcomes[setup] for setup in setups])[0].setup

    profile = scenario.profile
    if scenario.shares_cores:
        for size in profile.workers:
            best_of([Setup(0, size)])
            _best_split(best_of, size, degree=1)
    elif profile.device == "cpu":
        if scenario.budget % profile.machine_size:
            raise InvalidRequestError(f"--cores must be a multiple of the {profile.machine_size} that were measured")
        best_of([Setup(0, scenario.budget // profile.machine_size)])
        _best_split(best_of, scenario.budget // profile.machine_size, degree=1)
    else:
        longest = min(scenario.workload.longest, max(each.max_model_len for each in profile.workers.values()))
        able = [degree for degree, each in sorted(profile.workers.items()) if each.max_model_len >= longest]
        _search_degrees(best_of, scenario.budget, scenario.num_stages, able)
    return rank(list(outcomes.values()))


def _search_degrees(
    best_of: Callable[[list[Setup]], Setup], num_gpus: int, num_stages: int, measured: list[int]
) -> None:
    budget = num_gpus // num_stages  # a degree counts the GPUs of one stage
    if not (degrees := [degree for degree in measured if degree <= budget]):
        raise InvalidRequestError(
            f"--gpus must be at least {measured[0] * num_stages}, the fewest on which a worker serves this load"
        )
    best_of([Setup(0, budget // degree, degree, degree) for degree in degrees])
    if splits := [setup for degree in degrees if (setup := _best_split(best_of, budget // degree, degree))]:
        best = best_of(splits)
        context_gpus = best.context * best.context_degree
        pairs = [(degree, best.generation_degree) for degree in degrees]
        pairs += [(best.context_degree, degree) for degree in degrees]
        setups = []
        for context_degree, generation_degree in pairs:
            context = max(round(context_gpus / context_degree), 1)
            generation = (budget - context * context_degree) // generation_degree
            setups += [Setup(context, generation, context_degree, generation_degree)] * (generation > 0)
        best_of(setups)


def _best_split(best_of: Callable[[list[Setup]], Setup], size: int, degree: int) -> Setup | None:
    """A coarse grid, then ever closer around its best."""

    def splits(contexts: range) -> list[Setup]:
        return [Setup(context, size - context, degree, degree) for context in contexts if 0 < context < size]

    if size < 2:
        return None
    stride = max(size // 4, 1)
    best = best_of(splits(range(stride, size, stride)))
    while stride > 1:
        stride = (stride + 1) // 2
        best = best_of(splits(range(best.context - stride, best.context + stride + 1, stride)))
    return best
