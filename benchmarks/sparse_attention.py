"""How a decoding step of sparse attention grows with the context, on the compiled model alone.

It runs the first layer of each model at its real widths, with random weights and caches full of random values. That
layer's MLP has as many weights as the experts that a token takes in a later layer, or nearly.
"""

from contextlib import closing
from functools import partial

import numpy as np
import transformers

from baton.config import EngineConfig
from baton.engine.cpu.runner import CpuRunner
from baton.engine.loading import size_pool
from baton.engine.runner import Chunk
from baton.models.caches import caches_of
from baton.models.description import ModelDescription
from baton.models.hub import architecture_of
from baton.models.tensors.weights import Weights
from baton.worker.cores import Cores
from baton.worker.resources import available_cores
from benchmarks.common import in_turns, seconds

MODEL_TYPES = {"DeepSeek V3.2": "deepseek_v32", "GLM-5": "glm_moe_dsa"}  # transformers' defaults are their sizes
LENGTHS = (4_000, 32_000)


def one_layer(model_type: str) -> ModelDescription:
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, vocab_size=64)
    return ModelDescription(model_type, architecture_of(config), frozenset(), "", weight_files=())


def filled_runner(model: ModelDescription, num_cores: int) -> CpuRunner:
    length = max(LENGTHS) + 1
    config = EngineConfig(device="cpu", max_model_len=length)
    config = size_pool(config.with_blocks(config.blocks_for(length)), model)
    runner = CpuRunner(Weights(model), config, Cores(num_cores), caches_of(model.architecture, config))
    for pool in runner.ranks[0].pools:
        pool[:] = np.random.default_rng(0).standard_normal(pool.shape, np.float32)
    return runner


def measure(name: str, model_type: str) -> None:
    with closing(filled_runner(one_layer(model_type), available_cores())) as runner:
        tables = [np.random.default_rng(0).permutation(cache.num_blocks).tolist() for cache in runner.caches]
        steps = [partial(runner.forward, [Chunk([5], length, tables, 1)]) for length in LENGTHS]
        short_s, long_s = in_turns(31, *(partial(seconds, step) for step in steps))
    print(
        f"{name}: {1e3 * short_s:.1f} ms a layer at {LENGTHS[0]:,} tokens, and {1e3 * long_s:.1f} ms at "
        f"{LENGTHS[1]:,}, which is {long_s / short_s:.2f} times as long"
    )


if __name__ == "__main__":
    for each in MODEL_TYPES.items():
        measure(*each)
