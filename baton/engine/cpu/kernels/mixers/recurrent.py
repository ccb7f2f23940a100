"""DeltaNet and Mamba2 in chunks, by the formulas in `baton/models/architecture/recurrent.py`.

The cache is [blocks, heads, layers, floats]. A task takes its tokens in runs, which each lie within one chunk. Every
sum adds its terms from first to last, so a row's bits do not depend on where its run starts or ends.

Of the unfinished chunk, a state has the keys as [padded key, CHUNK] and the updates as [strips, CHUNK, STRIP]. A value
head's controls are the latest token's row of D, and then its G.

A token changes the block of its own position, which starts as a copy of the block before. So a block that has been
left behind is a snapshot.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import I64, Array, Compiled, emitted, inlined
from baton.engine.cpu.kernels.base.tiles import LANES, LINE_BYTES, PANEL, REGISTER, STRIP, Sums, loop
from baton.engine.cpu.kernels.base.vector import (
    WIDTH,
    broadcast,
    exp,
    fma,
    keep_first,
    keep_from,
    load,
    multiply_add,
    prefetch_line,
    read,
    shift,
    sigmoid,
    softplus,
    splat,
    store,
    store_column,
    total,
)
from baton.engine.cpu.kernels.linear.inputs import put_inputs
from baton.engine.cpu.kernels.mixers.attention import Layer
from baton.engine.cpu.kernels.norms import inverse_rms
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of
from baton.models.architecture import DeltaNet, Recurrent, StateLayout

CHUNK = Recurrent.CHUNK
assert CHUNK == WIDTH, "a vector has one lane for each token of a chunk"
_TAPS = Recurrent.TAPS
_TAIL = _TAPS - 1
_UNIT_EPS = DeltaNet.UNIT_EPS
_HEIGHTS = (8, 4, 2, 1) if LANES == 16 else (4, 2, 1)  # of tiles. The tallest fits the registers and divides a chunk
_LEAST_DECAY = 2.0**-60  # a smaller one counts as 0, because processors are slow with numbers that underflow
_AHEAD_BYTES = 8192  # how far a decoding step prefetches in S
_FACTORS, _GAINS, _DECAYS = range(3)  # the rows of `Scratch.by_token`


class Scratch(NamedTuple):
    """Each array has a first axis of threads. A probe is a query or, in DeltaNet, a key: both multiply the state."""

    drafted: np.ndarray  # [floats]: the state of drafts
    mixed: np.ndarray  # [CHUNK, channels]: after the convolution. Outputs then replace the values
    probes: np.ndarray  # [2 * CHUNK * padded key]: the run's queries, then its keys
    scores: np.ndarray  # [2 * CHUNK * CHUNK]: each probe by each key of the chunk
    weights: np.ndarray  # the same, times D of one value head
    recalled: np.ndarray  # [2 * CHUNK * STRIP]: each probe by one strip of S
    by_token: np.ndarray  # [3, CHUNK]: the factors of the updates, G, and each token's own decay

    @staticmethod
    def shapes(part: Recurrent) -> dict[str, tuple[int, ...]]:
        key_size, value_size = part.padded_sizes
        return {
            "drafted": part.kept.shape,
            "mixed": (CHUNK, 2 * key_size + part.sharing * value_size),
            "probes": (2 * CHUNK * key_size,),
            "scores": (2 * CHUNK * CHUNK,),
            "weights": (2 * CHUNK * CHUNK,),
            "recalled": (2 * CHUNK * STRIP,),
            "by_token": (3, CHUNK),
        }


class Recurring(NamedTuple):
    projected: np.ndarray  # [rows, features], as in `RecurrentWeights`, like the next four
    controls: np.ndarray
    columns: np.ndarray
    taps: np.ndarray
    scalars: np.ndarray
    is_delta_net: int
    query_scale: float
    key_size: int  # padded, as is the next
    value_size: int
    layout: StateLayout
    layer: Layer
    span: int  # the tokens of a block
    no_state: np.ndarray  # zeros
    scratch: Scratch
    gated: np.ndarray  # [rows, value heads * padded value]: the outputs, before the norm
    squares: np.ndarray  # [rows, all ranks' value heads]: what each adds to its norm's sum
    first_head: int  # the rank's first place in `squares`


class GroupNorming(NamedTuple):
    gated: np.ndarray  # as in `Recurring`, like the next two
    squares: np.ndarray
    first_head: int
    heads_per_norm: int
    value_dim: int
    gains: np.ndarray  # [value heads, padded value]
    eps: float
    target: np.ndarray  # in strips


class _Run(NamedTuple):
    """Consecutive tokens within one chunk."""

    row: int
    position: int
    size: int


def _multiplier(width: int) -> Compiled:
    """Return a matmul of flat arrays: out [rows, width] = scale * out + left [rows, depth] by right [depth, width].

    With None as the scale, it does not read `out`.
    """
    vectors = min(width, PANEL) // LANES

    def tile(b: ir.IRBuilder, height: int, places: tuple[ir.Value, ...], depth: ir.Value, scale: Any) -> None:
        out, left, right = places
        sums = Sums(b, height, vectors)
        if scale is not None:
            sums.load(out, width)
            sums.update(lambda row, vector, value: b.fmul(value, broadcast(b, scale, LANES)))
        rows = [b.gep(left, [b.mul(depth, I64(row))]) for row in range(height)]
        with loop(b, depth) as term:
            first = b.gep(right, [b.mul(term, I64(width))])
            if scale is None and height <= 2:  # so few rows wait for memory
                for line in range(0, 4 * LANES * vectors, LINE_BYTES):
                    prefetch_line(b, shift(b, first, _AHEAD_BYTES + line))
            terms = [read(b, shift(b, first, 4 * LANES * vector), REGISTER) for vector in range(vectors)]
            factors = [broadcast(b, b.load(b.gep(row, [term])), LANES) for row in rows]
            sums.update(lambda row, vector, value: multiply_add(b, factors[row], terms[vector], value))
        sums.store(out, width)

    @emitted(types.void)
    def multiply(
        b: ir.IRBuilder, out: Array, left: Array, right: Array, num_rows: ir.Value, depth: ir.Value, scale: Any
    ) -> None:
        num_done = I64(0)
        for height in _HEIGHTS:
            num_tiles = b.udiv(b.sub(num_rows, num_done), I64(height))
            with loop(b, num_tiles) as index:
                row = b.add(num_done, b.mul(index, I64(height)))
                for column in range(0, width, PANEL):
                    first = out.at(b.add(b.mul(row, I64(width)), I64(column)))
                    tile(b, height, (first, left.at(b.mul(row, depth)), right.at(column)), depth, scale)
            num_done = b.add(num_done, b.mul(num_tiles, I64(height)))

    return multiply


_multiply_keys = _multiplier(CHUNK)
_multiply_strip = _multiplier(STRIP)


@inlined
def _convolve(net: Recurring, thread: int, head: int, run: _Run, state: np.ndarray) -> None:
    """Fill `mixed`. The state has the last three inputs in a ring, where each replaces the oldest."""
    mixed = net.scratch.mixed[thread]
    taps = net.taps[head]
    channels = mixed.shape[1]
    key_channels = 2 * net.key_size
    first_query = net.columns[head, 0]
    first_value = net.columns[head, 1]
    for token in range(run.size):
        oldest = (run.position + token) % _TAIL * channels
        older = (run.position + token + 1) % _TAIL * channels
        old = (run.position + token + 2) % _TAIL * channels
        for at in range(0, channels, WIDTH):
            column = first_query + at if at < key_channels else first_value + at - key_channels
            new = load(net.projected, run.row + token, column)
            sums = fma(load(state, oldest + at), load(taps, 0, at), load(taps, _TAPS, at))
            sums = fma(load(state, older + at), load(taps, 1, at), sums)
            sums = fma(load(state, old + at), load(taps, 2, at), sums)
            sums = fma(new, load(taps, 3, at), sums)
            store(new, state, oldest + at)
            store(sums * sigmoid(sums), mixed, token, at)


@inlined
def _score(net: Recurring, thread: int, run: _Run, state: np.ndarray) -> None:
    """Fill `probes`, add the run's keys to those of the chunk, and fill `scores`."""
    mixed = net.scratch.mixed[thread]
    probes = net.scratch.probes[thread]
    keys = state[net.layout.keys :]
    size = net.key_size
    for token in range(run.size):
        query_scale = splat(1.0)
        key_scale = splat(1.0)
        if net.is_delta_net:
            query_scale = inverse_rms(mixed, token, 0, size, 1, _UNIT_EPS) * splat(net.query_scale)
            key_scale = inverse_rms(mixed, token, size, 2 * size, 1, _UNIT_EPS)
        for at in range(0, size, WIDTH):
            key = load(mixed, token, size + at) * key_scale
            store(load(mixed, token, at) * query_scale, probes, token * size + at)
            store(key, probes, (run.size + token) * size + at)
            store_column(key, keys, at * CHUNK + run.position % CHUNK + token)
    _multiply_keys(net.scratch.scores[thread], probes, keys, run.size * (1 + net.is_delta_net), size, None)


