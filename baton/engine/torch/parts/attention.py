"""Attention over the keys and values of each head. A rank holds some of the heads."""

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.kernels.interface import Gains, Heads, Parts
from baton.engine.torch.parts.context import LayerContext
from baton.engine.torch.share import Share
from baton.models.architecture import Attention
from baton.models.caches import place_of
from baton.models.formats.matrix import Matrix
from baton.models.tensors.arranging import queries_and_gates


class RankAttention:
    def __init__(self, part: Attention, share: Share) -> None:
        self._part = part
        self._place = place_of(part, share.caches)
        weights = share.weights
        size = part.head_dim
        queries = share.shard.of(part.num_heads, size)
        keys = share.shard.of(part.num_kv_heads, size)
        self._num_turned = share.shard.count(part.num_heads) + share.shard.count(part.num_kv_heads)
        query, gates = queries_and_gates(part, weights, share.shard)
        qkv = Matrix.join([query, weights.matrix(part.key, keys), weights.matrix(part.value, keys)])
        turned = np.arange(self._num_turned * size).reshape(-1, size)[:, part.rope.order(size)]
        self._qkv = share.weight(qkv.rows(np.append(turned, np.arange(turned.size, len(qkv.values)))))
        self._gates = share.weight(gates) if gates else None
        self._sinks = share.place(weights.vector(part.sinks)[share.shard.of(part.num_heads)]) if part.sinks else None
        self._out = share.out_of(part)
        norm = None
        if part.query_norm and part.key_norm:
            query_gains = np.resize(weights.gains(part.query_norm), part.out.depth)[queries]
            key_gains = np.resize(weights.gains(part.key_norm), part.key.features)[keys]
            norm = Gains(share.place(np.append(query_gains, key_gains)[turned]), float(part.query_norm.eps))
        self._norm_is_wide = bool(part.query_norm and part.query_norm.gains.size > size)
        self._heads = Heads(norm, share.angles(part.rope), kv_copies=max(share.shard.degree // part.num_kv_heads, 1))
        self._kv_scales = share.kv_scales(part)

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        kernels = step.kernels
        cache, batch = step.of_layer(*self._place)
        qkv = step.project(inputs, self._qkv)
        heads = self._heads
        if self._norm_is_wide:
            squares = kernels.head_squares(qkv, self._num_turned, self._part.head_dim)
            heads = heads._replace(squares=step.rows.group.gather(squares))
        queries = kernels.rotate_and_cache(qkv, heads, cache, batch, self._kv_scales)
        kernels.copy_slots(cache, batch)
        attended = torch.empty_like(queries, dtype=inputs.dtype)
        kernels.attend(
            queries, cache, batch, self._part.window, self._part.scale, attended, self._sinks, self._kv_scales
        )
        attended = attended.flatten(1)
        if self._gates:
            attended = kernels.gate(attended, step.project(inputs, self._gates))
        return step.finish(attended, self._out)
