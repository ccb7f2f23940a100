"""How blocks leave and enter the pools of a CPU worker's ranks.

They travel with all their heads together, in the compiled model's layout, so that any two degrees can pair.
"""

from collections.abc import AsyncGenerator
from functools import partial

import numpy as np
import torch

from baton.engine.cpu.layout import block_shape, views
from baton.engine.cpu.runner import CpuRunner
from baton.engine.kv.cpu import fill
from baton.engine.kv.regions import RANK_LAYOUT, Regions
from baton.engine.kv.transfer import Received, to_the_end
from baton.engine.torch.rank import RunnerSpec
from baton.models.formats.dtypes import numpy_dtype
from baton.models.tensors.sharding import Shard, dtype_name
from baton.worker.backend import KvOffer, RemoteKv


class CpuRanksMover:
    """Copies the blocks of one cache between the ranks' pools and whole blocks. It is a `KvMover`."""

    def __init__(self, spec: RunnerSpec, index: int) -> None:
        cache = spec.caches[index]
        self._config = spec.config
        self._layer = cache.layers[0]
        degree = len(spec.devices)
        self._pools = spec.host_pools(index).view(torch.uint8).numpy().view(numpy_dtype(dtype_name(cache, spec.config)))
        self._heads = [Shard(rank, degree).of(self._layer.kept.num_heads) for rank in range(degree)]
        self._shape = block_shape(cache)
        self.regions = Regions(
            layout=RANK_LAYOUT,
            addresses=[pool.ctypes.data for pool in self._pools],
            gpus=[],
            num_blocks=cache.num_blocks,
            num_heads=self._layer.kept.num_heads,
            head_bytes=self._pools[0, 0, 0].nbytes,
        )

    def offer(self, block_ids: list[int], may_copy: bool = True) -> KvOffer:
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
        """Return pairs of views on the same values, one in a rank's pool and one in `block`."""
        return [
            pair
            for pool, heads in zip(self._pools, self._heads, strict=True)
            for pair in views(self._layer, pool[block_id], block, heads)
        ]
