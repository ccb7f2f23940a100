"""DeltaNet and Mamba2 in chunks, by the formulas in `baton/models/architecture/recurrent.py`.

A chunk is one tile of the tensor cores, and a token always has the same row of it. A span that starts inside a chunk
reads the chunk's earlier tokens from its block, and computes the whole tile again. Rows that have no token yet are
zeros, and no row reads a later one. So a token has the same bits however its sequence is split.

Of the unfinished chunk, a state has what the convolution gave, as [CHUNK, padded key] and [CHUNK, the head's values].
Its controls are [value heads, (decay, beta), CHUNK], as the matmul gave them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Recurrence
from baton.models.architecture import DeltaNet, Recurrent

_CHUNK = tl.constexpr(Recurrent.CHUNK)
_STRIP = tl.constexpr(Recurrent.STRIP)
_TAPS = tl.constexpr(Recurrent.TAPS)
_UNIT_EPS = tl.constexpr(DeltaNet.UNIT_EPS)
_LEVELS = tl.constexpr(Recurrent.CHUNK.bit_length() - 1)  # how often a chunk can be halved


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Three products on the tensor cores come close to one in float32, which a state needs over long sequences."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _unit(rows: tl.tensor) -> tl.tensor:
    return rows * tl.rsqrt(tl.sum(rows * rows, 1) + _UNIT_EPS)[:, None]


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
    span, head, at = spans + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2) * _STRIP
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
def _old_or_new(old: tl.tensor, is_old: tl.tensor, new: tl.tensor, is_new: tl.tensor) -> tl.tensor:
    return tl.where(is_old, tl.load(old, is_old, 0.0), tl.load(new, is_new, 0.0))


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Invert 1 + `lower`, of which only the part below the diagonal counts.

    Each level joins pairs of inverted blocks on the diagonal. A power series would take as many products, but it loses
    digits when keys repeat.
    """
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows > columns) & ((rows ^ columns) == 1), -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        between = tl.where((rows > columns) & ((rows ^ columns) >> level == 1), lower, 0.0)
        inverse -= _dot(inverse, _dot(between, inverse))
    return inverse


