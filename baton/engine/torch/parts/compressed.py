"""Attention over a window of tokens and over compressed entries. A rank holds some groups of heads."""

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.kernels.interface import Choices, Entries, Gains, Paged, Parts, Turning, query_dtype
from baton.engine.torch.parts.context import LayerContext, normed
from baton.engine.torch.share import Share
from baton.models.architecture import CompressedAttention, Compressor, EntryIndexer
from baton.models.caches import place_of
from baton.models.rope import Rope
from baton.models.tensors.arranging import out_down_by_group, values_and_gates


class RankCompressor:
    def __init__(self, part: Compressor, rope: Rope, share: Share) -> None:
        self._stride = part.unpooled.stride
        self._place = place_of(part, share.caches)
        self._unpooled_place = place_of(part.unpooled, share.caches)
        self._matrix = share.weight(values_and_gates(part.unpooled, share.weights))
        self._position_bias = share.place(share.weights.vector(part.position_bias).reshape(self._stride, -1, part.size))
        self._turning = Turning(share.gains(part.norm), share.angles(rope))

    def forward(self, inputs: Tensor, step: LayerContext) -> Entries:
        """Keep the rows, and make the entry of each group that they complete."""
        unpooled = Paged(*step.of_layer(*self._unpooled_place))
        entries = Paged(*step.of_layer(*self._place))
        step.kernels.keep_tap(step.in_float32(inputs, self._matrix), *unpooled)
        step.kernels.pool(unpooled, self._position_bias, self._turning, entries)
        return Entries(entries, self._stride)


class RankEntryIndexer:
    def __init__(self, part: EntryIndexer, rope: Rope, share: Share) -> None:
        self._part = part
        self._keys = RankCompressor(part.keys, rope, share)
        self._query = share.weight(share.weights.matrix(part.query))
        self._head_weights = share.weight(share.weights.matrix(part.head_weights))
        self._turning = Turning(None, share.angles(rope))

    def choose(self, inputs: Tensor, narrowed: Tensor, step: LayerContext) -> Tensor:
        """Keep the rows' keys, and return the entries that each row attends to. The queries come from `narrowed`."""
        keys = self._keys.forward(inputs, step)
        cache, batch = keys.paged
        queries = step.project(narrowed, self._query).view(len(inputs), self._part.num_heads, -1)
        queries = step.kernels.turn_heads(queries, self._turning, batch, query_dtype(cache))
        head_weights = step.in_float32(inputs, self._head_weights)
        return step.kernels.choose_entries(queries, head_weights, cache, batch, self._part.top_k, keys.stride)


class RankCompressedAttention:
    """Every rank computes and keeps all keys and entries, and chooses alike."""

    def __init__(self, part: CompressedAttention, share: Share) -> None:
        self._part = part
        self._place = place_of(part, share.caches)
        weights = share.weights
        shard = share.shard
        angles = share.angles(part.rope)
        self._key = share.weight(weights.matrix(part.key))
        self._key_turning = Turning(share.gains(part.key_norm), angles)
        self._compressor = RankCompressor(part.compressor, part.rope, share) if part.compressor else None
        self._indexer = RankEntryIndexer(part.indexer, part.rope, share) if part.indexer else None
        self._query_down = share.weight(weights.matrix(part.query_down))
        self._query_norm = share.gains(part.query_norm)
        self._query = share.weight(weights.matrix(part.query, shard.of(part.num_heads, part.out_down.depth)))
        no_gains = Gains(share.place(np.ones(part.head_dim, np.float32)), float(part.query_norm.eps))
        self._query_turning = Turning(no_gains, angles)
        self._sinks = share.place(weights.vector(part.sinks)[shard.of(part.num_heads, part.sharing)])
        self._out_down = share.stack(out_down_by_group(part, weights, shard), shard.count(part.num_heads))
        self._out = share.out_of(part)

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        part = self._part
        kernels = step.kernels
        window = Paged(*step.of_layer(*self._place))
        kernels.keep_keys(step.project(inputs, self._key), self._key_turning, window)
        kernels.copy_slots(*window)
        entries = self._compressor.forward(inputs, step) if self._compressor else None
        narrowed = normed(kernels, step.project(inputs, self._query_down), self._query_norm)
        if entries and self._indexer:
            step.chosen[:] = [self._indexer.choose(inputs, narrowed, step)]  # where a trainer finds it
            entries = entries._replace(chosen=step.chosen[0])

        queries = step.project(narrowed, self._query).view(len(inputs), -1, part.head_dim)
        queries = kernels.turn_heads(queries, self._query_turning, window.batch, query_dtype(window.cache))
        attended = torch.empty_like(queries, dtype=inputs.dtype)
        kernels.attend_compressed(queries, self._sinks, window, part.window, entries, attended)
        turning = self._query_turning._replace(norm=None)
        attended = kernels.turn_heads(attended, turning, window.batch, inputs.dtype, direction=-1)

        groups = Choices.of_all(len(inputs), len(self._out_down.values), inputs.device)
        narrowed = step.project(attended.view(-1, part.out_down.depth), self._out_down, choices=groups)
        return step.finish(narrowed.view(len(inputs), -1), self._out)
