"""Attention over a latent. A rank holds some of the heads."""

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.kernels.interface import Choices, Gains, Latents, Parts
from baton.engine.torch.parts.context import LayerContext, normed
from baton.engine.torch.parts.indexer import RankIndexer
from baton.engine.torch.share import Share
from baton.models.architecture import NO_WINDOW, LatentAttention
from baton.models.caches import place_of
from baton.models.formats.matrix import Matrix
from baton.models.tensors.arranging import head_matrices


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
        self._indexer = RankIndexer(part.indexer, share) if part.indexer else None

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        kernels = step.kernels
        cache, batch = step.of_layer(*self._place)
        by_head = len(inputs), len(self._into_latent.values), -1
        heads = Choices.of_all(*by_head[:2], inputs.device)
        latents = step.project(inputs, self._latent)
        if self._down:
            narrowed = normed(kernels, step.project(inputs, self._down), self._query_norm)
            if self._indexer and self._part.top_k:
                step.chosen[:] = [self._indexer.choose(inputs, narrowed, self._part.top_k, step)]
            inputs = narrowed
        plain = step.project(inputs, self._plain).view(-1, self._part.plain_dim)
        absorbed = step.project(plain, self._into_latent, choices=heads).view(by_head)
        given = Latents(absorbed, step.project(inputs, self._rotated).view(by_head), latents)
        queries = kernels.join_and_cache(given, self._norm, self._angles, cache, batch, self._kv_scales)
        kernels.copy_slots(cache, batch)
        attended = torch.empty_like(absorbed)
        chosen = step.chosen[0] if self._part.top_k else None
        kernels.attend(
            queries, cache, batch, NO_WINDOW, self._part.scale, attended, kv_scales=self._kv_scales, chosen=chosen
        )
        values = step.project(attended.flatten(0, 1), self._out_of_latent, choices=heads)
        return step.finish(values.view(len(inputs), -1), self._out)
