"""Attention over the keys and values of each head. A rank holds some of the heads."""

import numpy as np
from torch import Tensor

from baton.engine.torch.kernels.interface import Gains, Heads, Parts
from baton.engine.torch.parts.context import LayerContext
from baton.engine.torch.share import Share
from baton.models.architecture import Attention
from baton.models.caches import place_of
from baton.models.formats.matrix import Matrix
from baton.models.tensors.arranging import cache_divisors, head_gains, keys_and_values, queries_and_gates


class RankAttention:
    def __init__(self, part: Attention, share: Share) -> None:
        self._part = part
        self._place = place_of(part, share.caches)
        weights = share.weights
        size = part.head_dim
        self._num_turned = share.shard.count(part.num_heads) + share.shard.count(part.num_kv_heads)
        query, gates = queries_and_gates(part, weights, share.shard)
        qkv = Matrix.join([query, *keys_and_values(part, weights, share.shard)])
        turned = np.arange(self._num_turned * size).reshape(-1, size)[:, part.rope.order(size)]
        features = np.append(turned, np.arange(turned.size, len(qkv.values)))
        self._qkv = share.weight(qkv.rows(features))
        self._gates = share.weight(gates) if gates else None
        self._sinks = share.place(weights.vector(part.sinks)[share.shard.of(part.num_heads)]) if part.sinks else None
        self._out = share.out_of(part)
        norm = None
        if part.query_norm:
            gains = head_gains(part, weights, share.shard).ravel()
            norm = Gains(share.place(gains[features[: gains.size]].reshape(-1, size)), float(part.query_norm.eps))
        self._norm_is_wide = bool(part.query_norm and part.query_norm.gains.size > size)
        self._heads = Heads(norm, share.angles(part.rope), kv_copies=max(share.shard.degree // part.num_kv_heads, 1))
        self._kv_scales = share.kv_scales(part)
        divisors = cache_divisors(part, weights, share.shard)
        self._divisors = None if divisors is None else share.place(divisors)

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        kernels = step.kernels
        cache, batch = step.of_layer(*self._place)
        qkv = step.project(inputs, self._qkv)
        heads = self._heads
        if self._norm_is_wide:
            squares = kernels.head_squares(qkv, self._num_turned, self._part.head_dim)
            heads = heads._replace(squares=step.rows.group.gather(squares))
        turning = batch
        if step.row_angles and self._part.rope.axes:
            heads = heads._replace(angles=step.row_angles.by_rope[self._part.rope])
            turning = batch._replace(positions=step.row_angles.rows)
        queries = kernels.rotate_and_cache(qkv, heads, cache, turning, self._divisors)
        kernels.copy_slots(cache, batch)
        attended = inputs.new_empty(*queries.shape[:2], self._part.value_dim)
        kernels.attend(
            queries,
            cache,
            batch,
            window=self._part.window,
            scale=self._part.scale,
            out=attended,
            sinks=self._sinks,
            kv_scales=self._kv_scales,
            num_ahead=batch.num_ahead if self._part.sees_whole_tile and len(batch.num_ahead) else None,
        )
        attended = attended.flatten(1)
        if self._gates:
            attended = kernels.gate(attended, step.project(inputs, self._gates))
        return step.finish(attended, self._out)
