"""Dense attention among a tile's patches. A task is one head of `QUERY_BLOCK` patches.

It takes the keys `KEY_BLOCK` at a time, and keeps each query's largest score and its sum of weights so far. So its
scratch fits the first-level cache however many patches there are. The lanes of a vector run across the queries:

    scores[key, query] = sum over dim of keys[key, dim] * queries[dim, query]
    outputs[dim, query] = sum over key of values[key, dim] * weights[key, query]

The softmax then never adds across lanes, and a head of 72 needs no padding. The queries have
been multiplied by log2(e), so a weight is a power of two.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.dots import WORDS, add_bfloat16_pairs
from baton.engine.cpu.kernels.base.jit import F32, I32, I64, Array, call, emitted, inlined, kernel
from baton.engine.cpu.kernels.base.tiles import LANES, LINE_BYTES, REGISTER, STRIP, Sums, loop
from baton.engine.cpu.kernels.base.vector import (
    BFLOAT16,
    FLOATS,
    WIDTH,
    broadcast,
    constant,
    larger,
    load,
    multiply_add,
    read,
    shift,
    splat,
    store,
    vector,
    write,
)
from baton.engine.cpu.kernels.linear.transpose import columns_of
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel
from baton.engine.cpu.kernels.tower.heads import KEYS, QUERIES, VALUES, store_two_rows
from baton.engine.cpu.kernels.tower.rows import prefetch

_TILE_ROWS = 4
_TILE_VECTORS = 4 if LANES == 16 else 3  # enough sums to hide the latency, and few enough for the registers
QUERY_BLOCK = _TILE_VECTORS * WIDTH
KEY_BLOCK = 64
_KEYS_AHEAD = 16
SPARE_PATCHES = QUERY_BLOCK  # rows of zeros after a head's last patch, which the last block may read
_PEAKS, _EARLIER_PEAKS, _SUMS, _FACTORS, NUM_RUNNING = range(5)
# Polynomials for 2 ** x between -1/2 and 1/2. The first is Taylor's, and fills float32. The second has the least
# relative error that a cubic through (0, 1) can have. That is 1e-4, and rounding to bfloat16 gives up to 4e-3.
_PRECISE_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(8)]
_QUICK_SERIES = [1.0, 0.69328296, 0.24221146, 0.05500913]


class Scratch(NamedTuple):
    """Each array has an entry for each thread."""

    queries: np.ndarray  # [words of a head, QUERY_BLOCK]
    scores: np.ndarray  # [KEY_BLOCK, QUERY_BLOCK]
    weights: np.ndarray  # the same, in the type of the values and laid out like them
    running: np.ndarray  # [NUM_RUNNING, QUERY_BLOCK]: what each query carries from one block of keys to the next
    outputs: np.ndarray  # [padded head_dim, QUERY_BLOCK]
    square: np.ndarray  # [WIDTH, WIDTH]


class Attending(NamedTuple):
    heads: np.ndarray  # as `arrange` leaves them
    head_dim: int
    num_patches: int
    first_patch: int  # of the phase's queries
    scratch: Scratch
    target: np.ndarray  # in strips, with each head padded to `WIDTH`


def _num_words(b: ir.IRBuilder, count: ir.Value, array: Array) -> ir.Value:
    """Count the words that hold so many of the array's numbers."""
    return b.lshr(b.add(count, I64(1)), I64(1)) if array.dtype == BFLOAT16 else count


def _add_term(b: ir.IRBuilder, sums: Sums, left: list[ir.Value], right: ir.Value, dtype: str) -> None:
    """`left` has the address of a word for each row of the tile, and `right` that of a word for each query."""
    kind = WORDS if dtype == BFLOAT16 else REGISTER
    factors = [broadcast(b, read(b, each, kind.element), LANES) for each in left]
    vectors = [read(b, shift(b, right, 4 * LANES * index), kind) for index in range(_TILE_VECTORS)]
    if dtype == BFLOAT16:
        add_bfloat16_pairs(b, sums, vectors, factors)
    else:
        sums.update(lambda row, index, value: multiply_add(b, factors[row], vectors[index], value))


