"""Compiled sampling routines. None sorts: a filter is a threshold, found by bisection.

Rows are padded with -inf to a multiple of `GROUP`. Tokens that tie at a threshold are all kept.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import F32, I32, emitted, entry, kernel
from baton.engine.cpu.kernels.base.vector import (
    WIDTH,
    any_above,
    exp,
    keep_from,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
)
from baton.engine.cpu.kernels.linear.formats import GROUP

# Rows of the scratch array: a row's weights, then the values and weights that survive a first, coarse cut.
_WEIGHTS, _KEPT_VALUES, _KEPT_WEIGHTS = range(3)
SCRATCH_ROWS = 3
_LARGEST_FLOAT_BITS = 0x7F7FFFFF


@emitted(types.float32)
def _float_from_bits(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return b.bitcast(b.trunc(bits, I32), F32)


@kernel
def _peak(values: np.ndarray) -> float:
    """The largest value; NaN if any is NaN or +inf."""
    zero = splat(0.0)
    peaks = splat(-np.inf)
    poison = zero
    for at in range(0, len(values), 2 * WIDTH):
        low, high = load(values, at), load(values, at + WIDTH)
        peaks = maximum(maximum(low, high), peaks)
        poison += (maximum(zero, low) + maximum(zero, high)) * zero
    return largest(peaks) + total(poison)


@kernel
def _mass(values: np.ndarray, weights: np.ndarray, start: int, stop: int, floor: float) -> float:
    """The sum of the weights whose values are at least `floor`. Groups add up in float64, so no tail is lost."""
    mass = 0.0
    for group in range(start, stop, GROUP):
        sums = splat(0.0)
        for at in range(group, group + GROUP, WIDTH):
            sums += keep_from(load(weights, at), load(values, at), floor, 0.0)
        mass += total(sums)
    return mass


@kernel
def _threshold(values: np.ndarray, scratch: np.ndarray, target: float) -> Any:
    """The highest floor that keeps a mass of `target`. Values are at most 0."""
    weights = scratch[_WEIGHTS]
    kept_values = scratch[_KEPT_VALUES]
    kept_weights = scratch[_KEPT_WEIGHTS]
    depth = 1.0
    while depth < 1e38 and _mass(values, weights, 0, len(values), -depth) < target:
        depth *= 1.5 if depth < 64 else 1e4
    count = 0
    for at in range(0, len(values), WIDTH):
        if any_above(load(values, at), -2e-6 - depth * 1.000001):
            for index in range(at, at + WIDTH):
                kept_values[count] = values[index]
                kept_weights[count] = weights[index]
                count += values[index] >= np.float32(-depth)
    for index in range(count, (count + GROUP - 1) // GROUP * GROUP):
        kept_values[index] = -np.inf
    low, high = 0, _LARGEST_FLOAT_BITS  # positive floats are ordered as their bits are
    while low < high:
        middle = (low + high) // 2
        if _mass(kept_values, kept_weights, 0, count, -_float_from_bits(middle)) >= target:
            high = middle
        else:
            low = middle + 1
    return max(-_float_from_bits(low), np.float32(-depth))


@kernel
def _pick(values: np.ndarray, weights: np.ndarray, uniform: float) -> int:
    """The token at which the running sum of the kept weights passes `uniform` of the whole."""
    lowest = -_float_from_bits(_LARGEST_FLOAT_BITS)
    rest = uniform * _mass(values, weights, 0, len(values), lowest)
    chosen = 0
    for group in range(0, len(values), GROUP):
        mass = _mass(values, weights, group, group + GROUP, lowest)
        if mass > 0:
            chosen = group
            if rest < mass:
                break
            rest -= mass
    else:
        rest = np.inf  # rounding left a little over, which belongs to the last token
    token_id = chosen
    for index in range(chosen, chosen + GROUP):
        if values[index] >= lowest and weights[index] > 0 and rest >= 0:
            token_id = index
            rest = rest - weights[index]
    return token_id


@entry
def load_rows(logits: np.ndarray, rows: np.ndarray, work: np.ndarray, slots: np.ndarray) -> None:
    for index in range(len(rows)):
        for at in range(0, work.shape[1], WIDTH):
            store(load(logits, rows[index], at), work, slots[index], at)


@entry
def argmax(work: np.ndarray, slots: np.ndarray, token_ids: np.ndarray, peaks: np.ndarray) -> None:
    for slot in slots:
        values = work[slot]
        peak = peaks[slot] = _peak(values)
        if np.isfinite(peak):
            at = 0
            while not any_above(keep_from(splat(1.0), load(values, at), peak, 0.0), 0.0):
                at += WIDTH
            while values[at] < peak:
                at += 1
            token_ids[slot] = at


@entry
def draw(work: np.ndarray, slots: np.ndarray, filters: tuple[bool, bool], settings: np.ndarray, out: Any) -> None:
    """Draw from each slot, and leave in it the logits that were drawn from.

    `settings` is [slots, (temperature, min_p, top_k, top_p, uniform)], and `filters` says whether
    top-k and top-p apply. `out` is (token ids, peaks, scratch).
    """
    by_count, by_mass = filters
    token_ids, peaks, scratch = out
    weights = scratch[_WEIGHTS]
    for index in range(len(slots)):
        slot = slots[index]
        setting = settings[index]
        values = work[slot]
        peak = peaks[slot] = _peak(values)
        if not np.isfinite(peak):
            continue
        for at in range(0, len(values), WIDTH):
            store((load(values, at) - splat(peak)) / splat(setting[0]), values, at)
        floor = np.float32(math.log(setting[1]))
        if by_count:
            weights[:] = 1
            floor = max(floor, _threshold(values, scratch, setting[2]))
        for at in range(0, len(values), WIDTH):
            scaled = load(values, at)
            store(keep_from(exp(scaled), scaled, floor, 0.0), weights, at)
        if by_mass:
            floor = max(floor, _threshold(values, scratch, setting[3] * _mass(values, weights, 0, len(values), floor)))
        for at in range(0, len(values), WIDTH):
            scaled = load(values, at)
            store(keep_from(scaled, scaled, floor, -np.inf), values, at)
        token_ids[slot] = _pick(values, weights, setting[4])


@entry
def log_softmax(work: np.ndarray, slots: np.ndarray, peaks: np.ndarray) -> None:
    for slot in slots:
        values = work[slot]
        peak = peaks[slot] = _peak(values)
        mass = 0.0
        for group in range(0, len(values), GROUP):
            sums = splat(0.0)
            for at in range(group, group + GROUP, WIDTH):
                sums += exp(load(values, at) - splat(peak))
            mass += total(sums)
        log_mass = splat(math.log(mass))
        for at in range(0, len(values), WIDTH):
            store(load(values, at) - splat(peak) - log_mass, values, at)


@entry
def top(work: np.ndarray, slots: np.ndarray, top_ids: np.ndarray, top_values: np.ndarray) -> None:
    """Each slot's largest values, ties to the lowest id. Places that no token fills stay -inf."""
    last = top_ids.shape[1] - 1
    for index in range(len(slots)):
        values = work[slots[index]]
        ids = top_ids[index]
        best = top_values[index]
        best[:] = -np.inf
        for at in range(0, len(values), WIDTH):
            if any_above(load(values, at), best[last]):
                for token_id in range(at, at + WIDTH):
                    if values[token_id] > best[last]:
                        place = last
                        while place and best[place - 1] < values[token_id]:
                            ids[place] = ids[place - 1]
                            best[place] = best[place - 1]
                            place -= 1
                        ids[place] = token_id
                        best[place] = values[token_id]


@entry
def penalize(values: np.ndarray, token_ids: np.ndarray, counts: np.ndarray, penalties: Any) -> None:
    """`token_ids` are distinct, and `counts` says how often each was generated."""
    repetition, presence, frequency = penalties
    for index in range(len(token_ids)):
        value = values[token_ids[index]]
        count = counts[index]
        value = value / np.float32(repetition) if value > 0 else value * np.float32(repetition)
        values[token_ids[index]] = value - np.float32(frequency * count + presence * (count > 0))


@entry
def mask(values: np.ndarray, allowed: np.ndarray) -> None:
    """Keep the tokens whose bits are set in the bytes of `allowed`."""
    for token_id in range(len(values)):
        if token_id >> 3 >= len(allowed) or not allowed[token_id >> 3] >> (token_id & 7) & 1:
            values[token_id] = -np.inf
