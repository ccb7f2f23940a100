"""The twins of a vision tower's kernels, in plain torch. `plain_kernels` has the matmul's."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.torch.kernels.tower import Pooling, RowNorm
from baton.models.architecture import Gelu

__all__ = ["apply_gelu", "attend_both_ways", "norm_and_turn", "norm_rows", "pool_rows"]


def norm_rows(rows: Tensor, norm: RowNorm, dtype: torch.dtype) -> Tensor:
    size = rows.shape[-1:]
    if norm.bias is None:
        return functional.rms_norm(rows, size, norm.gains, norm.eps).to(dtype)
    return functional.layer_norm(rows, size, norm.gains, norm.bias, norm.eps).to(dtype)


def apply_gelu(ups: Tensor, kind: Gelu, gates: Tensor | None = None) -> None:
    inputs = ups if gates is None else gates
    activated = functional.gelu(inputs.float(), approximate="none" if kind == "erf" else "tanh")
    ups.copy_(activated if gates is None else activated * ups)


def norm_and_turn(heads: Tensor, norm: RowNorm | None, angles: Tensor | None) -> None:
    vectors = norm_rows(heads.float(), norm, torch.float32) if norm else heads.float()
    if angles is not None:
        x, y = vectors.chunk(2, -1)
        cos, sin = angles.chunk(2, 1)
        vectors = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
    heads.copy_(vectors)


def attend_both_ways(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys.float()) * scale
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values.float()).to(queries.dtype).contiguous()


def pool_rows(rows: Tensor, pooling: Pooling) -> Tensor:
    pooled = rows.unflatten(0, (-1, pooling.group_size)).mean(1) * pooling.scale
    return pooled if pooling.bias is None else (pooled - pooling.bias) * pooling.gains
