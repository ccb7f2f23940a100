"""DeltaNet and Mamba2 in chunks, by the formulas in `baton/models/architecture/recurrent.py`.

A chunk is one tile of the tensor cores, and a token always has the same row of it. A span that starts inside a chunk
reads the chunk's earlier tokens from its block, and computes the whole tile again. Rows that have no token yet are
zeros, and no row reads a later one. So a token has the same bits however its sequence is split.

Only the products with S must follow one another, so `_prepare` first computes the rest of all chunks at once. With
targets = values - key_gains * (keys S), or just the values in Mamba2, that leaves this for `_scan`:

    outputs = query_gains * (queries S) + to_outputs targets
    next S  = gains[last] * S + transposed keys (to_state targets)

Of the unfinished chunk, a state has what the convolution gave, as [CHUNK, padded key] and [CHUNK, the head's values].
Its controls are [value heads, (decay, beta), CHUNK], as the matmul gave them.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.cuda.rows import softplus
from baton.engine.torch.kernels.interface import Recurrence
from baton.models.architecture import DeltaNet, Recurrent

_CHUNK = tl.constexpr(Recurrent.CHUNK)
_STRIP = tl.constexpr(Recurrent.STRIP)
_UNIT_EPS = tl.constexpr(DeltaNet.UNIT_EPS)
_LEVELS = tl.constexpr(Recurrent.CHUNK.bit_length() - 1)  # how often a chunk can be halved
_HALF = tl.constexpr(Recurrent.STRIP // 2)  # the values of a program of `_scan`. With a whole strip, registers spill
# The rows of what `_prepare` gives for a chunk and a value head. The first two are matrices of CHUNK rows.
_TO_OUTPUTS = tl.constexpr(0)
_TO_STATE = tl.constexpr(Recurrent.CHUNK)
_QUERY_GAINS = tl.constexpr(2 * Recurrent.CHUNK)
_KEY_GAINS = tl.constexpr(2 * Recurrent.CHUNK + 1)
_GAINS = tl.constexpr(2 * Recurrent.CHUNK + 2)
_PREPARED_ROWS = tl.constexpr(2 * Recurrent.CHUNK + 3)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Three products on the tensor cores come close to one in float32, which a state needs over long sequences."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _dot_strips(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply over a depth that lies in strips. Each warp takes one, so that no warp must hold a whole operand."""
    return tl.sum(_dot(left, right), 0)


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