@triton.jit(do_not_specialize=["num_controls"])
def _scan(
    mixed: tl.tensor,
    controls: tl.tensor,
    scalars: tl.tensor,
    outputs: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    block_stride: int,
    head_stride: int,
    num_controls: int,
    query_scale: float,
    IS_DELTA_NET: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SHARING: tl.constexpr,
    KEYS_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    CONTROLS_AT: tl.constexpr,
    MATRICES_AT: tl.constexpr,
) -> None:
    """A program has a span, and a strip of one head's values. It keeps that strip of S in registers."""
    span, head, strip = spans + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, num_tokens, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    places, dims, lanes = tl.arange(0, _CHUNK), tl.arange(0, PADDED_KEYS), strip * _STRIP + tl.arange(0, _STRIP)
    inside = dims < KEYS
    value_head = head * SHARING + strip * _STRIP // VALUES
    rate, bias = tl.load(scalars + 3 * value_head), tl.load(scalars + 3 * value_head + 1)
    source = tl.load(tables + table, position > 0, -1).to(tl.int64)
    old = cache + source * block_stride + head * head_stride
    old_controls = old + CONTROLS_AT + value_head % SHARING * 2 * _CHUNK + places
    in_matrix = MATRICES_AT + (strip * KEYS + dims[:, None]) * _STRIP + tl.arange(0, _STRIP)[None, :]
    state = tl.load(old + in_matrix, inside[:, None] & (position > 0), 0.0)
    tl.debug_barrier()  # the source may be stored to next
    for start in range(-(position % _CHUNK), num_tokens, _CHUNK):
        tokens = start + places
        is_old, is_new = tokens < 0, (tokens >= 0) & (tokens < num_tokens)
        rows = (first_row + tokens).to(tl.int64)
        vectors = (rows * tl.num_programs(1) + head)[:, None]
        new = mixed + vectors * (2 * KEYS + SHARING * VALUES)
        new_controls = controls + rows * num_controls + value_head

        steps = _softplus(_old_or_new(old_controls, is_old, new_controls, is_new) + bias)
        is_causal = places[:, None] >= places[None, :]
        logs = tl.sum(tl.where(is_causal, -rate * steps[None, :], 0.0), 1)
        gains = tl.exp(logs)[:, None]
        decays = tl.exp(tl.where(is_causal, logs[:, None] - logs[None, :], -float("inf")))
        old_keys = old + KEYS_AT + places[:, None] * KEYS + dims
        keys = _old_or_new(old_keys, is_old[:, None] & inside, new + KEYS + dims, is_new[:, None] & inside)
        old_values = old + VALUES_AT + places[:, None] * SHARING * VALUES + lanes
        values = _old_or_new(old_values, is_old[:, None], new + 2 * KEYS + lanes, is_new[:, None])
        if IS_DELTA_NET:
            keys = _unit(keys)
            betas = _old_or_new(old_controls + _CHUNK, is_old, new_controls + num_controls // 2, is_new)
            betas = 1 / (1 + tl.exp(-betas))[:, None]
            inverse = _inverse(betas * decays * _dot(keys, tl.trans(keys)))
            updates = _dot(inverse, betas * (values - gains * _dot(keys, state)))
        else:
            updates = values * steps[:, None]
        queries = tl.load(new + dims, is_new[:, None] & inside, 0.0)
        if IS_DELTA_NET:
            queries = _unit(queries) * query_scale
        results = gains * _dot(queries, state) + _dot(decays * _dot(queries, tl.trans(keys)), updates)
        results += values * tl.load(scalars + 3 * value_head + 2)
        tl.store(outputs + vectors * SHARING * VALUES + lanes, results, is_new[:, None])

        # At most one row of a chunk has a slot. Inside the chunk it takes S as it was, unless the block has that.
        is_last = places == _CHUNK - 1
        row_slots = tl.load(slots + rows, is_new, -1)
        slot = tl.max(tl.where(is_last, -1, row_slots)).to(tl.int64)
        if (slot >= 0) & ((start > 0) | (slot != source)):
            tl.store(cache + slot * block_stride + head * head_stride + in_matrix, state, inside[:, None])
        if start + _CHUNK <= num_tokens:
            last = tl.sum(tl.where(is_last, logs, 0.0))
            state = tl.exp(last) * state + _dot(tl.trans(keys), tl.exp(last - logs)[:, None] * updates)
            slot = tl.max(tl.where(is_last, row_slots, -1)).to(tl.int64)
            if slot >= 0:
                tl.store(cache + slot * block_stride + head * head_stride + in_matrix, state, inside[:, None])


@triton.jit
def _keep_chunk(
    mixed: tl.tensor,
    controls: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    slots: tl.tensor,
    block_stride: int,
    head_stride: int,
    num_controls: int,
    IS_DELTA_NET: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SHARING: tl.constexpr,
    KEYS_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    CONTROLS_AT: tl.constexpr,
) -> None:
    """Add a span's tokens to its unfinished chunk. A program has a span, and a strip of one head's keys or values.

    It is a kernel of its own, because many programs of `_scan` read what it overwrites.
    """
    span, head, at = spans + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2) * _STRIP
    first_row, num_kept, position = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    while tl.load(slots + first_row + num_kept - 1, num_kept > 0, 0) < 0:  # drafts have no slot
        num_kept -= 1
    places, lanes = tl.arange(0, _CHUNK), at + tl.arange(0, _STRIP)
    tokens = num_kept - (position + num_kept) % _CHUNK + places
    is_kept = (tokens >= 0) & (tokens < num_kept)
    rows = (first_row + tokens).to(tl.int64)
    state = cache + tl.load(slots + first_row + num_kept - 1, num_kept > 0, 0).to(tl.int64) * block_stride
    state += head * head_stride
    new = mixed + (rows * tl.num_programs(1) + head)[:, None] * (2 * KEYS + SHARING * VALUES) + KEYS + lanes
    firsts = tl.where(at < KEYS, KEYS_AT + places * KEYS, VALUES_AT + places * SHARING * VALUES - KEYS)
    tl.store(state + firsts[:, None] + lanes, tl.load(new, is_kept[:, None]), is_kept[:, None])
    if (at >= KEYS) & ((at - KEYS) % VALUES == 0):
        index = (at - KEYS) // VALUES
        for kind in tl.static_range(2 if IS_DELTA_NET else 1):
            given = tl.load(controls + rows * num_controls + kind * num_controls // 2 + head * SHARING + index, is_kept)
            tl.store(state + CONTROLS_AT + (2 * index + kind) * _CHUNK + places, given, is_kept)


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
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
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
    row, head, num_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    members = tl.arange(0, PADDED_HEADS)
    others = (rank * num_heads + head) // HEADS * HEADS + members
    places = (others // num_heads * tl.num_programs(0) + row) * num_heads + others % num_heads
    scale = tl.rsqrt(tl.sum(tl.load(squares + places, members < HEADS, 0.0)) / (HEADS * SIZE) + eps)
    vector, dims = row * num_heads + head, tl.arange(0, PADDED)
    values = tl.load(gated + vector * VALUES + dims, dims < SIZE)
    normed = values * scale * tl.load(gains + head * VALUES + dims, dims < SIZE)
    tl.store(out + vector * SIZE + dims, normed, dims < SIZE)


def recur(projected: Tensor, controls: Tensor, net: Recurrence, cache: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    part = net.part
    num_rows, width = projected.shape
    num_heads, _, channels = net.taps.shape
    num_spans = len(batch.spans)
    keys, values = part.padded_sizes
    layout = part.state_layout
    is_delta_net = isinstance(part, DeltaNet)
    mixed = projected.new_empty(num_rows, num_heads, channels, dtype=torch.float32)
    outputs = mixed.new_zeros(num_rows, *net.gains.shape)  # rows of padding are in no span
    squares = mixed.new_empty(num_rows, len(net.gains))
    strides = cache.stride()[:2]
    state = cache, batch.spans, batch.tables, batch.slots, *strides
    shapes = {"IS_DELTA_NET": is_delta_net, "KEYS": keys, "VALUES": values, "SHARING": part.sharing}
    shapes |= {"KEYS_AT": layout.keys, "VALUES_AT": layout.values, "CONTROLS_AT": layout.controls}
    _convolve[(num_spans, num_heads, channels // part.STRIP)](
        projected, net.columns, net.taps, mixed, *state, width, keys, channels, num_warps=2, enable_fp_fusion=False
    )
    _scan[(num_spans, num_heads, part.sharing * values // part.STRIP)](
        mixed,
        controls,
        net.scalars,
        outputs,
        *state,
        controls.shape[1],
        part.key_dim**-0.5,
        PADDED_KEYS=triton.next_power_of_2(keys),
        MATRICES_AT=layout.matrices,
        **shapes,
        num_warps=4,
        num_stages=1,
        enable_fp_fusion=False,
    )
    _keep_chunk[(num_spans, num_heads, (channels - keys) // part.STRIP)](
        mixed, controls, cache, batch.spans, batch.slots, *strides, controls.shape[1], **shapes, num_warps=1
    )
    _gate_outputs[(num_rows, len(net.gains))](
        outputs,
        projected[:, -net.gains.numel() :],
        squares,
        width,
        IS_DELTA_NET=is_delta_net,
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
