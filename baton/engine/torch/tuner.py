"""What `baton tune` runs: steps of every size through one rank of a model, while its kernels are examined."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import torch

from baton.config import EngineConfig
from baton.engine.runner import GRAPH_ROWS, Chunk
from baton.engine.torch.kernels.cuda.tuning import Finding, Timer, tuning
from baton.engine.torch.rank import Rank, RunnerSpec
from baton.models.architecture import Linear, Stack, Vector, changed
from baton.models.description import ModelDescription

CONTEXT_TOKENS = 1024  # that a decoding stream has behind it


def one_of_each_branch(model: ModelDescription) -> ModelDescription:
    """With random weights. Branches that differ only in their tensors' names launch the same kernels."""
    distinct = {}
    for branch in model.architecture.branches:
        nameless = changed(branch, Linear, lambda linear: replace(linear, module=""))
        nameless = changed(nameless, Vector, lambda vector: replace(vector, name=""))
        distinct[changed(nameless, Stack, lambda _: Stack("", ()))] = branch
    architecture = replace(model.architecture, branches=tuple(distinct.values()), tower=None)  # a tower is not tuned
    return replace(model, architecture=architecture, weight_files=())


def step_sizes(config: EngineConfig) -> list[int]:
    """A site covers the rows up to a power of two."""
    most = config.token_budget + config.max_batch_size
    return [*(2**power for power in range(4, (most - 1).bit_length())), most]


def sized_for_tuning(config: EngineConfig) -> EngineConfig:
    longest = max(CONTEXT_TOKENS + 1, *step_sizes(config))
    config = config.with_blocks(GRAPH_ROWS[-1] * config.blocks_for(CONTEXT_TOKENS + 1) + config.blocks_for(longest))
    return replace(config, max_model_len=longest)


def examine(
    spec: RunnerSpec, sizes: list[int], timer: Timer, num_known: int = CONTEXT_TOKENS
) -> Iterator[tuple[str, Finding]]:
    """Steps that a graph holds are taken to decode, and larger ones to read a prompt."""
    rank = Rank(spec, 0)
    for pool in rank.pools:
        for blocks in pool.split(1024):
            blocks.copy_(torch.randn(blocks.shape, device=pool.device))
    token_ids = torch.randint(spec.model.architecture.vocab_size, (max(sizes),)).tolist()

    def tables(index: int, length: int) -> list[list[int]]:
        counts = [cache.blocks_for(length) for cache in spec.caches]
        return [
            [at % cache.num_blocks for at in range(index * count, (index + 1) * count)]
            for cache, count in zip(spec.caches, counts, strict=True)
        ]

    with closing(rank), tuning(timer) as tuner:
        for num_rows in sizes:
            chunks = [Chunk(token_ids[:num_rows], 0, tables(0, num_rows), 1)]
            if num_rows <= GRAPH_ROWS[-1]:
                chunks = [Chunk([token_ids[row]], num_known, tables(row, num_known + 1), 1) for row in range(num_rows)]
            num_found = len(tuner.findings)
            rank.step(*spec.pack(chunks, None))
            yield from list(tuner.findings.items())[num_found:]
