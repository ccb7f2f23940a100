"""The indexer of sparse attention."""

import numpy as np
from torch import Tensor

from baton.engine.torch.kernels.interface import Gains
from baton.engine.torch.parts.context import LayerContext
from baton.engine.torch.share import Share
from baton.models.architecture import Indexer
from baton.models.caches import place_of


class RankIndexer:
    """Every rank computes all of it, so all choose alike without an exchange."""

    def __init__(self, part: Indexer, share: Share) -> None:
        self._part = part
        self._place = place_of(part, share.caches)
        weights = share.weights
        order = part.rope.order(part.size)
        of_queries = np.arange(part.query.features).reshape(-1, part.size)[:, order].ravel()
        self._query = share.weight(weights.matrix(part.query).rows(of_queries))
        self._key = share.weight(weights.matrix(part.key).rows(order))
        self._head_weights = share.weight(weights.matrix(part.head_weights))
        self._norm = Gains(share.place(weights.gains(part.key_norm)[order]), float(part.key_norm.eps))
        self._bias = share.place(weights.vector(part.key_bias)[order])
        self._angles = share.angles(part.rope)

    def choose(self, inputs: Tensor, narrowed: Tensor, top_k: int, step: LayerContext) -> Tensor:
        """Keep the rows' keys, and return the positions that each row attends to. The queries come from `narrowed`."""
        kernels = step.kernels
        cache, batch = step.of_layer(*self._place)
        queries = step.project(narrowed, self._query).view(len(inputs), -1, self._part.size)
        keys = step.project(inputs, self._key)
        queries = kernels.index_and_cache(queries, keys, self._norm, self._bias, self._angles, cache, batch)
        kernels.copy_slots(cache, batch)
        return kernels.choose_entries(queries, step.in_float32(inputs, self._head_weights), cache, batch, top_k)
