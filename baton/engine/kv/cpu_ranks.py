"""How blocks leave and enter the pools of a CPU worker's ranks.

They travel with all their heads together, in the compiled model's layout, so that any two degrees can pair.
"""

from collections.abc import AsyncGenerator
from functools import partial

import numpy as np
import torch

from baton.engine.cpu.kernels.attention import KEYS, PAGE, VALUES
from baton.engine.cpu.runner import CpuRunner, block_shape
from baton.engine.kv.cpu import fill
from baton.engine.kv.mover import Received, to_the_end
from baton.engine.torch.rank import RunnerSpec
from baton.models.dtypes import numpy_dtype
from baton.models.sharding import Shard
from baton.worker.backend import KvOffer, RemoteKv


class CpuRanksMover:
    def __init__(self, spec: RunnerSpec) -> None:
        model = spec.model.architecture
        self._config = spec.config
        degree = len(spec.devices)
        self._pools = spec.host_pools().view(torch.uint8).numpy().view(numpy_dtype(spec.config.kv_dtype))
        self._heads = [Shard(rank, degree).of(model.num_kv_heads) for rank in range(degree)]
        self._shape = block_shape(model, spec.config)
        self._half = model.head_dim // 2

    def offer(self, block_ids: list[int]) -> KvOffer:
        async def read(first: int, stop: int) -> AsyncGenerator[np.ndarray, None]:
            block = np.zeros(self._shape, self._pools.dtype)
            for block_id in block_ids[first:stop]:
                for held, paged in self._views(block_id, block):
                    paged[:] = held
                yield block

        return KvOffer(b"", len(block_ids), CpuRunner.kv_layout, read)

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        blocks = list(np.empty((len(block_ids), *self._shape), self._pools.dtype))
        received = await fill(kv, first_block, blocks, self._config)
        await to_the_end(partial(self._scatter, block_ids, blocks))
        return received

    def _scatter(self, block_ids: list[int], blocks: list[np.ndarray]) -> None:
        for block_id, block in zip(block_ids, blocks, strict=True):
            for held, paged in self._views(block_id, block):
                held[:] = paged

    def _views(self, block_id: int, block: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each rank's keys and values, in its pool and in `block`, as [heads, layers, pages, PAGE, 2, half]."""
        outer = block.shape[:3]
        keys = block[:, :, :, KEYS].reshape(*outer, 2, -1, PAGE).transpose(2, 1, 0, 5, 3, 4)
        values = block[:, :, :, VALUES].reshape(*outer, PAGE, 2, -1).transpose(2, 1, 0, 3, 4, 5)
        views = []
        for pool, heads in zip(self._pools, self._heads, strict=True):
            for part, paged in ((KEYS, keys[heads, ..., : self._half]), (VALUES, values[heads, ..., : self._half])):
                views.append((pool[block_id, :, :, part].reshape(paged.shape), paged))
        return views
