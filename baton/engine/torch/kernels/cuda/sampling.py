"""Sampling kernels, with one program for each row. None sorts: a filter is a threshold, found by a search.

Each lane adds its own column of a row in float32, and the lanes are then added in float64, so no tail is lost.
Tokens that tie at a threshold are all kept. A slot's `results` are its token id and its peak, both as float32.
"""

import triton
import triton.language as tl
from torch import Tensor

_MAX_LANES = 4096
_LARGEST_FLOAT_BITS = tl.constexpr(0x7F7FFFFF)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _read(row: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    at = start + tl.arange(0, LANES)
    return tl.load(row + at, at < SIZE, -_INF)


@triton.jit
def _peak(row: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, or NaN if any is NaN or +inf; and the lowest id that has it."""
    peaks, ids = tl.full((LANES,), -_INF, tl.float32), tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, SIZE, LANES, loop_unroll_factor=4):
        values = _read(row, start, SIZE, LANES)
        values = tl.where(values == values, values, _INF)
        ids, peaks = tl.where(values > peaks, start + tl.arange(0, LANES), ids), tl.maximum(values, peaks)
    peak = tl.max(peaks)
    return tl.where(peak < _INF, peak, float("nan")), tl.min(tl.where(peaks == peak, ids, SIZE))


@triton.jit
def _mass(row: tl.tensor, peak: tl.tensor, floor: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """The sum of e ** (value - peak) where that exponent is at least `floor`."""
    sums = tl.zeros((LANES,), tl.float32)
    for start in tl.range(0, SIZE, LANES, loop_unroll_factor=4):
        values = _read(row, start, SIZE, LANES) - peak
        sums += tl.where(values >= floor, tl.exp(values), 0.0)
    return tl.sum(sums.to(tl.float64))


@triton.jit
def _threshold(
    row: tl.tensor, floor: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The highest floor that keeps `target` tokens, or that much mass, and is no lower than `floor`.

    Values are at most 0, and the depths below 0 are ordered as their bits are. Each pass tries three of them.
    """
    low = tl.zeros((), tl.int32)
    high = tl.minimum(tl.abs(floor).to(tl.int32, bitcast=True), _LARGEST_FLOAT_BITS)
    while low < high:
        quarter = (high - low) // 4
        a, b, c = low + quarter, low + (high - low) // 2, high - 1 - quarter
        c = tl.maximum(b, c)
        sums_a, sums_b = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
        sums_c = tl.zeros((LANES,), tl.float32)
        for start in tl.range(0, SIZE, LANES, loop_unroll_factor=4):
            values = _read(row, start, SIZE, LANES)
            weights = tl.exp(values) if BY_MASS else tl.full((LANES,), 1.0, tl.float32)
            sums_a += tl.where(-values <= a.to(tl.float32, bitcast=True), weights, 0.0)
            sums_b += tl.where(-values <= b.to(tl.float32, bitcast=True), weights, 0.0)
            sums_c += tl.where(-values <= c.to(tl.float32, bitcast=True), weights, 0.0)
        at_a, at_b = tl.sum(sums_a.to(tl.float64)) >= target, tl.sum(sums_b.to(tl.float64)) >= target
        at_c = tl.sum(sums_c.to(tl.float64)) >= target
        low = tl.where(at_a, low, tl.where(at_b, a + 1, tl.where(at_c, b + 1, c + 1)))
        high = tl.where(at_a, a, tl.where(at_b, b, tl.where(at_c, c, high)))
    return -high.to(tl.float32, bitcast=True)


@triton.jit
def _pick(row: tl.tensor, floor: tl.tensor, uniform: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Ban what lies below `floor`. Returns the token at which the running mass passes `uniform` of the whole."""
    rest = uniform * _mass(row, 0.0, floor, SIZE, LANES)
    lanes, chosen, within = tl.arange(0, LANES), tl.zeros((), tl.int32), rest
    for start in range(0, SIZE, LANES):
        values = _read(row, start, SIZE, LANES)
        values = tl.where(values >= floor, values, -_INF)
        tl.store(row + start + lanes, values, start + lanes < SIZE)
        mass = tl.sum(tl.exp(values).to(tl.float64))
        reached = (rest >= 0) & (mass > 0)  # if rounding leaves a little over, it belongs to the last token
        chosen, within = tl.where(reached, start, chosen), tl.where(reached, rest, within)
        rest -= mass
    tl.debug_barrier()
    weights = tl.exp(_read(row, chosen, SIZE, LANES)).to(tl.float64)
    first = tl.min(tl.where(weights > 0, lanes, LANES))
    return chosen + tl.max(tl.where((weights > 0) & (tl.cumsum(weights, 0) - weights <= within), lanes, first))


@triton.jit
def _argmax(work: tl.tensor, slots: tl.tensor, results: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> None:
    slot = tl.load(slots + tl.program_id(0))
    peak, token_id = _peak(work + slot * SIZE, SIZE, LANES)
    tl.store(results + 2 * slot, token_id.to(tl.float32))
    tl.store(results + 2 * slot + 1, peak)


@triton.jit
def _draw(
    work: tl.tensor, slots: tl.tensor, settings: tl.tensor, results: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> None:
    slot, setting = tl.load(slots + tl.program_id(0)), settings + 5 * tl.program_id(0)
    row, temperature, floor = work + slot * SIZE, tl.load(setting).to(tl.float32), tl.load(setting + 1).to(tl.float32)
    top_k, top_p, uniform = tl.load(setting + 2), tl.load(setting + 3), tl.load(setting + 4)
    peak, _ = _peak(row, SIZE, LANES)
    tl.store(results + 2 * slot + 1, peak)
    if peak > -_INF:
        for start in range(0, SIZE, LANES):
            at = start + tl.arange(0, LANES)
            tl.store(row + at, (_read(row, start, SIZE, LANES) - peak) / temperature, at < SIZE)
        tl.debug_barrier()
        if top_k > 0:
            floor = _threshold(row, floor, top_k, False, SIZE, LANES)
        if top_p < 1:
            floor = _threshold(row, floor, top_p * _mass(row, 0.0, floor, SIZE, LANES), True, SIZE, LANES)
        tl.store(results + 2 * slot, _pick(row, floor, uniform, SIZE, LANES).to(tl.float32))


@triton.jit
def _log_softmax(
    work: tl.tensor, slots: tl.tensor, results: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> None:
    slot = tl.load(slots + tl.program_id(0))
    row = work + slot * SIZE
    peak, _ = _peak(row, SIZE, LANES)
    tl.store(results + 2 * slot + 1, peak)
    if peak > -_INF:
        log_mass = tl.log(_mass(row, peak, -_INF, SIZE, LANES)).to(tl.float32)
        for start in range(0, SIZE, LANES):
            at = start + tl.arange(0, LANES)
            tl.store(row + at, _read(row, start, SIZE, LANES) - peak - log_mass, at < SIZE)


def _shape(work: Tensor) -> dict[str, int]:
    lanes = min(triton.next_power_of_2(work.shape[1]), _MAX_LANES)
    return {"SIZE": work.shape[1], "LANES": lanes, "num_warps": max(lanes // 256, 1)}


def argmax(work: Tensor, slots: Tensor, results: Tensor) -> None:
    _argmax[(len(slots),)](work, slots, results, **_shape(work))


def draw(work: Tensor, slots: Tensor, settings: Tensor, results: Tensor) -> None:
    """`settings` is float64 [slots, (temperature, the log of min_p, top_k, top_p, a uniform number)]."""
    _draw[(len(slots),)](work, slots, settings, results, **_shape(work))


def log_softmax(work: Tensor, slots: Tensor, results: Tensor) -> None:
    _log_softmax[(len(slots),)](work, slots, results, **_shape(work))
