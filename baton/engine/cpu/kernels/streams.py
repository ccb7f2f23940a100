"""The phases around a branch that reads and writes several residual streams, as `HyperConnection` defines them.

A row has its streams one after another, each padded with zeros. The gates' projection is too large for one thread to
read while the others wait, so a row is cut into segments. Each is summed by a task of its own, and `read` adds them.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.jit import kernel
from baton.engine.cpu.kernels.base.vector import WIDTH, exp, fma, load, splat, store, total
from baton.engine.cpu.kernels.norms import sum_of_squares
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of

SEGMENT = 512  # columns. A task's rows and `GATES_AT_ONCE` rows of the projection then fit the first-level cache
GATES_AT_ONCE = 4


class Projecting(NamedTuple):
    streams: np.ndarray  # [rows, streams * padded size]
    projection: np.ndarray  # [segments, padded gates, SEGMENT]
    sums: np.ndarray  # [rows, segments, padded gates and then the sum of squares]


class Reading(NamedTuple):
    streams: np.ndarray
    sums: np.ndarray
    scales: np.ndarray  # [gates], as are the biases
    biases: np.ndarray
    num_streams: int
    size: int  # of all streams, without their padding
    norm_eps: float
    eps: float
    num_rounds: int
    gates: np.ndarray  # [rows, padded gates]: those that read, those that write, and the rows of the mix
    target: np.ndarray  # [rows, padded size]
    outputs: np.ndarray  # [rows, padded size]. It is cleared, for the branch to add to


class Writing(NamedTuple):
    streams: np.ndarray
    gates: np.ndarray
    outputs: np.ndarray
    before: np.ndarray  # [threads, streams, SEGMENT], scratch


@phase_kernel
def project(given: Any, batch: StepRows, task: Task) -> None:
    """A task has one segment of a few rows."""
    streams, projection, sums = given[0]
    num_segments, num_gates, _ = projection.shape
    part, segment = divmod(task.number, num_segments)
    rows = rows_of(Task(part, task.size, task.thread, task.ahead))
    first = segment * SEGMENT
    width = min(SEGMENT, streams.shape[1] - first)
    for gate in range(0, num_gates, GATES_AT_ONCE):
        for row in rows:
            a = b = c = d = splat(0.0)
            for at in range(0, width, WIDTH):
                values = load(streams, row, first + at)
                a = fma(values, load(projection, segment, gate, at), a)
                b = fma(values, load(projection, segment, gate + 1, at), b)
                c = fma(values, load(projection, segment, gate + 2, at), c)
                d = fma(values, load(projection, segment, gate + 3, at), d)
            sums[row, segment, gate] = total(a)
            sums[row, segment, gate + 1] = total(b)
            sums[row, segment, gate + 2] = total(c)
            sums[row, segment, gate + 3] = total(d)
    for row in rows:
        sums[row, segment, num_gates] = sum_of_squares(streams, row, first, first + width)


@kernel
def _fill_logits(reading: Reading, row: int, gates: np.ndarray) -> None:
    sums = reading.sums
    squares = np.float32(0)
    for segment in range(sums.shape[1]):
        squares += sums[row, segment, sums.shape[2] - 1]
    inverse_rms = np.float32(1 / np.sqrt(squares / reading.size + reading.norm_eps))
    for gate in range(len(reading.biases)):
        product = np.float32(0)
        for segment in range(sums.shape[1]):
            product += sums[row, segment, gate]
        gates[gate] = product * inverse_rms * reading.scales[gate] + reading.biases[gate]


@kernel
def _divide_by_sums(mix: np.ndarray, count: int, line_step: int, step: int, eps: float) -> None:
    """Divide each line of a square matrix by its sum plus eps. The steps tell whether lines are rows or columns."""
    for line in range(count):
        first = line * line_step
        whole = np.float32(0)
        for place in range(count):
            whole += mix[np.uint64(first + place * step)]
        whole += np.float32(eps)
        for place in range(count):
            mix[np.uint64(first + place * step)] /= whole


@kernel
def _fill_gates(reading: Reading, gates: np.ndarray) -> None:
    """Turn a row's logits into its gates. One pass of `exp` serves the sigmoids and the softmaxes."""
    count = reading.num_streams
    eps = np.float32(reading.eps)
    num_gates = len(reading.biases)
    for gate in range(min(2 * count, num_gates)):
        gates[gate] = -gates[gate]
    for first in range(2 * count, num_gates, count):
        peak = gates[first]
        for gate in range(first, first + count):
            peak = max(peak, gates[gate])
        for gate in range(first, first + count):
            gates[gate] -= peak
    for at in range(0, num_gates, WIDTH):
        store(exp(load(gates, at)), gates, at)
    for gate in range(count):
        gates[gate] = 1 / (1 + gates[gate]) + eps
    if not reading.num_rounds:
        return
    for gate in range(count, 2 * count):
        gates[gate] = 2 / (1 + gates[gate])
    mix = gates[2 * count : num_gates]
    _divide_by_sums(mix, count, count, 1, 0.0)
    for place in range(len(mix)):
        mix[place] += eps
    for index in range(reading.num_rounds):
        if index:
            _divide_by_sums(mix, count, count, 1, reading.eps)
        _divide_by_sums(mix, count, 1, count, reading.eps)


@phase_kernel
def read(given: Any, batch: StepRows, task: Task) -> None:
    """Make each row's gates, and leave the weighted sum of its streams in the target."""
    reading = given[0]
    width = reading.target.shape[1]
    for row in rows_of(task):
        gates = reading.gates[row]
        _fill_logits(reading, row, gates)
        _fill_gates(reading, gates)
        for at in range(0, width, WIDTH):
            store(splat(0.0), reading.outputs, row, at)
            store(splat(0.0), reading.target, row, at)
        for stream in range(reading.num_streams):
            gate = splat(gates[stream])
            for at in range(0, width, WIDTH):
                values = load(reading.streams, row, stream * width + at)
                store(fma(gate, values, load(reading.target, row, at)), reading.target, row, at)


@phase_kernel
def write(given: Any, batch: StepRows, task: Task) -> None:
    """Mix each row's streams, and add the branch's output to each. A segment at a time stays in the cache."""
    streams, gates, outputs, scratch = given[0]
    before = scratch[task.thread]
    count = len(before)
    width = outputs.shape[1]
    for row in rows_of(task):
        for first in range(0, width, SEGMENT):
            columns = range(0, min(SEGMENT, width - first), WIDTH)
            for stream in range(count):
                gate = splat(gates[row, count + stream])
                for at in columns:
                    store(load(streams, row, stream * width + first + at), before, stream, at)
                    store(gate * load(outputs, row, first + at), streams, row, stream * width + first + at)
            for stream in range(count):
                start = stream * width + first
                for source in range(count):
                    share = splat(gates[row, (2 + source) * count + stream])
                    for at in columns:
                        mixed = fma(share, load(before, source, at), load(streams, row, start + at))
                        store(mixed, streams, row, start + at)
