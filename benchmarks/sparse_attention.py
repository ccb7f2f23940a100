"""How a decoding step of sparse attention grows with the context, on the compiled model alone.

It runs the layers in `shapes.py`, with caches full of random values.
"""

from contextlib import closing
from functools import partial

import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.runner import CpuRunner
from baton.engine.loading import size_pool
from baton.engine.runner import Chunk
from baton.models.caches import Cache, caches_of
from baton.models.description import ModelDescription
from baton.models.tensors.weights import Weights
from baton.worker.cores import Cores
from baton.worker.resources import available_cores
from benchmarks.common import in_turns, seconds
from benchmarks.shapes import shaped_like

SPARSE_SHAPES = ("deepseek-v3.2", "glm-5", "deepseek-v4-flash")
LENGTHS = (4_000, 32_000)


def filled_runner(model: ModelDescription, num_cores: int) -> CpuRunner:
    length = max(LENGTHS) + 1
    config = EngineConfig(device="cpu", max_model_len=length)
    config = size_pool(config.with_blocks(config.blocks_for(length)), model)
    runner = CpuRunner(Weights(model), config, Cores(num_cores), caches_of(model.architecture, config))
    for pool in runner.ranks[0].pools:
        pool[:] = np.random.default_rng(0).standard_normal(pool.shape, np.float32)
    return runner


def scattered_table(cache: Cache) -> list[int]:
    """A window's pool is smaller than its table, so its blocks come round again."""
    blocks = np.random.default_rng(0).permutation(cache.num_blocks)
    table: list[int] = np.resize(blocks, cache.blocks_for(max(LENGTHS) + 1)).tolist()
    return table


def measure(name: str) -> None:
    with closing(filled_runner(shaped_like(name), available_cores())) as runner:
        tables = [scattered_table(cache) for cache in runner.caches]
        steps = [partial(runner.forward, [Chunk([5], length, tables, 1)]) for length in LENGTHS]
        short_s, long_s = in_turns(31, *(partial(seconds, step) for step in steps))
    print(
        f"{name}: {1e3 * short_s:.1f} ms a step at {LENGTHS[0]:,} tokens, and {1e3 * long_s:.1f} ms at "
        f"{LENGTHS[1]:,}, which is {long_s / short_s:.2f} times as long"
    )


if __name__ == "__main__":
    for each in SPARSE_SHAPES:
        measure(each)
