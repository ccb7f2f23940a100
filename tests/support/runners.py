"""The torch-level model on its own, and checks that hold on every device."""

import random
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from baton.config import EngineConfig
from baton.engine import torch_loading
from baton.engine.runner import Chunk

NUM_BLOCKS = 512


@contextmanager
def torch_runner(model, kernels=torch_loading.PLAIN_KERNELS, **settings):
    """On a CPU, the Triton kernels run in Triton's interpreter."""
    config = EngineConfig(**{"device": "cpu", "kv_blocks": NUM_BLOCKS, "max_model_len": 2048} | settings)
    if config.device == "cuda":
        config = replace(config, compute_dtype=settings.get("compute_dtype", "bfloat16"))
        runner = torch_loading.load_on_gpus(model, config, None, lambda *_: None).runner
    else:
        runner = torch_loading.load_on_cpu_ranks(model, config, None, lambda *_: None, kernels).runner
    try:
        yield runner
    finally:
        runner.close()


def all_logits(runner, token_ids):
    return runner.to_host(runner.forward([Chunk(token_ids, 0, list(range(NUM_BLOCKS // 4)), len(token_ids))]))


def relative_error(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def check_same_bits_in_any_chunk_and_batch(runner, token_ids, chunk_sizes, batch_sizes):
    """Returns the number of rows in each step that it tried."""
    rng = random.Random(1)
    expected = all_logits(runner, token_ids)
    row_counts = []
    assert np.isfinite(expected).all()
    runner.rank.pool.fill_(np.nan)  # what an earlier request may have left
    blocks = rng.sample(range(NUM_BLOCKS), NUM_BLOCKS)
    start = 0
    own = blocks[: NUM_BLOCKS // 4]
    spare = blocks[NUM_BLOCKS // 4 :]
    while start < len(token_ids):
        stop = min(start + rng.choice(chunk_sizes), len(token_ids))
        num_outputs = rng.randint(0 if stop - start > 1 else 1, stop - start)
        others = [
            Chunk(rng.choices(token_ids, k=rng.choice([1, 1, 3])), 0, [block_id], 1)
            for block_id in spare[: rng.choice(batch_sizes)]
        ]
        place = rng.randint(0, len(others))
        chunks = [*others[:place], Chunk(token_ids[start:stop], start, own, num_outputs), *others[place:]]
        logits = runner.to_host(runner.forward(chunks))[place : place + num_outputs]
        row_counts.append(sum(len(chunk.token_ids) for chunk in chunks))
        same = logits.tobytes() == expected[stop - num_outputs : stop].tobytes()
        assert same, f"positions {start} to {stop} differ in a step of {row_counts[-1]} rows"
        start = stop
    return row_counts
