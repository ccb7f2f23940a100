"""The torch-level model: one rank's share of a decoder, computed by the kernels that it is given.

A rank holds some heads and some of the MLP's features. Each half of a layer ends in a partial sum
of the residual, which all ranks gather, so every rank keeps the whole residual stream.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Heads, Kernels
from baton.models.description import Architecture
from baton.models.rope import rotary_table
from baton.models.sharding import Shard
from baton.models.weights import EMBEDDING, FINAL_NORM, HEAD, Weights, layer_name

Gather = Callable[[Tensor], Tensor]  # a rank's part -> [ranks, ...]


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    heads: Heads
    attention_out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor  # a row of gates, then its row of ups
    down: Tensor


class Decoder:
    def __init__(
        self, model: Architecture, weights: Weights, shard: Shard, kernels: Kernels, like: Tensor, max_positions: int
    ) -> None:
        """Matrices take the device and dtype of `like`. Vectors are float32."""
        self._model = model
        self._shard = shard
        self._kernels = kernels
        self._like = like
        angles = torch.from_numpy(rotary_table(model, max_positions)).to(like.device)
        self._embedding = self._place(weights.read(EMBEDDING))
        self._layers = [self._load_layer(weights, layer, angles) for layer in range(model.num_layers)]
        self._norm = self._place(weights.read(FINAL_NORM))
        share = -(-model.vocab_size // shard.degree)  # a gather needs equal parts
        tokens = slice(shard.rank * share, (shard.rank + 1) * share)
        self._head = self._embedding[tokens] if model.tied_embeddings else self._place(weights.read(HEAD)[tokens])
        if len(self._head) < share:
            self._head = torch.nn.functional.pad(self._head, (0, 0, 0, share - len(self._head)))

    def new_logits(self, num_rows: int) -> Tensor:
        return self._norm.new_empty(num_rows, self._shard.degree * len(self._head))

    def forward(self, batch: Batch, pool: Tensor, gather: Gather, logits: Tensor) -> None:
        """`pool` is [blocks, KV heads, layers, (K, V), block size, head_dim]."""
        kernels = self._kernels
        eps = self._model.norm_eps
        parts = self._embedding.index_select(0, batch.token_ids)[None]
        hidden = torch.zeros_like(parts[0], dtype=torch.float32)
        for index, layer in enumerate(self._layers):
            inputs = kernels.add_and_norm(hidden, parts, layer.attention_norm, eps)
            cache = pool[:, :, index]
            queries = kernels.rotate_and_cache(kernels.matmul(inputs, layer.qkv), layer.heads, cache, batch)
            attended = torch.empty_like(queries, dtype=inputs.dtype)
            kernels.attend(queries, cache, batch, self._model.window(index), attended)
            parts = gather(kernels.matmul(attended.flatten(1), layer.attention_out))
            inputs = kernels.add_and_norm(hidden, parts, layer.mlp_norm, eps)
            parts = gather(kernels.matmul(kernels.gated_matmul(inputs, layer.gate_up), layer.down))
        if not len(logits):
            return
        inputs = kernels.add_and_norm(hidden, parts, self._norm, eps).index_select(0, batch.outputs)
        if self._shard.degree == 1:
            kernels.matmul(inputs, self._head, logits)
        else:
            parts = gather(kernels.matmul(inputs, self._head, logits.new_empty(len(logits), len(self._head))))
            logits.view(len(logits), self._shard.degree, -1).copy_(parts.transpose(0, 1))

    def _load_layer(self, weights: Weights, layer: int, angles: Tensor) -> Layer:
        def read(part: str, *index: slice, kind: str = "weight") -> Tensor:
            return self._place(weights.read(layer_name(layer, part, kind))[index])

        model = self._model
        shard = self._shard
        whole = slice(None)
        queries, keys = shard.of(model.num_heads, model.head_dim), shard.of(model.num_kv_heads, model.head_dim)
        projections = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        bias = torch.cat([read(*each, kind="bias") for each in projections.items()]) if model.qkv_bias else None
        gains = torch.stack([read("self_attn.q_norm"), read("self_attn.k_norm")]) if model.qk_norm else None
        inner = shard.of(model.intermediate_size)
        return Layer(
            attention_norm=read("input_layernorm"),
            qkv=torch.cat([read(*each) for each in projections.items()]),
            heads=Heads(bias, gains, model.norm_eps, angles),
            attention_out=read("self_attn.o_proj", whole, queries),
            mlp_norm=read("post_attention_layernorm"),
            gate_up=torch.stack([read("mlp.gate_proj", inner), read("mlp.up_proj", inner)], 1).flatten(0, 1),
            down=read("mlp.down_proj", whole, inner),
        )

    def _place(self, array: np.ndarray) -> Tensor:
        stored = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).view(getattr(torch, array.dtype.name))
        return stored.to(self._like.device, copy=True).to(self._like.dtype if array.ndim > 1 else torch.float32)
