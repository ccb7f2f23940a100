"""A tower's kernels with a program for each row: norms, GELU, rotation and pooling. All compute in float32."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.tower import Pooling, RowNorm
from baton.models.architecture import TANH_GELU, Gelu

_COLUMNS = 1024
_HEADS_PER_PROGRAM = 16
_ROOT_OF_HALF = tl.constexpr(math.sqrt(0.5))
# GELU's approximation is x * (1 + tanh(u)) / 2, which equals x * sigmoid(2 u). These are the two terms of 2 u.
_LINEAR = tl.constexpr(TANH_GELU.linear)
_CUBIC = tl.constexpr(TANH_GELU.cubic)


@triton.jit
def _norm_rows(
    rows: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + columns
    x = tl.load(rows + places, inside, 0.0)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / SIZE, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps)
    if gains is not None:
        x *= tl.load(gains + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    tl.store(out + places, x, inside)


def norm_rows(rows: Tensor, norm: RowNorm, dtype: torch.dtype) -> Tensor:
    num_rows, size = rows.shape
    out = rows.new_empty(num_rows, size, dtype=dtype)
    padded = triton.next_power_of_2(size)
    _norm_rows[(num_rows,)](
        rows,
        norm.gains,
        norm.bias,
        out,
        norm.eps,
        SIZE=size,
        PADDED=padded,
        num_warps=min(max(padded // 256, 1), 16),
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _apply_gelu(
    ups: tl.tensor, gates: tl.tensor, IS_EXACT: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + columns
    up = tl.load(ups + places, inside, 0.0).to(tl.float32)
    x = up if gates is None else tl.load(gates + places, inside, 0.0).to(tl.float32)
    if IS_EXACT:
        activated = 0.5 * x * (1 + tl.erf(x * _ROOT_OF_HALF))
    else:
        twice_u = x * (_LINEAR + _CUBIC * x * x)
        activated = x / (1 + tl.exp(-twice_u))
    if gates is not None:
        activated *= up
    tl.store(ups + places, activated, inside)


def apply_gelu(ups: Tensor, kind: Gelu, gates: Tensor | None = None) -> None:
    num_rows, size = ups.shape
    _apply_gelu[(num_rows, -(-size // _COLUMNS))](ups, gates, kind == "erf", size, _COLUMNS, enable_fp_fusion=False)


@triton.jit
def _norm_and_turn(
    heads: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    eps: float,
    IS_NORMED: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """`x` and `y` are the halves of each head."""
    row = tl.program_id(0).to(tl.int64)
    own = tl.program_id(1) * GROUP + tl.arange(0, GROUP)[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    inside = (own < HEADS) & (dims < HALF)
    places = heads + row * ROW_STRIDE + own * 2 * HALF + dims
    x = tl.load(places, inside, 0.0).to(tl.float32)
    y = tl.load(places + HALF, inside, 0.0).to(tl.float32)
    if IS_NORMED:
        factor = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + eps)[:, None]
        x *= factor
        y *= factor
    if gains is not None:
        x *= tl.load(gains + dims, dims < HALF, 0.0)
        y *= tl.load(gains + HALF + dims, dims < HALF, 0.0)
    if angles is not None:
        cos = tl.load(angles + row * 2 * HALF + dims, dims < HALF, 0.0)
        sin = tl.load(angles + row * 2 * HALF + HALF + dims, dims < HALF, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    tl.debug_barrier()  # several warps may hold one value, and all must have read it before one overwrites it
    tl.store(places, x, inside)
    tl.store(places + HALF, y, inside)


def norm_and_turn(heads: Tensor, norm: RowNorm | None, angles: Tensor | None) -> None:
    num_rows, num_heads, head_dim = heads.shape
    _norm_and_turn[(num_rows, -(-num_heads // _HEADS_PER_PROGRAM))](
        heads,
        norm.gains if norm else None,
        angles,
        norm.eps if norm else 0.0,
        IS_NORMED=norm is not None,
        ROW_STRIDE=heads.stride(0),
        HEADS=num_heads,
        HALF=head_dim // 2,
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
        GROUP=_HEADS_PER_PROGRAM,
        enable_fp_fusion=False,
    )


@triton.jit
def _pool_rows(
    rows: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    scale: float,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < SIZE
    total = tl.zeros((COLUMNS,), tl.float32)
    for index in range(COUNT):
        total += tl.load(rows + (group * COUNT + index) * SIZE + columns, inside, 0.0)
    pooled = total / COUNT * scale
    if bias is not None:
        pooled = (pooled - tl.load(bias + columns, inside, 0.0)) * tl.load(gains + columns, inside, 0.0)
    tl.store(out + group * SIZE + columns, pooled, inside)


def pool_rows(rows: Tensor, pooling: Pooling) -> Tensor:
    size = rows.shape[1]
    out = rows.new_empty(len(rows) // pooling.group_size, size)
    _pool_rows[(len(out), -(-size // _COLUMNS))](
        rows,
        pooling.bias,
        pooling.gains,
        out,
        pooling.scale,
        pooling.group_size,
        size,
        _COLUMNS,
        enable_fp_fusion=False,
    )
    return out
