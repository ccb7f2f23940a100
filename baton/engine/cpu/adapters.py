"""Lay an adapter out for the CPU's kernels."""

import numpy as np

from baton.engine.cpu.kernels.base.vector import WIDTH
from baton.engine.cpu.kernels.linear import lora
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.memory import Arena, round_up
from baton.models.adapters import Adapter, Block, Site

_MOST_MODULES = 3  # of one site; the last one's terms may be padded to as many again


def narrowed_width(max_rank: int) -> int:
    return 2 * _MOST_MODULES * max_rank + WIDTH


class PackedAdapter:
    """Owns all memory that its directory points to."""

    def __init__(self, adapter: Adapter, sites: list[Site], dropped: "PackedAdapter | None" = None) -> None:
        """It takes over the memory of a `dropped` adapter, which no step reads any more. New memory is slower."""
        self._arena: Arena = dropped._arena if dropped else Arena()
        self._arena.rewind()
        self._arrays: list[np.ndarray] = []
        self._directory = np.zeros((len(sites), lora.FIELDS), np.int64)
        self.address: int = self._directory.ctypes.data
        for fields, site in zip(self._directory, sites, strict=True):
            if blocks := list(adapter.blocks(site)):
                fields[:] = self._pack(blocks, len(site.origins))

    def _pack(self, blocks: list[Block], num_features: int) -> tuple[int, ...]:
        starts = np.cumsum([0, *(len(block.down) for block in blocks)])
        firsts = np.zeros(num_features // WIDTH, np.int64)
        stops = firsts.copy()
        for block, start in reversed(list(zip(blocks, starts, strict=False))):
            firsts[block.features // WIDTH] = start
        for block, stop in zip(blocks, starts[1:], strict=True):
            stops[block.features // WIDTH] = stop
        num_terms = int((stops - firsts).max())
        num_vectors = round_up(int(firsts.max()) + num_terms, WIDTH) // WIDTH
        down = np.zeros((num_vectors * WIDTH, blocks[0].down.shape[1]), np.float32)
        up = np.zeros((num_features, num_terms), np.float32)
        for block, start in zip(blocks, starts, strict=False):
            down[start : start + len(block.down)] = block.down
            offsets = start - firsts[block.features // WIDTH]  # not 0 where two modules meet within a vector
            for offset in np.flatnonzero(np.bincount(offsets)):
                chosen = offsets == offset if offsets.any() else slice(None)
                up[block.features[chosen], offset : offset + len(block.down)] = block.up[chosen]
        return (
            self._keep(down.reshape(num_vectors, WIDTH, -1).swapaxes(1, 2)),
            num_vectors,
            self._keep(up.reshape(-1, GROUP, num_terms).swapaxes(1, 2)),
            num_terms,
            self._keep(firsts),
        )

    def _keep(self, array: np.ndarray) -> int:
        """Returns the address of a copy."""
        copy = self._arena.take(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[:] = array
        self._arrays.append(copy)
        return int(copy.ctypes.data)