@inlined
def _weigh(net: Recurring, thread: int, value_head: int, run: _Run, controls: np.ndarray) -> None:
    """Fill `by_token` and `weights` for one value head, and move its `controls` on."""
    by_token = net.scratch.by_token[thread]
    scores = net.scratch.scores[thread]
    weights = net.scratch.weights[thread]
    beta_column = len(net.scalars) * net.is_delta_net + value_head
    for token in range(run.size):
        by_token[_DECAYS, token] = net.controls[run.row + token, value_head]
        by_token[_FACTORS, token] = net.controls[run.row + token, beta_column]
    steps = softplus(load(by_token, _DECAYS) + splat(net.scalars[value_head, 1]))
    store(exp(steps * splat(-net.scalars[value_head, 0])), by_token, _DECAYS)
    store(sigmoid(load(by_token, _FACTORS)) if net.is_delta_net else steps, by_token, _FACTORS)
    slot = run.position % CHUNK
    decays = load(controls, 0)
    gain = controls[CHUNK] if slot else np.float32(1)
    for token in range(run.size):
        decays = keep_first(decays * splat(by_token[_DECAYS, token]), slot + token, 1.0)
        decays = keep_from(decays, decays, _LEAST_DECAY, 0.0)
        gain *= by_token[_DECAYS, token]
        if gain < _LEAST_DECAY:
            gain = np.float32(0)
        by_token[_GAINS, token] = gain
        for probe in range(token, run.size * (1 + net.is_delta_net), run.size):
            store(load(scores, probe * CHUNK) * decays, weights, probe * CHUNK)
    store(decays, controls, 0)
    controls[CHUNK] = gain