@emitted(types.void)
def _score(b: ir.IRBuilder, left: list[Any], right: list[Array], row: ir.Value, query: ir.Value) -> None:
    """Fill one register tile of the scores, and raise the queries' peaks to them.

    Rows past the block's last key take that key again, so that they raise no peak.
    """
    keys, first_key, num_keys, head_dim = left
    queries, running, scores = right
    last = b.sub(num_keys, I64(1))
    places = [call(b, "llvm.smin.i64", I64, b.add(row, I64(index)), last) for index in range(_TILE_ROWS)]
    rows = [keys.at(b.add(first_key, place)) for place in places]
    first = queries.at(0, query)
    sums = Sums(b, _TILE_ROWS, _TILE_VECTORS)
    with loop(b, _num_words(b, head_dim, keys)) as word:
        words = [shift(b, each, b.mul(word, I64(4))) for each in rows]
        _add_term(b, sums, words, shift(b, first, b.mul(word, I64(4 * QUERY_BLOCK))), keys.dtype)
    sums.store(scores.at(row, query), QUERY_BLOCK)
    for index in range(_TILE_VECTORS):
        address = shift(b, running.at(_PEAKS, query), 4 * LANES * index)
        peak = read(b, address, REGISTER)
        for each in range(_TILE_ROWS):
            peak = larger(b, sums.get(each, index), peak)
        write(b, address, peak)


@emitted(types.void)
def _add_values(b: ir.IRBuilder, left: list[Any], right: list[Array], dim: ir.Value, query: ir.Value) -> None:
    """Multiply one register tile of the outputs by the queries' factors, and add the weighted values to it."""
    values, first_key, num_keys = left
    weights, running, outputs = right
    first_value = shift(b, values.at(first_key), b.mul(dim, I64(4)))
    first_weight = shift(b, weights.at(), b.mul(query, I64(4)))
    factors = [read(b, shift(b, running.at(_FACTORS, query), 4 * LANES * at), REGISTER) for at in range(_TILE_VECTORS)]
    sums = Sums(b, _TILE_ROWS, _TILE_VECTORS)
    sums.load(outputs.at(dim, query), QUERY_BLOCK)
    sums.update(lambda _, index, value: b.fmul(value, factors[index]))
    with loop(b, _num_words(b, num_keys, values)) as word:
        start = shift(b, first_value, b.mul(word, b.mul(values.size(1), I64(4))))
        words = [shift(b, start, 4 * row) for row in range(_TILE_ROWS)]
        _add_term(b, sums, words, shift(b, first_weight, b.mul(word, I64(4 * QUERY_BLOCK))), values.dtype)
    sums.store(outputs.at(dim, query), QUERY_BLOCK)


@emitted(vector)
def _exp2(b: ir.IRBuilder, x: ir.Value, target: Array) -> ir.Value:
    """Return 2 ** x for x <= 0, as precisely as the type of `target` needs. It is 0 from -127 down, and keeps a NaN."""
    x = larger(b, constant(F32, WIDTH, -127.0), x)
    # Adding 1.5 * 2 ** 23 rounds to a whole number and leaves it in the lowest bits, as an exponent with its bias.
    shifter = constant(F32, WIDTH, 1.5 * 2**23 + 127)
    shifted = b.fadd(x, shifter)
    rest = b.fsub(x, b.fsub(shifted, shifter))
    terms = [constant(F32, WIDTH, each) for each in (_QUICK_SERIES if target.dtype == BFLOAT16 else _PRECISE_SERIES)]
    series = terms.pop()
    for term in reversed(terms):
        series = multiply_add(b, series, rest, term)
    exponent = b.shl(b.bitcast(shifted, ir.VectorType(I32, WIDTH)), constant(I32, WIDTH, 23))
    return b.fmul(series, b.bitcast(exponent, FLOATS))


@emitted(types.void)
def _transpose_words(b: ir.IRBuilder, source: list[Any], target: list[Any]) -> None:
    """Copy a square of `WIDTH` by `WIDTH` words, transposed. Each side is (array, row, word)."""

    def address(side: list[Any], down: int, across: int) -> ir.Value:
        array, row, word = side
        return shift(b, array.at(b.add(row, I64(down))), b.mul(b.add(word, I64(across)), I64(4)))

    for top in range(0, WIDTH, LANES):
        for left in range(0, WIDTH, LANES):
            rows = [read(b, address(source, top + row, left), WORDS) for row in range(LANES)]
            for column, words in enumerate(columns_of(b, rows)):
                write(b, address(target, left + column, top), words)


