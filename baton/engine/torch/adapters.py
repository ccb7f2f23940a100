"""A rank's LoRA adapters. Each has a slot in tensors that never move, so graphs need no recording again.

To the kernels, adapters are experts of which a row takes one or none.
"""

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Choices, Kernels, Weight
from baton.models.adapters import Adapter, Site

_RANK_MULTIPLE = 16


class AdapterSlots:
    def __init__(self, sites: list[Site], num_slots: int, max_rank: int, like: Tensor) -> None:
        """Modules that share a site have their ranks side by side."""
        self._sites = sites
        ranks = [-(-len(site.modules) * max_rank // _RANK_MULTIPLE) * _RANK_MULTIPLE for site in sites]
        self._downs = [
            like.new_zeros(num_slots, rank, len(site.columns)) for site, rank in zip(sites, ranks, strict=True)
        ]
        self._ups = [
            like.new_zeros(num_slots, len(site.origins), rank) for site, rank in zip(sites, ranks, strict=True)
        ]

    def load(self, slot: int, adapter: Adapter) -> None:
        for site, downs, ups in zip(self._sites, self._downs, self._ups, strict=True):
            down, up = (np.zeros(each.shape[1:], np.float32) for each in (downs, ups))
            start = 0
            for block in adapter.blocks(site):
                own = slice(start, start + len(block.down))
                down[own] = block.down
                up[block.features, own] = block.up
                start = own.stop
            downs[slot].copy_(torch.from_numpy(down))
            ups[slot].copy_(torch.from_numpy(up))

    def down(self, weight: Weight) -> Weight:
        """Return each adapter's matrix that narrows the inputs of a weight. It has that weight's slices."""
        assert weight.site is not None
        return Weight(self._downs[weight.site], slices=weight.slices)

    def addend(self, kernels: Kernels, narrowed: Tensor, weight: Weight, choices: Choices) -> Tensor:
        """What the rows' adapters add to a weight's products, in float32. It is zero for a row that has none."""
        assert weight.site is not None
        zeros = narrowed.new_zeros(len(narrowed), weight.num_features, dtype=torch.float32)
        return kernels.matmul(narrowed, Weight(self._ups[weight.site]), zeros, choices)


def adapter_choices(batch: Batch) -> Choices:
    # A matmul reads only the shape of `experts` and `weights`, so any tensor of [rows, 1] can stand for both.
    one_each = batch.positions[:, None]
    return Choices(one_each, one_each, batch.adapted, batch.adapted_counts, len(batch.adapted))