@inlined
def _read_out(
    recalled: np.ndarray, weights: np.ndarray, updates: np.ndarray, probe: int, gain: Any, count: int
) -> tuple[Any, Any]:
    """Return the halves of a probe's product with a strip of the state, as it is after `count` tokens of the chunk."""
    low = load(recalled, probe * STRIP) * gain
    high = load(recalled, probe * STRIP + WIDTH) * gain
    for slot in range(count):
        weight = splat(weights[np.uint64(probe * CHUNK + slot)])
        low = fma(weight, load(updates, slot * STRIP), low)
        high = fma(weight, load(updates, slot * STRIP + WIDTH), high)
    return low, high


@inlined
def _take_strip(net: Recurring, thread: int, strip: int, skip: float, run: _Run, state: np.ndarray) -> None:
    """Replace a strip of the run's values with its outputs. If the run ends its chunk, move that strip of S on."""
    mixed = net.scratch.mixed[thread]
    weights = net.scratch.weights[thread]
    recalled = net.scratch.recalled[thread]
    by_token = net.scratch.by_token[thread]
    size = net.key_size
    matrix = state[net.layout.matrices + strip * size * STRIP :]
    updates = state[net.layout.values + strip * CHUNK * STRIP :]
    _multiply_strip(recalled, net.scratch.probes[thread], matrix, run.size * (1 + net.is_delta_net), size, None)
    at = 2 * size + strip * STRIP
    for token in range(run.size):
        slot = run.position % CHUNK + token
        gain = splat(by_token[_GAINS, token])
        value_low, value_high = load(mixed, token, at), load(mixed, token, at + WIDTH)
        known_low, known_high = splat(0.0), splat(0.0)
        if net.is_delta_net:
            known_low, known_high = _read_out(recalled, weights, updates, run.size + token, gain, slot)
        factor = splat(by_token[_FACTORS, token])
        store((value_low - known_low) * factor, updates, slot * STRIP)
        store((value_high - known_high) * factor, updates, slot * STRIP + WIDTH)
        low, high = _read_out(recalled, weights, updates, token, gain, slot + 1)
        store(fma(value_low, splat(skip), low), mixed, token, at)
        store(fma(value_high, splat(skip), high), mixed, token, at + WIDTH)
    if (run.position + run.size) % CHUNK == 0:
        controls = state[net.layout.controls + strip * STRIP // net.value_size * 2 * CHUNK :]
        for place in range(0, CHUNK * STRIP, WIDTH):
            store(load(updates, place) * splat(controls[np.uint64(place // STRIP)]), updates, place)
        _multiply_strip(matrix, state[net.layout.keys :], updates, size, CHUNK, controls[CHUNK])


@inlined
def _gate(net: Recurring, thread: int, head: int, run: _Run) -> None:
    """Fill `gated` and `squares`. DeltaNet's norm comes before its gate, and Mamba2's after it."""
    mixed = net.scratch.mixed[thread]
    size = net.value_size
    sharing = len(net.scalars) // len(net.taps)
    first_gate = net.columns[head, 2]
    for token in range(run.size):
        row = run.row + token
        for index in range(sharing):
            squares = splat(0.0)
            for at in range(index * size, (index + 1) * size, WIDTH):
                gates = load(net.projected, row, first_gate + at)
                outputs = load(mixed, token, 2 * net.key_size + at)
                gated = outputs * gates * sigmoid(gates)
                store(gated, net.gated, row, head * sharing * size + at)
                normed = outputs if net.is_delta_net else gated
                squares = fma(normed, normed, squares)
            net.squares[row, net.first_head + head * sharing + index] = total(squares)


@inlined
def _take_run(net: Recurring, thread: int, head: int, run: _Run, state: np.ndarray) -> None:
    sharing = len(net.scalars) // len(net.taps)
    num_strips = net.value_size // STRIP
    _convolve(net, thread, head, run, state)
    _score(net, thread, run, state)
    for index in range(sharing):
        value_head = head * sharing + index
        _weigh(net, thread, value_head, run, state[net.layout.controls + index * 2 * CHUNK :])
        for strip in range(index * num_strips, (index + 1) * num_strips):
            _take_strip(net, thread, strip, net.scalars[value_head, 2], run, state)
    _gate(net, thread, head, run)


@phase_kernel
def recur(given: Any, batch: StepRows, task: Task) -> None:
    """A task is one head, and a sequence's tokens. Those that need logits have their rows apart from the others."""
    net = given[0]
    cache, table, layer = net.layer
    head, chunk = divmod(task.number, task.size)
    first_row, num_rows = batch.chunks[chunk, 0], batch.chunks[chunk, 1]
    first_output, num_outputs = batch.chunks[chunk, 2], batch.chunks[chunk, 3]
    num_tokens = num_rows + num_outputs
    num_kept = num_tokens - batch.chunks[chunk, 4]
    source = net.no_state
    token = 0
    while token < num_tokens:
        row = first_row + token if token < num_rows else first_output + token - num_rows
        position = batch.positions[row]
        blocks = batch.pages[batch.tables[table, row] :]
        if position and not token:
            source = cache[blocks[(position - 1) // net.span], head, layer]
        is_kept = token < num_kept
        state = cache[blocks[position // net.span], head, layer] if is_kept else net.scratch.drafted[task.thread]
        if token == num_kept or (is_kept and position % net.span == 0):
            for at in range(0, len(state), WIDTH):
                store(load(source, at), state, at)
        stop = min(token + CHUNK - position % CHUNK, num_tokens)
        for edge in (num_rows, num_kept):
            if token < edge < stop:
                stop = edge
        _take_run(net, task.thread, head, _Run(row, position, stop - token), state)
        source = state
        token = stop


@phase_kernel
def normalize_groups(given: Any, batch: StepRows, task: Task) -> None:
    """A group's squares are added in the order of its value heads, whichever rank has each."""
    gated, squares, first_head, heads_per_norm, value_dim, gains, eps, target = given[0]
    size = gains.shape[1]
    for row in rows_of(task):
        scale = splat(0.0)
        for head in range(len(gains)):
            place = (first_head + head) % heads_per_norm
            if not (head and place):
                whole = 0.0
                for other in range(heads_per_norm):
                    whole += squares[row, first_head + head - place + other]
                scale = splat(1 / np.sqrt(whole / (heads_per_norm * value_dim) + eps))
            for at in range(0, size, STRIP):
                low = load(gated, row, head * size + at) * scale * load(gains, head, at)
                high = load(gated, row, head * size + at + WIDTH) * scale * load(gains, head, at + WIDTH)
                put_inputs(low, high, target, (head * size + at) // STRIP, row)