@kernel
def _weigh(scores: np.ndarray, num_keys: int, running: np.ndarray, weights: np.ndarray) -> None:
    """Turn a block's scores into weights. Where a query's peak rises, its factor shrinks what it has summed so far."""
    if num_keys % 2:
        scores[num_keys] = -np.inf
    for query in range(0, QUERY_BLOCK, WIDTH):
        peak = load(running, _PEAKS, query)
        sums = splat(0.0)
        for key in range(0, num_keys, 2):
            first = _exp2(load(scores, key, query) - peak, weights)
            second = _exp2(load(scores, key + 1, query) - peak, weights)
            store_two_rows((first, second), weights, key, query)
            sums += first + second
        factor = _exp2(load(running, _EARLIER_PEAKS, query) - peak, weights)
        store(peak, running, _EARLIER_PEAKS, query)
        store(load(running, _SUMS, query) * factor + sums, running, _SUMS, query)
        store(factor, running, _FACTORS, query)


@inlined
def _prefetch_rows(rows: np.ndarray, first: int) -> None:
    """Prefetch the rows of one register tile. With many patches, a head's keys and values do not stay in a cache."""
    for at in range(0, _TILE_ROWS * rows.shape[1], LINE_BYTES // rows.itemsize):
        prefetch(rows, first, at)


@inlined
def _deliver(attending: Attending, thread: int, head: int, first_row: int, num_rows: int) -> None:
    """Divide the outputs by their sums of weights, and store them as the next matmul's inputs."""
    outputs = attending.scratch.outputs[thread]
    running = attending.scratch.running[thread]
    square = attending.scratch.square[thread]
    for query in range(0, num_rows, WIDTH):
        inverse = splat(1.0) / load(running, _SUMS, query)
        for dim in range(len(outputs)):
            store(load(outputs, dim, query) * inverse, outputs, dim, query)
        for dim in range(0, len(outputs), WIDTH):
            _transpose_words((outputs, dim, query), (square, 0, 0))
            strip, column = divmod(head * len(outputs) + dim, STRIP)
            for row in range(min(WIDTH, num_rows - query)):
                store(load(square, row, 0), attending.target, strip, first_row + query + row, column)


@phase_kernel
def attend(given: Any, batch: StepRows, task: Task) -> None:
    attending = given[0]
    heads, head_dim, num_patches, first_patch, scratch, _ = attending
    queries = scratch.queries[task.thread]
    scores = scratch.scores[task.thread]
    weights = scratch.weights[task.thread]
    running = scratch.running[task.thread]
    outputs = scratch.outputs[task.thread]
    head, block = divmod(task.number, (task.size + QUERY_BLOCK - 1) // QUERY_BLOCK)
    first_row = block * QUERY_BLOCK
    num_rows = min(QUERY_BLOCK, task.size - first_row)

    for query in range(0, QUERY_BLOCK, WIDTH):
        for word in range(0, len(queries), WIDTH):
            _transpose_words((heads[QUERIES, head], first_patch + first_row + query, word), (queries, word, query))
        store(splat(-np.inf), running, _PEAKS, query)
        store(splat(-np.inf), running, _EARLIER_PEAKS, query)
        store(splat(0.0), running, _SUMS, query)
        for dim in range(len(outputs)):
            store(splat(0.0), outputs, dim, query)

    keys = heads[KEYS, head]
    values = heads[VALUES, head]
    for first_key in range(0, num_patches, KEY_BLOCK):
        num_keys = min(KEY_BLOCK, num_patches - first_key)
        for query in range(0, QUERY_BLOCK, _TILE_VECTORS * LANES):
            for row in range(0, num_keys, _TILE_ROWS):
                _prefetch_rows(keys, first_key + row + _KEYS_AHEAD)
                _prefetch_rows(values, first_key + row)
                _score((keys, first_key, num_keys, head_dim), (queries, running, scores), row, query)
        _weigh(scores, num_keys, running, weights)
        for query in range(0, QUERY_BLOCK, _TILE_VECTORS * LANES):
            for dim in range(0, head_dim, _TILE_ROWS):
                _add_values((values, first_key, num_keys), (weights, running, outputs), dim, query)
    _deliver(attending, task.thread, head, first_row, num_rows)
