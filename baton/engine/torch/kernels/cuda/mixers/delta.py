"""Gated DeltaNet, a token at a time: a prompt and a decoding step then have one arithmetic.

A program keeps its part of a chunk's state in registers, and stores it where a row has a slot.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Recurrence
from baton.models.architecture import DeltaNet

_STRIP = tl.constexpr(DeltaNet.STRIP)
_TAPS = tl.constexpr(DeltaNet.TAPS)
_UNIT_EPS = tl.constexpr(DeltaNet.UNIT_EPS)


@triton.jit
def _convolve(
    projected: tl.tensor,
    taps: tl.tensor,
    mixed: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    block_stride: int,
    head_stride: int,
    CHANNELS: tl.constexpr,
    GATES: tl.constexpr,
) -> None:
    """A program has a chunk, and a strip of one key head's channels."""
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    first_row, num_tokens, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    channels = tl.program_id(2) * _STRIP + tl.arange(0, _STRIP)
    tail = cache + head * head_stride + channels
    source = tail + tl.load(tables + table, position > 0, 0).to(tl.int64) * block_stride
    x0 = tl.load(source, position > 0, 0.0)
    x1 = tl.load(source + CHANNELS, position > 0, 0.0)
    x2 = tl.load(source + 2 * CHANNELS, position > 0, 0.0)
    own = taps + head * _TAPS * CHANNELS + channels
    w0, w1, w2, w3 = tl.load(own), tl.load(own + CHANNELS), tl.load(own + 2 * CHANNELS), tl.load(own + 3 * CHANNELS)
    tl.debug_barrier()  # the source may be stored to next
    for token in range(num_tokens):
        row = (first_row + token).to(tl.int64)
        vector = row * tl.num_programs(1) + head
        x3 = tl.load(projected + vector * (CHANNELS + GATES) + channels).to(tl.float32)
        y = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
        tl.store(mixed + vector * CHANNELS + channels, y / (1 + tl.exp(-y)))
        x0, x1, x2 = x1, x2, x3
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            tl.store(tail + slot * block_stride, x0)
            tl.store(tail + slot * block_stride + CHANNELS, x1)
            tl.store(tail + slot * block_stride + 2 * CHANNELS, x2)


@triton.jit
def _unit(places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(places, inside, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) + _UNIT_EPS)


@triton.jit
def _update(
    mixed: tl.tensor,
    controls: tl.tensor,
    decays: tl.tensor,
    outputs: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    block_stride: int,
    head_stride: int,
    query_scale: float,
    KEYS: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SHARING: tl.constexpr,
) -> None:
    """A program has a chunk, and a strip of one key head's values."""
    span, head, strip = spans + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, num_tokens, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    channels = 2 * KEYS + SHARING * VALUES
    keys, lanes = tl.arange(0, PADDED_KEYS), tl.arange(0, _STRIP)
    inside = keys < KEYS
    own = cache + head * head_stride + (_TAPS - 1) * channels + (strip * KEYS + keys[:, None]) * _STRIP + lanes[None, :]
    source = own + tl.load(tables + table, position > 0, 0).to(tl.int64) * block_stride
    state = tl.load(source, inside[:, None] & (position > 0), 0.0)
    num_value_heads = tl.num_programs(1) * SHARING
    value_head = head * SHARING + strip * _STRIP // VALUES
    rate, bias = tl.load(decays + 2 * value_head), tl.load(decays + 2 * value_head + 1)
    tl.debug_barrier()  # the source may be stored to next
    for token in range(num_tokens):
        row = (first_row + token).to(tl.int64)
        vector = row * tl.num_programs(1) + head
        query = _unit(mixed + vector * channels + keys, inside)[:, None] * query_scale
        key = _unit(mixed + vector * channels + KEYS + keys, inside)[:, None]
        values = tl.load(mixed + vector * channels + 2 * KEYS + strip * _STRIP + lanes)
        beta = 1 / (1 + tl.exp(-tl.load(controls + 2 * row * num_value_heads + value_head)))
        x = tl.load(controls + (2 * row + 1) * num_value_heads + value_head) + bias
        small = tl.exp(-tl.abs(x))
        softplus = tl.maximum(x, 0.0) + tl.where(
            small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
        )
        state *= tl.exp(-rate * softplus)
        state += key * ((values - tl.sum(state * key, 0)) * beta)[None, :]
        tl.store(outputs + vector * SHARING * VALUES + strip * _STRIP + lanes, tl.sum(state * query, 0))
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            tl.store(own + slot * block_stride, state, inside[:, None])


@triton.jit
def _norm_and_gate(
    outputs: tl.tensor,
    projected: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    eps: float,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
    SHARING: tl.constexpr,
) -> None:
    """A program has one value head of one row."""
    vector, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = dims < SIZE
    x = tl.load(outputs + vector * VALUES + dims, inside, 0.0)
    first_gate = vector // SHARING * (CHANNELS + SHARING * VALUES) + CHANNELS + vector % SHARING * VALUES
    gates = tl.load(projected + first_gate + dims, inside, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * tl.load(gains + dims, inside, 0.0)
    tl.store(out + vector * SIZE + dims, normed * gates / (1 + tl.exp(-gates)), inside)


def recur(projected: Tensor, controls: Tensor, net: Recurrence, cache: Tensor, batch: Batch) -> Tensor:
    part = net.part
    num_rows = len(projected)
    num_heads, _, channels = net.taps.shape
    keys, values = part.padded_sizes
    gates = part.sharing * values
    mixed = projected.new_empty(num_rows, num_heads, channels, dtype=torch.float32)
    outputs = mixed.new_zeros(num_rows, num_heads, gates)  # rows of padding are in no span
    out = projected.new_empty(num_rows, len(net.decays) * part.value_dim)
    state = cache, batch.spans, batch.tables, batch.slots, *cache.stride()[:2]
    _convolve[(len(batch.spans), num_heads, channels // part.STRIP)](
        projected, net.taps, mixed, *state, CHANNELS=channels, GATES=gates, num_warps=1, enable_fp_fusion=False
    )
    _update[(len(batch.spans), num_heads, gates // part.STRIP)](
        mixed,
        controls,
        net.decays,
        outputs,
        *state,
        part.key_dim**-0.5,
        KEYS=keys,
        PADDED_KEYS=triton.next_power_of_2(keys),
        VALUES=values,
        SHARING=part.sharing,
        num_warps=2,
        enable_fp_fusion=False,
    )
    _norm_and_gate[(num_rows * len(net.decays),)](
        outputs,
        projected,
        net.gains,
        out,
        float(part.norm.eps),
        CHANNELS=channels,
        SIZE=part.value_dim,
        VALUES=values,
        PADDED=triton.next_power_of_2(values),
        SHARING=part.sharing,
        num_warps=1,
    )
    return out
