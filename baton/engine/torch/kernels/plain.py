"""The kernels in plain torch. They are the Triton kernels' twins, and what the ranks of a CPU worker run.

Torch picks its order of adding by a tensor's shape and address, so each row is copied out and computed alone.
"""

import torch
from torch import Tensor

from baton.engine.torch.kernels.batch import NO_SLOT, Batch
from baton.engine.torch.kernels.interface import Heads


def add_and_norm(hidden: Tensor, parts: Tensor, gains: Tensor, eps: float) -> Tensor:
    for part in parts:
        hidden += part
    return torch.stack([_norm(_alone(row), gains, eps) for row in hidden]).to(parts.dtype)


def matmul(inputs: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    products = torch.stack(_products(inputs, weight))
    return products.to(inputs.dtype) if out is None else out.copy_(products)


def gated_matmul(inputs: Tensor, weight: Tensor) -> Tensor:
    rows = [torch.nn.functional.silu(row[0::2]) * row[1::2] for row in _products(inputs, weight)]
    return torch.stack(rows).to(inputs.dtype)


def rotate_and_cache(qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
    _, num_kv_heads, _, block_size, head_dim = cache.shape
    rotated = []
    for row, position, slot in zip(qkv, batch.positions.tolist(), batch.slots.tolist(), strict=True):
        vectors = (_alone(row) if heads.bias is None else row + heads.bias).view(-1, head_dim)
        queries, keys, values = vectors.tensor_split([-2 * num_kv_heads, -num_kv_heads])
        if heads.gains is not None:
            queries, keys = _norm(queries, heads.gains[0], heads.eps), _norm(keys, heads.gains[1], heads.eps)
        rotated.append(_rotate(queries, heads.angles[position]))
        if slot != NO_SLOT:
            pair = torch.stack([_rotate(keys, heads.angles[position]), values], 1)
            cache[slot // block_size, :, :, slot % block_size] = pair
    return torch.stack(rotated).to(cache.dtype)


def attend(queries: Tensor, cache: Tensor, batch: Batch, window: int, out: Tensor) -> None:
    _, num_kv_heads, _, block_size, head_dim = cache.shape
    for first_row, num_tokens, first_position, table in batch.spans.tolist():
        for row, position in enumerate(range(first_position, first_position + num_tokens), first_row):
            seen = torch.arange(max(position + 1 - window, 0), position + 1, device=cache.device)
            pairs = cache[batch.tables[table + seen // block_size], :, :, seen % block_size].float()
            keys, values = pairs.permute(2, 1, 0, 3)  # each [KV heads, positions, head_dim]
            scores = _alone(queries[row]).view(num_kv_heads, -1, head_dim) @ keys.mT * head_dim**-0.5
            out[row] = (scores.softmax(-1) @ values).view(-1, head_dim)


def _alone(row: Tensor) -> Tensor:
    return row.to(torch.float32, copy=True)


def _products(inputs: Tensor, weight: Tensor) -> list[Tensor]:
    widened = weight.float()
    return [widened @ _alone(row) for row in inputs]


def _norm(vectors: Tensor, gains: Tensor, eps: float) -> Tensor:
    return vectors * (vectors.square().mean(-1, keepdim=True) + eps).rsqrt() * gains


def _rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    x, y = vectors.chunk(2, -1)
    cos, sin = angles
    return torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
