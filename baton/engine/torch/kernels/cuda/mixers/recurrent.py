"""DeltaNet and Mamba2 between their matmuls: the convolution, the recurrence of `scan.py`, the gates and the norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.cuda.mixers.scan import scan
from baton.engine.torch.kernels.interface import Recurrence
from baton.models.architecture import DeltaNet, Recurrent

_CHUNK = tl.constexpr(Recurrent.CHUNK)
_STRIP = tl.constexpr(Recurrent.STRIP)
_TAPS = tl.constexpr(Recurrent.TAPS)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def _inputs(
    first: tl.tensor, tokens: tl.tensor, num_tokens: tl.tensor, width: int, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor
) -> tl.tensor:
    """Load the convolution's inputs at some of a span's tokens. Those of tokens -1, -2 and -3 are given."""
    own = tl.load(first + tokens.to(tl.int64) * width, (tokens >= 0) & (tokens < num_tokens), 0.0).to(tl.float32)
    return tl.where(tokens >= 0, own, tl.where(tokens == -1, x1, tl.where(tokens == -2, x2, x3)))


@triton.jit
def _convolve(
    projected: tl.tensor,
    columns: tl.tensor,
    taps: tl.tensor,
    mixed: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    block_stride: int,
    head_stride: int,
    width: int,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program has a span, and a strip of one head's channels."""
    span = spans + 4 * tl.program_id(0)
    head = tl.program_id(1)
    at = tl.program_id(2) * _STRIP
    first_row, num_tokens, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    lanes = tl.arange(0, _STRIP)[None, :]
    column = tl.where(at < 2 * KEYS, tl.load(columns + 3 * head), tl.load(columns + 3 * head + 1) - 2 * KEYS) + at
    first = projected + first_row.to(tl.int64) * width + column + lanes
    tail = cache + head * head_stride + at + lanes
    source = tail + tl.load(tables + table, position > 0, 0).to(tl.int64) * block_stride
    x3 = tl.load(source, position > 0, 0.0)
    x2 = tl.load(source + CHANNELS, position > 0, 0.0)
    x1 = tl.load(source + 2 * CHANNELS, position > 0, 0.0)
    own_taps = taps + head * (_TAPS + 1) * CHANNELS + at + lanes
    tl.debug_barrier()  # the source may be stored to next
    for start in range(0, num_tokens, _CHUNK):
        tokens = start + tl.arange(0, _CHUNK)[:, None]
        rows = (first_row + tokens).to(tl.int64)
        slot = tl.load(slots + rows, tokens < num_tokens, -1).to(tl.int64)
        sums = tl.load(own_taps + _TAPS * CHANNELS)
        for tap in tl.static_range(_TAPS):
            inputs = _inputs(first, tokens + tap + 1 - _TAPS, num_tokens, width, x1, x2, x3)
            sums = sums + inputs * tl.load(own_taps + tap * CHANNELS)
            if tap > 0:
                tl.store(tail + slot * block_stride + (tap - 1) * CHANNELS, inputs, slot >= 0)
        tl.store(mixed + (rows * tl.num_programs(1) + head) * CHANNELS + at + lanes, _silu(sums), tokens < num_tokens)


@triton.jit
def _gate_outputs(
    outputs: tl.tensor,
    gates: tl.tensor,
    squares: tl.tensor,
    width: int,
    IS_DELTA_NET: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program has one value head of one row. DeltaNet's norm comes before its gate, and Mamba2's after it."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED)
    vector = row * tl.num_programs(1) + head
    plain = tl.load(outputs + vector * VALUES + dims, dims < VALUES, 0.0)
    gated = plain * _silu(tl.load(gates + row * width + head * VALUES + dims, dims < VALUES, 0.0).to(tl.float32))
    tl.store(outputs + vector * VALUES + dims, gated, dims < VALUES)
    tl.store(squares + vector, tl.sum(plain * plain if IS_DELTA_NET else gated * gated))


@triton.jit(do_not_specialize=["rank"])
def _norm_groups(
    gated: tl.tensor,
    squares: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    rank: int,
    eps: float,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program has one value head of one row. A norm spans `HEADS`, which it adds alike whichever rank has each."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    num_heads = tl.num_programs(1)
    members = tl.arange(0, PADDED_HEADS)
    others = (rank * num_heads + head) // HEADS * HEADS + members
    places = (others // num_heads * tl.num_programs(0) + row) * num_heads + others % num_heads
    scale = tl.rsqrt(tl.sum(tl.load(squares + places, members < HEADS, 0.0)) / (HEADS * SIZE) + eps)
    vector = row * num_heads + head
    dims = tl.arange(0, PADDED)
    values = tl.load(gated + vector * VALUES + dims, dims < SIZE)
    normed = values * scale * tl.load(gains + head * VALUES + dims, dims < SIZE)
    tl.store(out + vector * SIZE + dims, normed, dims < SIZE)


def recur(projected: Tensor, controls: Tensor, net: Recurrence, cache: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    part = net.part
    num_rows, width = projected.shape
    num_heads, _, channels = net.taps.shape
    keys, values = part.padded_sizes
    mixed = projected.new_empty(num_rows, num_heads, channels, dtype=torch.float32)
    state = cache, batch.spans, batch.tables, batch.slots, *cache.stride()[:2]
    _convolve[(len(batch.spans), num_heads, channels // part.STRIP)](
        projected, net.columns, net.taps, mixed, *state, width, keys, channels, num_warps=2, enable_fp_fusion=False
    )
    outputs = scan(mixed, controls, net, cache, batch)
    squares = outputs.new_empty(outputs.shape[:2])
    _gate_outputs[(num_rows, len(net.gains))](
        outputs,
        projected[:, -net.gains.numel() :],
        squares,
        width,
        IS_DELTA_NET=isinstance(part, DeltaNet),
        VALUES=values,
        PADDED=triton.next_power_of_2(values),
        num_warps=1,
        enable_fp_fusion=False,
    )
    return outputs, squares


def norm_groups(gated: Tensor, squares: Tensor, rank: int, net: Recurrence, dtype: torch.dtype) -> Tensor:
    part = net.part
    num_rows, num_heads, values = gated.shape
    out = gated.new_empty(num_rows, num_heads * part.value_dim, dtype=dtype)
    _norm_groups[(num_rows, num_heads)](
        gated,
        squares,
        net.gains,
        out,
        rank,
        float(part.norm.eps),
        HEADS=part.heads_per_norm,
        PADDED_HEADS=triton.next_power_of_2(part.heads_per_norm),
        SIZE=part.value_dim,
        VALUES=values,
        PADDED=triton.next_power_of_2(values),
        num_warps=1,
        enable_fp_fusion=False,
    )
    return out
