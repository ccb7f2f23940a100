"""The kernels around a branch that reads and writes several residual streams, as `HyperConnection` defines them.

The gates' projection has few features and a great depth. So a row is cut into segments of a fixed size, which lets even
one row use many programs. `_read` adds the segments in their order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.cuda.sums import STEPS, arguments_of, sum_of_parts
from baton.engine.torch.kernels.interface import Connection, Gains, Parts

_ROWS = 32  # of a tile of the projection, however many the batch has
_DEPTH = 64
_SEGMENT = 512
_COLUMNS = 1024


@triton.jit(do_not_specialize=["num_rows"])
def _project(
    streams: tl.tensor,
    projection: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    num_rows: int,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    PADDED_GATES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """A program has one segment of some rows. Three products in TF32 are about as precise as one in float32."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    segment = tl.program_id(1)
    live = rows < num_rows
    gates = tl.arange(0, PADDED_GATES)[None, :]
    sums = tl.zeros((ROWS, PADDED_GATES), tl.float32)
    own_squares = tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(segment * SEGMENT, tl.minimum((segment + 1) * SEGMENT, WIDTH), DEPTH):
        columns = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
        inside = columns < WIDTH
        x = tl.load(streams + rows[:, None] * WIDTH + columns[None, :], live[:, None] & inside[None, :], 0.0)
        w = tl.load(projection + gates * WIDTH + columns[:, None], (gates < GATES) & inside[:, None], 0.0)
        sums = tl.dot(x, w, sums, input_precision="tf32x3")
        own_squares += x * x
    places = rows * tl.num_programs(1) + segment
    tl.store(products + places[:, None] * GATES + gates, sums, live[:, None] & (gates < GATES))
    tl.store(squares + places, tl.sum(own_squares, 1), live)


