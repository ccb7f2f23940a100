"""Whole loads are in `tests/deploy/planning/test_simulation.py`."""

import pytest

from baton import StartupError
from baton.config import AutoscalingConfig, EngineConfig
from baton.config.files.reading import load_config
from baton.deploy.control.autoscaler import Autoscaler
from baton.engine.core.tables import Sequence, Tables
from baton.models.caches import Cache

LIMITS = AutoscalingConfig(max_context=4, max_generation=4)
IDLE = dict.fromkeys(["running", "waiting", "busy_us", "prompts_read", "steps", "tokens_generated"], 0)


def status(num_context, *pool_percents):
    workers = [("context", 0)] * num_context + [("generation", percent) for percent in pool_percents]
    common = IDLE | {"state": "ready", "address": "", "blocks": 100}
    entries = [common | {"role": role, "pid": pid, "blocks_in_use": used} for pid, (role, used) in enumerate(workers)]
    return {"queued": 0, "workers": entries}


def first_decision(autoscaler, times, info, may_switch=True):
    decisions = ((now, autoscaler.decide(now, info, LIMITS, may_switch)) for now in times)
    return next((now, *map(each.counts.get, ("context", "generation"))) for now, each in decisions if each)


def test_a_worker_that_was_slow_to_start_still_stays_for_the_whole_delay():
    autoscaler = Autoscaler()
    assert first_decision(autoscaler, range(0, 10, 2), status(1, 72)) == (2, 1, 2)
    assert first_decision(autoscaler, range(300, 600, 2), status(1, 69, 0)) == (420, 1, 1)


@pytest.mark.parametrize(("may_switch", "counts"), [(True, (1, 2)), (False, (2, 2))])
def test_only_roles_that_are_alike_switch(may_switch, counts):
    autoscaler = Autoscaler()
    assert not any(autoscaler.decide(now, status(2, 0), LIMITS, may_switch) for now in range(0, 40, 2))
    assert first_decision(autoscaler, [40], status(2, 90), may_switch) == (40, *counts)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{max_generation: 4}", "needs both"),
        ("{max_context: 2, max_generation: 2, min_generation: 3}", "autoscaling.min_generation must be at most"),
        ("{max_context: 0, max_generation: 2, first_token_limit_ms: 90}", "has no effect without any"),
        ("{max_contex: 2}", "the nearest is autoscaling.max_context"),
    ],
)
def test_limits_that_make_no_sense_are_named(tmp_path, section, message):
    (tmp_path / "cluster.yaml").write_text(f"autoscaling: {section}")
    with pytest.raises(StartupError, match=message):
        load_config(tmp_path / "cluster.yaml", {})


@pytest.mark.parametrize("kind", ["state", "window", "full"])
def test_a_workers_fullest_pool_counts_however_small_it_is(kind):
    info = status(1, 1)
    info["workers"][1] |= {"blocks": 1010, "blocks_in_use": 20, f"{kind}_blocks": 10, f"{kind}_blocks_in_use": 10}
    assert first_decision(Autoscaler(), range(0, 10, 2), info) == (2, 1, 2)


def test_a_full_pool_counts_beside_roomier_ones_of_its_kind():
    """So it is with DeepSeek V4's unfinished groups."""
    tables = Tables((Cache("unpooled", 16, 4, 9), Cache("unpooled", 128, 0, 1)), EngineConfig())
    sequence = Sequence([1, 2, 3])
    tables.skip_to(sequence, 0)
    tables.grow(sequence, [])
    info = status(1, 1)
    info["workers"][1] |= tables.stats()
    assert first_decision(Autoscaler(), range(0, 10, 2), info) == (2, 1, 2)
