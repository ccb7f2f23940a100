"""The torch-level model on its own, and checks that hold on every device."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from baton.config import EngineConfig
from baton.engine import torch_loading
from baton.engine.runner import Chunk
from baton.models.caches import NO_BLOCK, caches_of
from baton.models.stages import Stage
from tests.support.torch_ranks import PLAIN_KERNELS, load_on_cpu_ranks

NUM_BLOCKS = 512


@contextmanager
def torch_runner(model, kernels=PLAIN_KERNELS, stage=Stage(), **settings):
    """On a CPU, the Triton kernels run in Triton's interpreter."""
    config = EngineConfig(**{"device": "cpu", "kv_blocks": NUM_BLOCKS, "max_model_len": 2048} | settings)
    if config.device == "cuda":
        config = replace(config, compute_dtype=settings.get("compute_dtype", "bfloat16"))
        runner = torch_loading.load_on_gpus(model, config, None, lambda *_: None, stage=stage).runner
    else:
        runner = load_on_cpu_ranks(model, config, None, kernels, stage).runner
    try:
        yield runner
    finally:
        runner.close()


class InStages:
    """The stages of a model, which pass each step on. To the checks below it is one runner."""

    def __init__(self, stages):
        self.stages = stages
        spec = stages[0].spec
        model = spec.model.architecture
        self.caches = caches_of(model, spec.config)
        self.cache_indices = [each.spec.stage.cache_indices(model, self.caches) for each in stages]
        self.ranks = [each.rank for each in stages]
        self.to_host = stages[-1].to_host

    def forward(self, chunks):
        rows = None
        for stage, indices in zip(self.stages, self.cache_indices, strict=True):
            own = [chunk._replace(tables=[chunk.tables[index] for index in indices]) for chunk in chunks]
            rows = stage.forward_stage(own, rows)
        return rows


@contextmanager
def in_stages(model, count, kernels=PLAIN_KERNELS, **settings):
    with ExitStack() as stack:
        yield InStages(
            [stack.enter_context(torch_runner(model, kernels, each, **settings)) for each in Stage.all(count)]
        )


def pools_of(runner):
    """All that this process holds."""
    return [pool for rank in getattr(runner, "ranks", None) or [runner.rank] for pool in rank.pools]


def all_logits(runner, token_ids):
    tables = [list(range(cache.blocks_for(len(token_ids)))) for cache in runner.caches]
    return runner.to_host(runner.forward([Chunk(token_ids, 0, tables, len(token_ids))]))


def relative_error(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def check_same_bits_in_any_chunk_and_batch(runner, token_ids, chunk_sizes, batch_sizes, expected=None):
    """Chunks may end in wrong drafts, and lack the blocks that are no longer live. Returns each step's rows."""
    rng = random.Random(1)
    expected = all_logits(runner, token_ids) if expected is None else expected
    row_counts = []
    assert np.isfinite(expected).all()
    for pool in pools_of(runner):
        pool[:] = np.nan  # what an earlier request may have left
    shuffled = [rng.sample(range(cache.num_blocks), cache.num_blocks) for cache in runner.caches]
    start = 0
    while start < len(token_ids):
        stop = min(start + rng.choice(chunk_sizes), len(token_ids))
        num_outputs = rng.randint(0 if stop - start > 1 else 1, stop - start)
        drafts = rng.choices(token_ids, k=rng.choice([0, 0, 0, 2]) * (num_outputs > 0 and stop < len(token_ids) - 2))
        tables = [
            [NO_BLOCK] * cache.live(start).start + blocks[cache.live(start).start : cache.blocks_for(len(token_ids))]
            for cache, blocks in zip(runner.caches, shuffled, strict=True)
        ]
        own = Chunk(token_ids[start:stop] + drafts, start, tables, num_outputs + len(drafts), len(drafts))
        others = [
            Chunk(rng.choices(token_ids, k=rng.choice([1, 1, 3])), 0, [[blocks[-1 - index]] for blocks in shuffled], 1)
            for index in range(rng.choice(batch_sizes))
        ]
        place = rng.randint(0, len(others))
        chunks = [*others[:place], own, *others[place:]]
        logits = runner.to_host(runner.forward(chunks))[place : place + num_outputs]
        row_counts.append(sum(len(chunk.token_ids) for chunk in chunks))
        same = logits.tobytes() == expected[stop - num_outputs : stop].tobytes()
        assert same, f"positions {start} to {stop} differ in a step of {row_counts[-1]} rows"
        start = stop
    return row_counts


def check_a_tree_has_the_bits_of_its_paths(runner, token_ids, tolerance=0):
    """Its branches fork before, on and after the end of a block, from the first chain and from each other."""
    rng = random.Random(2)
    span = runner.caches[0].span
    start = span - 3
    fresh = iter(range(20, 60))

    def in_each_cache(table):
        return [table] * len(runner.caches)

    paths = [token_ids[: start + 6]]
    chunks = [Chunk(paths[0][start:], start, in_each_cache([10, 11]), 6, 5)]
    for parent, fork in [(0, start + 1), (0, span), (1, start + 2), (0, span + 2), (3, span + 1)]:
        own = rng.choices(token_ids, k=3)
        paths.append(paths[parent][:fork] + own)
        table = [*chunks[parent].tables[0][: fork // span], next(fresh), next(fresh)]
        chunks.append(Chunk(own, fork, in_each_cache(table), 3, 3, parent))
    expected = [all_logits(runner, [*path, 5]) for path in paths]
    for pool in pools_of(runner):
        pool[:] = np.nan
    runner.forward([Chunk(token_ids[:start], 0, chunks[0].tables, 1)])
    rows = np.concatenate([each[chunk.start : -1] for each, chunk in zip(expected, chunks, strict=True)])
    assert np.isfinite(rows).all()
    np.testing.assert_allclose(runner.to_host(runner.forward(chunks)), rows, rtol=0, atol=tolerance)
    # Each branch's blocks are now those of a plain sequence.
    following = [Chunk([5], len(path), chunk.tables, 1) for path, chunk in zip(paths, chunks, strict=True)]
    last_rows = [each[-1] for each in expected]
    np.testing.assert_allclose(runner.to_host(runner.forward(following)), last_rows, rtol=0, atol=tolerance)
