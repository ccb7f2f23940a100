"""Gated DeltaNet, a token at a time: a prompt and a decoding step then have one arithmetic.

The cache is [blocks, key heads, layers, floats], as `DeltaNet.kept` tells. Each token reads the state that the one
before wrote, and writes to the block of its own position. So a block that has been left behind is a snapshot.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.jit import inlined
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import WIDTH, fma, load, sigmoid, splat, store
from baton.engine.cpu.kernels.linear.inputs import put_inputs
from baton.engine.cpu.kernels.mixers.attention import Layer
from baton.engine.cpu.kernels.norms import inverse_rms
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel
from baton.models.architecture import DeltaNet

_TAIL = DeltaNet.TAPS - 1
_UNIT_EPS = DeltaNet.UNIT_EPS


class Recurring(NamedTuple):
    projected: np.ndarray  # [rows, heads * (channels + gates)], as in `DeltaWeights`, like the next four
    controls: np.ndarray
    taps: np.ndarray
    decays: np.ndarray
    gains: np.ndarray
    eps: float
    value_dim: int
    padded_keys: int
    query_scale: float
    layer: Layer
    span: int  # the tokens of a block
    no_state: np.ndarray  # zeros
    drafted: np.ndarray  # scratch: [threads, floats], for the state of drafts
    mixed: np.ndarray  # scratch: [threads, channels]
    target: np.ndarray  # in strips


@inlined
def _convolve(
    net: Recurring, thread: int, head: int, inputs: np.ndarray, source: np.ndarray, state: np.ndarray
) -> None:
    """Fill `mixed` with a token's query, key and values, and move the convolution's tail on."""
    mixed = net.mixed
    channels = mixed.shape[1]
    for at in range(0, channels, WIDTH):
        sums = splat(0.0)
        older = load(source, at)
        for tap in range(_TAIL):
            newer = load(source, (tap + 1) * channels + at) if tap + 1 < _TAIL else load(inputs, at)
            sums = fma(older, load(net.taps, head, tap, at), sums)
            store(newer, state, tap * channels + at)
            older = newer
        sums = fma(older, load(net.taps, head, _TAIL, at), sums)
        store(sums * sigmoid(sums), mixed, thread, at)
    for first in (0, net.padded_keys):
        scale = inverse_rms(mixed, thread, first, first + net.padded_keys, 1, _UNIT_EPS)
        scale *= splat(1.0 if first else net.query_scale)
        for at in range(first, first + net.padded_keys, WIDTH):
            store(load(mixed, thread, at) * scale, mixed, thread, at)


@inlined
def _update(mixed: np.ndarray, size: int, at: int, factors: Any, source: np.ndarray, state: np.ndarray) -> None:
    """Move a strip [size, STRIP] of state on. Its outputs replace its values, from `at` on in `mixed`."""
    decay, beta = factors
    keys = mixed[size:]
    low = high = odd_low = odd_high = splat(0.0)  # two sums each, so that neither waits for its last term
    for k in range(0, size, 2):
        even, odd = splat(keys[np.uint64(k)]), splat(keys[np.uint64(k + 1)])
        low = fma(even, load(source, k * STRIP), low)
        high = fma(even, load(source, k * STRIP + WIDTH), high)
        odd_low = fma(odd, load(source, (k + 1) * STRIP), odd_low)
        odd_high = fma(odd, load(source, (k + 1) * STRIP + WIDTH), odd_high)
    delta_low = (load(mixed, at) - (low + odd_low) * decay) * beta
    delta_high = (load(mixed, at + WIDTH) - (high + odd_high) * decay) * beta
    low = high = splat(0.0)
    for k in range(size):
        query, key = splat(mixed[np.uint64(k)]), splat(keys[np.uint64(k)])
        new_low = fma(key, delta_low, load(source, k * STRIP) * decay)
        new_high = fma(key, delta_high, load(source, k * STRIP + WIDTH) * decay)
        store(new_low, state, k * STRIP)
        store(new_high, state, k * STRIP + WIDTH)
        low = fma(query, new_low, low)
        high = fma(query, new_high, high)
    store(low, mixed, at)
    store(high, mixed, at + WIDTH)


@inlined
def _factors(net: Recurring, row: int, value_head: int) -> tuple[Any, Any]:
    """The decay is taken in float64, where math libraries differ by too little to show."""
    x = np.float64(net.controls[row, len(net.decays) + value_head] + net.decays[value_head, 1])
    softplus = np.maximum(x, 0.0) + np.log1p(np.exp(-abs(x)))
    return splat(np.exp(-net.decays[value_head, 0] * softplus)), sigmoid(splat(net.controls[row, value_head]))


@inlined
def _take_token(net: Recurring, thread: int, head: int, row: int, source: np.ndarray, state: np.ndarray) -> None:
    mixed = net.mixed
    channels = mixed.shape[1]
    size = net.padded_keys
    values = len(net.gains)
    sharing = (channels - 2 * size) // values
    inputs = net.projected[row, head * (channels + sharing * values) :]
    _convolve(net, thread, head, inputs, source, state)
    for index in range(sharing):
        value_head = head * sharing + index
        factors = _factors(net, row, value_head)
        first = 2 * size + index * values
        for at in range(0, values, STRIP):
            strip = _TAIL * channels + (index * values + at) * size
            _update(mixed[thread], size, first + at, factors, source[strip:], state[strip:])
        scale = inverse_rms(mixed, thread, first, first + values, net.value_dim, net.eps)
        for at in range(0, values, STRIP):
            low = load(inputs, channels + index * values + at)
            high = load(inputs, channels + index * values + at + WIDTH)
            low *= sigmoid(low) * load(mixed, thread, first + at) * scale * load(net.gains, at)
            high *= sigmoid(high) * load(mixed, thread, first + at + WIDTH) * scale * load(net.gains, at + WIDTH)
            put_inputs(low, high, net.target, (value_head * values + at) // STRIP, row)


@phase_kernel
def recur(given: Any, batch: StepRows, task: Task) -> None:
    """A task is a chunk, and one key head."""
    net = given[0]
    cache, table, layer = net.layer
    head, chunk = divmod(task.number, task.size)
    first_row, num_rows = batch.chunks[chunk, 0], batch.chunks[chunk, 1]
    first_output, num_outputs = batch.chunks[chunk, 2], batch.chunks[chunk, 3]
    num_kept = num_rows + num_outputs - batch.chunks[chunk, 4]
    source = net.no_state
    for token in range(num_rows + num_outputs):
        row = first_row + token if token < num_rows else first_output + token - num_rows
        position = batch.positions[row]
        blocks = batch.pages[batch.tables[table, row] :]
        if position and not token:
            source = cache[blocks[(position - 1) // net.span], head, layer]
        state = cache[blocks[position // net.span], head, layer] if token < num_kept else net.drafted[task.thread]
        _take_token(net, task.thread, head, row, source, state)
        source = state
