"""The parts of the torch-level model that keep something of a sequence. A rank holds some heads of each."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.adapters import AdapterSlots, adapter_choices
from baton.engine.torch.exchange import Exchange, RowShare
from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Choices, Gains, Heads, Kernels, Latents, Parts, Recurrence, Weight
from baton.engine.torch.share import Share
from baton.models.architecture import NO_WINDOW, Attention, DeltaNet, LatentAttention
from baton.models.caches import place_of
from baton.models.formats.matrix import Matrix
from baton.models.tensors.arranging import DeltaWeights, head_matrices, queries_and_gates


class LayerContext(NamedTuple):
    kernels: Kernels
    batches: list[Batch]  # by cache
    pools: list[Tensor]  # by cache: [blocks, heads, layers, ...]
    rows: RowShare
    num_addends: int | None  # that this rank sends of each sum, unless it is alone
    adapters: AdapterSlots | None

    def of_layer(self, cache: int, layer: int) -> tuple[Tensor, Batch]:
        return self.pools[cache][:, :, layer], self.batches[cache]

    def project(self, inputs: Tensor, weight: Weight, choices: Choices | None = None) -> Tensor:
        return self.kernels.matmul(inputs, weight, None, choices, self.adapted(inputs, weight))

    def in_float32(self, inputs: Tensor, weight: Weight) -> Tensor:
        """A product that is too sensitive to be rounded."""
        out = inputs.new_empty(len(inputs), weight.num_features, dtype=torch.float32)
        return self.kernels.matmul(inputs, weight, out, None, self.adapted(inputs, weight))

    def adapted(self, inputs: Tensor, weight: Weight) -> Tensor | None:
        """What the rows' adapters add to a product."""
        if self.adapters is None or weight.site is None or not len(self.batches[0].adapted):
            return None
        choices = adapter_choices(self.batches[0])
        down = self.adapters.down(weight)
        if not weight.slices:
            return self.adapters.addend(self.kernels, self.kernels.matmul(inputs, down, None, choices), weight, choices)
        own = inputs.new_empty(self.rows.num_own, down.num_features)
        narrowed = self.rows.whole(self.kernels.add_up(self.finish(inputs, down, choices), own))
        return self.adapters.addend(self.kernels, narrowed, weight, choices) if weight.slices.has_first else None

    def sliced(self, inputs: Tensor, weight: Weight, out: Tensor | None, choices: Choices | None = None) -> Tensor:
        """Return this rank's addends of a product whose depth the ranks divide."""
        return self.kernels.sliced_matmul(inputs, weight, out, choices, self.adapted(inputs, weight))

    def finish(self, inputs: Tensor, weight: Weight, choices: Choices | None = None) -> Parts:
        """Return all ranks' addends of such a product, for this rank's rows. Most branches end with it.

        It is an exchange, so all ranks must call it together.
        """
        exchange = Exchange(self.rows, self.num_addends, inputs, weight.num_features)
        return exchange.of_all_ranks(Parts(self.sliced(inputs, weight, exchange.rooms[0], choices)))

    def keep(self, rows: Tensor, place: tuple[int, int] | None) -> None:
        """Write a tap, if the model has it."""
        if place:
            self.kernels.keep_tap(rows.float(), *self.of_layer(*place))
            self.kernels.copy_slots(*self.of_layer(*place))


def normed(kernels: Kernels, rows: Tensor, norm: Gains | None) -> Tensor:
    return kernels.add_and_norm(torch.zeros_like(rows, dtype=torch.float32), Parts(rows[None]), norm, rows.dtype)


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


class RankLatentAttention:
    """Every rank computes and keeps the whole latent."""

    def __init__(self, part: LatentAttention, share: Share) -> None:
        self._part = part
        self._place = place_of(part, share.caches)
        weights = share.weights
        turned = part.rope.order(part.rotated_dim)
        self._down = share.weight(weights.matrix(part.query_down)) if part.query_down else None
        self._query_norm = share.gains(part.query_norm)
        query = weights.matrix(part.query, share.shard.of(part.num_heads, part.plain_dim + part.rotated_dim))
        rows = np.arange(len(query.values)).reshape(-1, part.plain_dim + part.rotated_dim)
        self._plain = share.weight(query.rows(rows[:, : part.plain_dim].ravel()))
        self._rotated = share.weight(query.rows(rows[:, part.plain_dim + turned].ravel()))
        latent = weights.matrix(part.latent)
        self._latent = share.weight(latent.rows(np.append(np.arange(part.latent_dim), part.latent_dim + turned)))
        self._norm = Gains(share.place(weights.gains(part.latent_norm)), float(part.latent_norm.eps))
        self._angles = share.angles(part.rope)
        self._kv_scales = share.kv_scales(part)
        into, out_of = head_matrices(part, weights, share.shard)
        self._into_latent = share.weight(Matrix(into))
        self._out_of_latent = share.weight(Matrix(out_of))
        self._out = share.out_of(part)

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        kernels = step.kernels
        cache, batch = step.of_layer(*self._place)
        by_head = len(inputs), len(self._into_latent.values), -1
        heads = Choices.of_all(*by_head[:2], inputs.device)
        latents = step.project(inputs, self._latent)
        if self._down:
            inputs = normed(kernels, step.project(inputs, self._down), self._query_norm)
        plain = step.project(inputs, self._plain).view(-1, self._part.plain_dim)
        absorbed = step.project(plain, self._into_latent, choices=heads).view(by_head)
        given = Latents(absorbed, step.project(inputs, self._rotated).view(by_head), latents)
        queries = kernels.join_and_cache(given, self._norm, self._angles, cache, batch, self._kv_scales)
        kernels.copy_slots(cache, batch)
        attended = torch.empty_like(absorbed)
        kernels.attend(queries, cache, batch, NO_WINDOW, self._part.scale, attended, kv_scales=self._kv_scales)
        values = step.project(attended.flatten(0, 1), self._out_of_latent, choices=heads)
        return step.finish(values.view(len(inputs), -1), self._out)


class RankDeltaNet:
    def __init__(self, part: DeltaNet, share: Share) -> None:
        self._place = place_of(part, share.caches)
        weights = DeltaWeights.of(part, share.weights, share.shard)
        self._projection = share.weight(weights.projection.rows(weights.features))
        self._controls = share.weight(weights.controls)
        self._net = Recurrence(part, *map(share.place, (weights.taps, weights.decays, weights.gains)))
        self._out = share.out_of(part)

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        kernels = step.kernels
        projected = step.project(inputs, self._projection)
        outputs = kernels.recur(
            projected, step.in_float32(inputs, self._controls), self._net, *step.of_layer(*self._place)
        )
        return step.finish(outputs, self._out)