@triton.jit
def _logits(
    products: tl.tensor,
    inverse_rms: tl.tensor,
    scale: tl.tensor,
    biases: tl.tensor,
    places: tl.tensor,
    real: tl.tensor,
    GATES: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> tl.tensor:
    """Return one row's logits of the gates at these places."""
    total = tl.load(products + places, real, 0.0)
    for segment in tl.static_range(1, SEGMENTS):
        total += tl.load(products + segment * GATES + places, real, 0.0)
    return total * inverse_rms * tl.load(scale) + tl.load(biases + places, real, 0.0)


@triton.jit
def _sinkhorn(logits: tl.tensor, real: tl.tensor, eps: float, ROUNDS: tl.constexpr) -> tl.tensor:
    """The padding is zero in every sum."""
    peaks = tl.max(tl.where(real, logits, -float("inf")), 1, keep_dims=True)
    mix = tl.where(real, tl.exp(logits - peaks), 0.0)
    totals = tl.maximum(tl.sum(mix, 1, keep_dims=True), 1.0)  # only a row of padding has less
    mix = tl.where(real, mix / totals + eps, 0.0)
    mix = tl.where(real, mix / (tl.sum(mix, 0, keep_dims=True) + eps), 0.0)
    for _ in range(ROUNDS - 1):
        mix = tl.where(real, mix / (tl.sum(mix, 1, keep_dims=True) + eps), 0.0)
        mix = tl.where(real, mix / (tl.sum(mix, 0, keep_dims=True) + eps), 0.0)
    return mix


@triton.jit
def _read(
    streams: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    gains: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    streams_eps: float,
    eps: float,
    gains_eps: float,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    GATES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    PADDED_SEGMENTS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    products += row * SEGMENTS * GATES
    gates += row * GATES
    segments = tl.arange(0, PADDED_SEGMENTS)
    mean_square = tl.sum(tl.load(squares + row * SEGMENTS + segments, segments < SEGMENTS, 0.0)) / (STREAMS * SIZE)
    inverse_rms = tl.rsqrt(mean_square + streams_eps)
    ids = tl.arange(0, PADDED_STREAMS)
    real = ids < STREAMS
    reading = 1 / (1 + tl.exp(-_logits(products, inverse_rms, scales, biases, ids, real, GATES, SEGMENTS))) + eps
    tl.store(gates + ids, reading, real)
    if ROUNDS > 0:
        logits = _logits(products, inverse_rms, scales + 1, biases, STREAMS + ids, real, GATES, SEGMENTS)
        tl.store(gates + STREAMS + ids, 2 / (1 + tl.exp(-logits)), real)
        places = (2 + ids[:, None]) * STREAMS + ids[None, :]
        in_mix = real[:, None] & real[None, :]
        mix = _logits(products, inverse_rms, scales + 2, biases, places, in_mix, GATES, SEGMENTS)
        tl.store(gates + places, _sinkhorn(mix, in_mix, eps, ROUNDS), in_mix)
    columns = tl.arange(0, PADDED)
    inside = columns < SIZE
    x = tl.zeros((PADDED,), tl.float32)
    for stream in tl.static_range(STREAMS):
        gate = tl.sum(tl.where(ids == stream, reading, 0.0))
        x += gate * tl.load(streams + (row * STREAMS + stream) * SIZE + columns, inside, 0.0)
    if gains is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / SIZE + gains_eps) * tl.load(gains + columns, inside, 0.0)
    tl.store(out + row * SIZE + columns, x, inside)


def read_streams(
    streams: Tensor, connection: Connection, norm: Gains | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    part = connection.part
    num_rows, width = streams.shape
    size = width // part.num_streams
    num_gates = len(connection.biases)
    num_segments = -(-width // _SEGMENT)
    products = streams.new_empty(num_rows, num_segments, num_gates)
    squares = streams.new_empty(num_rows, num_segments)
    _project[(-(-num_rows // _ROWS), num_segments)](
        streams,
        connection.projection,
        products,
        squares,
        num_rows,
        WIDTH=width,
        GATES=num_gates,
        PADDED_GATES=max(triton.next_power_of_2(num_gates), 16),
        ROWS=_ROWS,
        DEPTH=_DEPTH,
        SEGMENT=_SEGMENT,
        num_stages=2,
        enable_fp_fusion=False,
    )
    gates = streams.new_empty(num_rows, num_gates)
    out = streams.new_empty(num_rows, size, dtype=dtype)
    gains, gains_eps = norm or (None, 0.0)
    padded = triton.next_power_of_2(size)
    _read[(num_rows,)](
        streams,
        products,
        squares,
        connection.scales,
        connection.biases,
        gains,
        gates,
        out,
        float(part.norm_eps),
        float(part.eps),
        gains_eps,
        STREAMS=part.num_streams,
        PADDED_STREAMS=triton.next_power_of_2(part.num_streams),
        SIZE=size,
        PADDED=padded,
        GATES=num_gates,
        SEGMENTS=num_segments,
        PADDED_SEGMENTS=triton.next_power_of_2(num_segments),
        ROUNDS=part.num_rounds,
        num_warps=min(max(padded // 1024, 1), 8),  # every warp repeats the gates' work, so it has few
        enable_fp_fusion=False,
    )
    return out, gates


@triton.jit(do_not_specialize=STEPS)
def _write(
    streams: tl.tensor,
    gates: tl.tensor,
    scale: float,
    values: tl.tensor,
    shared: tl.tensor,
    shared_gates: tl.tensor,
    addend_step: int,
    row_step: int,
    shared_step: int,
    shared_row_step: int,
    SIZE: tl.constexpr,
    ADDENDS: tl.constexpr,
    SHARED_ADDENDS: tl.constexpr,
    STREAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program has some columns of all streams of one row. It reads them all before it writes any."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < SIZE
    outputs = scale * sum_of_parts(
        values,
        shared,
        shared_gates,
        addend_step,
        row_step,
        shared_step,
        shared_row_step,
        row,
        columns,
        SIZE,
        ADDENDS,
        SHARED_ADDENDS,
    )
    gates += row * STREAMS * (2 + STREAMS)
    first = streams + row * STREAMS * SIZE + columns
    before: tl.tuple = ()
    for stream in tl.static_range(STREAMS):
        before += (tl.load(first + stream * SIZE, inside, 0.0),)
    for stream in tl.static_range(STREAMS):
        mixed = tl.load(gates + STREAMS + stream) * outputs
        for source in tl.static_range(STREAMS):
            mixed += tl.load(gates + (2 + source) * STREAMS + stream) * before[source]
        tl.store(first + stream * SIZE, mixed, inside)


def write_streams(streams: Tensor, parts: Parts, gates: Tensor) -> None:
    _, num_rows, size = parts.values.shape
    _write[(num_rows, -(-size // _COLUMNS))](
        streams,
        gates,
        parts.scale,
        **arguments_of(parts),
        STREAMS=streams.shape[1] // size,
        COLUMNS=_COLUMNS,
        enable_fp_fusion=False,
    )