@triton.jit
def _first_tile(spans: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return where a span starts among the prepared chunks, which are called tiles.

    A span of n tokens touches at most n chunks, and at most n // CHUNK + 2. Either bound keeps the spans apart.
    """
    first_row = tl.load(spans + 4 * index)
    return tl.minimum(first_row, first_row // _CHUNK + 2 * index)


@triton.jit
def _span_of(tile: tl.tensor, spans: tl.tensor, num_spans: int) -> tl.tensor:
    """Find the last span with tokens that starts at or before a tile. If all spans decode, the first try finds it."""
    low = 0
    high = tl.minimum(tile, num_spans - 1)
    tried = high
    while low < high:
        if (tl.load(spans + 4 * tried + 1) > 0) & (_first_tile(spans, tried) <= tile):
            low = tried
        else:
            high = tried - 1
        tried = (low + high + 1) // 2
    return low


@triton.jit(do_not_specialize=["num_spans", "num_controls"])
def _prepare(
    mixed: tl.tensor,
    controls: tl.tensor,
    scalars: tl.tensor,
    prepared: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    block_stride: int,
    head_stride: int,
    num_spans: int,
    num_controls: int,
    query_scale: float,
    IS_DELTA_NET: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SHARING: tl.constexpr,
    KEYS_AT: tl.constexpr,
    CONTROLS_AT: tl.constexpr,
) -> None:
    """A program has a tile and a value head. A grid by spans would not do, because a graph has one for every row."""
    tile = tl.program_id(0)
    value_head = tl.program_id(1)
    num_value_heads = tl.num_programs(1)
    index = _span_of(tile, spans, num_spans)
    span = spans + 4 * index
    first_row, num_tokens, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    chunk = tile - _first_tile(spans, index)
    if chunk * _CHUNK >= position % _CHUNK + num_tokens:  # the tile lies between two spans, or after the last
        return
    head = value_head // SHARING
    places = tl.arange(0, _CHUNK)
    old = cache + tl.load(tables + table, position > 0, 0).to(tl.int64) * block_stride + head * head_stride
    old_controls = old + CONTROLS_AT + value_head % SHARING * 2 * _CHUNK + places
    is_causal = places[:, None] >= places[None, :]
    tokens = chunk * _CHUNK - position % _CHUNK + places
    is_old = tokens < 0
    is_new = (tokens >= 0) & (tokens < num_tokens)
    rows = (first_row + tokens).to(tl.int64)
    new = mixed + (rows * (num_value_heads // SHARING) + head)[:, None] * (2 * KEYS + SHARING * VALUES)
    scores = tl.zeros([_CHUNK, _CHUNK], tl.float32)
    overlaps = tl.zeros([_CHUNK, _CHUNK], tl.float32)
    query_squares = tl.zeros([_CHUNK], tl.float32)
    key_squares = tl.zeros([_CHUNK], tl.float32)
    for first in range(0, KEYS, _STRIP):
        dims = first + tl.arange(0, _STRIP)
        old_keys = old + KEYS_AT + places[:, None] * KEYS + dims
        keys = _old_or_new(old_keys, is_old[:, None], new + KEYS + dims, is_new[:, None])
        queries = tl.load(new + dims, is_new[:, None], 0.0)
        scores += _dot(queries, tl.trans(keys))
        if IS_DELTA_NET:
            overlaps += _dot(keys, tl.trans(keys))
            query_squares += tl.sum(queries * queries, 1)
            key_squares += tl.sum(keys * keys, 1)

    new_controls = controls + rows * num_controls + value_head
    rate = tl.load(scalars + 3 * value_head)
    decay_bias = tl.load(scalars + 3 * value_head + 1)
    steps = softplus(_old_or_new(old_controls, is_old, new_controls, is_new) + decay_bias)
    logs = tl.sum(tl.where(is_causal, -rate * steps[None, :], 0.0), 1)
    gains = tl.exp(logs)
    decays = tl.exp(tl.where(is_causal, logs[:, None] - logs[None, :], -float("inf")))
    last_decays = tl.sum(tl.where(places[:, None] == _CHUNK - 1, decays, 0.0), 0)
    out = prepared + (tile.to(tl.int64) * num_value_heads + value_head) * _PREPARED_ROWS * _CHUNK
    if IS_DELTA_NET:
        query_scales = tl.rsqrt(query_squares + _UNIT_EPS) * query_scale
        key_scales = tl.rsqrt(key_squares + _UNIT_EPS)
        betas = 1 / (1 + tl.exp(-_old_or_new(old_controls + _CHUNK, is_old, new_controls + num_value_heads, is_new)))
        lower = (betas * key_scales)[:, None] * decays * overlaps * key_scales[None, :]
        to_updates = key_scales[:, None] * _inverse(lower) * betas[None, :]  # which carry their keys' scales
        to_outputs = _dot(query_scales[:, None] * decays * scores, to_updates)
        tl.store(out + _QUERY_GAINS * _CHUNK + places, gains * query_scales)
        tl.store(out + _KEY_GAINS * _CHUNK + places, gains * key_scales)
    else:
        to_updates = tl.where(places[:, None] == places[None, :], steps[None, :], 0.0)
        to_outputs = decays * scores * steps[None, :]
        tl.store(out + _QUERY_GAINS * _CHUNK + places, gains)
    tl.store(out + _GAINS * _CHUNK + places, gains)
    tl.store(out + (_TO_OUTPUTS + places[:, None]) * _CHUNK + places, to_outputs)
    tl.store(out + (_TO_STATE + places[:, None]) * _CHUNK + places, last_decays[:, None] * to_updates)


@triton.jit
def _scan(
    mixed: tl.tensor,
    prepared: tl.tensor,
    scalars: tl.tensor,
    outputs: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    block_stride: int,
    head_stride: int,
    IS_DELTA_NET: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_STRIPS: tl.constexpr,
    VALUES: tl.constexpr,
    SHARING: tl.constexpr,
    KEYS_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    MATRICES_AT: tl.constexpr,
) -> None:
    """A program has a span, and half a strip of one head's values. It keeps those columns of S in registers."""
    span = spans + 4 * tl.program_id(0)
    head = tl.program_id(1)
    at = tl.program_id(2) * _HALF
    first_row, num_tokens, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    first_tile = _first_tile(spans, tl.program_id(0)).to(tl.int64)
    value_head = head * SHARING + at // VALUES
    places = tl.arange(0, _CHUNK)
    lanes = at + tl.arange(0, _HALF)
    firsts = tl.arange(0, KEY_STRIPS)[:, None, None] * _STRIP
    dims = firsts + tl.arange(0, _STRIP)
    inside = firsts < KEYS
    source = tl.load(tables + table, position > 0, -1).to(tl.int64)
    old = cache + source * block_stride + head * head_stride
    in_matrix = MATRICES_AT + (at // _STRIP * KEYS + firsts + tl.arange(0, _STRIP)[:, None]) * _STRIP + lanes % _STRIP
    state = tl.load(old + in_matrix, inside & (position > 0), 0.0)
    tl.debug_barrier()  # the source may be stored to next
    for chunk in range(tl.cdiv(position % _CHUNK + num_tokens, _CHUNK)):
        start = chunk * _CHUNK - position % _CHUNK
        tokens = start + places[:, None]
        is_old = tokens < 0
        is_new = (tokens >= 0) & (tokens < num_tokens)
        vectors = (first_row + tokens).to(tl.int64) * tl.num_programs(1) + head
        new = mixed + vectors * (2 * KEYS + SHARING * VALUES)
        given = prepared + ((first_tile + chunk) * tl.num_programs(1) * SHARING + value_head) * _PREPARED_ROWS * _CHUNK
        old_keys = old + KEYS_AT + places[:, None] * KEYS + dims
        old_values = old + VALUES_AT + places[:, None] * SHARING * VALUES + lanes
        values = _old_or_new(old_values, is_old, new + 2 * KEYS + lanes, is_new)
        targets = values
        if IS_DELTA_NET:
            keys = _old_or_new(old_keys, is_old & inside, new + KEYS + dims, is_new & inside)
            targets -= tl.load(given + _KEY_GAINS * _CHUNK + places[:, None]) * _dot_strips(keys, state)
        queries = tl.load(new + dims, is_new & inside, 0.0)
        results = tl.load(given + _QUERY_GAINS * _CHUNK + places[:, None]) * _dot_strips(queries, state)
        results += _dot(tl.load(given + (_TO_OUTPUTS + places[:, None]) * _CHUNK + places), targets)
        results += values * tl.load(scalars + 3 * value_head + 2)
        tl.store(outputs + vectors * SHARING * VALUES + lanes, results, is_new)

        # At most one row of a chunk has a slot. Inside the chunk it takes S as it was, unless the block has that.
        slot = tl.max(tl.load(slots + first_row + tokens, is_new & (places[:, None] < _CHUNK - 1), -1)).to(tl.int64)
        if (slot >= 0) & ((chunk > 0) | (slot != source)):
            tl.store(cache + slot * block_stride + head * head_stride + in_matrix, state, inside)
        if start + _CHUNK <= num_tokens:
            if not IS_DELTA_NET:
                keys = _old_or_new(old_keys, is_old & inside, new + KEYS + dims, is_new & inside)
            updates = _dot(tl.load(given + (_TO_STATE + places[:, None]) * _CHUNK + places), targets)
            added = _dot(tl.trans(keys, 0, 2, 1), tl.broadcast_to(updates[None], KEY_STRIPS, _CHUNK, _HALF))
            state = tl.load(given + _GAINS * _CHUNK + _CHUNK - 1) * state + added
            slot = tl.load(slots + first_row + start + _CHUNK - 1).to(tl.int64)
            if slot >= 0:
                tl.store(cache + slot * block_stride + head * head_stride + in_matrix, state, inside)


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
    span = spans + 4 * tl.program_id(0)
    head = tl.program_id(1)
    at = tl.program_id(2) * _STRIP
    first_row, num_kept, position = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    while tl.load(slots + first_row + num_kept - 1, num_kept > 0, 0) < 0:  # drafts have no slot
        num_kept -= 1
    places = tl.arange(0, _CHUNK)
    lanes = at + tl.arange(0, _STRIP)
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


def _sizes(part: Recurrent) -> dict[str, int]:
    """Return the constants that most of the kernels take."""
    keys, values = part.padded_sizes
    return {
        "IS_DELTA_NET": isinstance(part, DeltaNet),
        "KEYS": keys,
        "VALUES": values,
        "SHARING": part.sharing,
        "KEYS_AT": part.state_layout.keys,
    }


def _prepared(mixed: Tensor, controls: Tensor, net: Recurrence, cache: Tensor, batch: Batch) -> Tensor:
    part = net.part
    num_rows = len(mixed)
    num_spans = len(batch.spans)
    num_tiles = min(num_rows, num_rows // part.CHUNK + 2 * num_spans)  # as in `_first_tile`
    prepared = mixed.new_empty(num_tiles, len(net.gains), _PREPARED_ROWS.value, part.CHUNK)
    _prepare[(num_tiles, len(net.gains))](
        mixed,
        controls,
        net.scalars,
        prepared,
        cache,
        batch.spans,
        batch.tables,
        *cache.stride()[:2],
        num_spans,
        controls.shape[1],
        part.key_dim**-0.5,
        **_sizes(part),
        CONTROLS_AT=part.state_layout.controls,
        num_warps=1,
        num_stages=1,
        enable_fp_fusion=False,
    )
    return prepared


def scan(mixed: Tensor, controls: Tensor, net: Recurrence, cache: Tensor, batch: Batch) -> Tensor:
    """Return the outputs before their gates, and move the states on."""
    part = net.part
    num_rows, num_heads, channels = mixed.shape
    keys, values = part.padded_sizes
    layout = part.state_layout
    key_strips = triton.next_power_of_2(keys // part.STRIP)
    outputs = mixed.new_zeros(num_rows, *net.gains.shape)  # rows of padding are in no span
    _scan[(len(batch.spans), num_heads, part.sharing * values // _HALF.value)](
        mixed,
        _prepared(mixed, controls, net, cache, batch),
        net.scalars,
        outputs,
        cache,
        batch.spans,
        batch.tables,
        batch.slots,
        *cache.stride()[:2],
        **_sizes(part),
        KEY_STRIPS=key_strips,
        VALUES_AT=layout.values,
        MATRICES_AT=layout.matrices,
        num_warps=key_strips,
        num_stages=1,
        enable_fp_fusion=False,
    )
    _keep_chunk[(len(batch.spans), num_heads, (channels - keys) // part.STRIP)](
        mixed,
        controls,
        cache,
        batch.spans,
        batch.slots,
        *cache.stride()[:2],
        controls.shape[1],
        **_sizes(part),
        VALUES_AT=layout.values,
        CONTROLS_AT=layout.controls,
        num_warps=1,
    )
    return outputs
