"""The indexer of sparse attention: it keeps a small key for each entry, scores them all, and chooses the best.

An entry stands for `stride` tokens, so the row at position p can choose among the first (p + 1) // stride. A row with
no more than its top k takes them all, and scores none.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.jit import inlined
from baton.engine.cpu.kernels.base.vector import WIDTH, fma, load, maximum, splat, store, total
from baton.engine.cpu.kernels.mixers.attention import PAGE, Layer, turned
from baton.engine.cpu.kernels.mixers.entries import RUN, Dots, entries_of, multiply_run, take_heads
from baton.engine.cpu.kernels.norms import inverse_rms
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of

DIGIT_BITS = 11  # three such digits cover a score, and the counts of one fit the first-level cache


class Indexing(NamedTuple):
    queries: np.ndarray  # [rows, heads * width], which are turned in place
    num_heads: int
    keys: np.ndarray  # [rows, width]
    size: int  # of a key without its padding
    is_real: np.ndarray  # [width]: 1, or 0 for padding
    gains: np.ndarray  # [width]
    bias: np.ndarray  # [width]
    eps: float
    angles: np.ndarray
    layer: Layer


class Choosing(NamedTuple):
    queries: np.ndarray  # [rows, heads * width], with zeros up to a multiple of WIDTH heads
    head_weights: np.ndarray  # [rows, heads], with the same zeros
    num_heads: int
    layer: Layer  # a page is [entries, width]
    stride: int
    every_entry: np.ndarray  # 0, 1, 2 and so on
    dots: Dots
    scores: np.ndarray  # [runs, rows, RUN], so that short sequences touch only its start
    counts: np.ndarray  # scratch: [threads, 2 ** DIGIT_BITS]
    chosen: np.ndarray  # the target: [rows, top k], in rising order. Places that a row cannot fill stay as they were


@phase_kernel
def index_and_cache(given: Any, batch: StepRows, task: Task) -> None:
    """Write each row's key to the cache, after a layer norm and the rotation. Turn its queries."""
    queries, num_heads, keys, size, is_real, gains, bias, eps, angles, layer = given[0]
    width = len(gains)
    half = width // 2
    for row in rows_of(task):
        sums = splat(0.0)
        for at in range(0, width, WIDTH):
            sums += load(keys, row, at)
        mean = splat(total(sums) / size)
        for at in range(0, width, WIDTH):
            store((load(keys, row, at) - mean) * load(is_real, at), keys, row, at)
        inverse = inverse_rms(keys, row, 0, width, size, eps)
        for at in range(0, width, WIDTH):
            store(load(keys, row, at) * inverse * load(gains, at) + load(bias, at), keys, row, at)
        position = batch.positions[row]
        page = layer.cache[batch.pages[batch.tables[layer.table, row] + position // PAGE], layer.number, 0, 0]
        for dim in range(0, half, WIDTH):
            x, y = turned(keys, row, 0, half, dim, angles[position])
            store(x, page, position % PAGE * width + dim)
            store(y, page, position % PAGE * width + dim + half)
            for first in range(0, num_heads * width, width):
                x, y = turned(queries, row, first, half, dim, angles[position])
                store(x, queries, row, first + dim)
                store(y, queries, row, first + dim + half)


@phase_kernel
def score_entries(given: Any, batch: StepRows, task: Task) -> None:
    """A task is one row, and a share of its runs. There are as many shares as threads, so one stream uses them all."""
    queries, head_weights, num_heads, layer, stride, every_entry, dots, scores, counts, chosen = given[0]
    share, row = divmod(task.number, task.size)
    num_entries = (batch.positions[row] + 1) // stride
    if num_entries <= chosen.shape[1]:
        return
    take_heads(dots, task.thread, queries[row], num_heads)
    source = entries_of(layer, batch, row)
    products = dots.products[task.thread]
    num_runs = -(-num_entries // RUN)
    for run in range(num_runs * share // len(counts), num_runs * (share + 1) // len(counts)):
        for slot in range(multiply_run(dots, task.thread, source, every_entry[run * RUN : num_entries], num_heads)):
            sums = splat(0.0)
            for head in range(0, num_heads, WIDTH):
                sums = fma(maximum(splat(0.0), load(products, slot, head)), load(head_weights, row, head), sums)
            scores[run, row, slot] = total(sums)


@inlined
def _ordered(bits: int) -> int:
    """Turn a float's bits into a number from 0 to 2 ** 32 that sorts as the float does. Both zeros get the same."""
    return 2**31 + (bits if bits >= 0 else -(bits & 0x7FFFFFFF))


@phase_kernel
def choose_entries(given: Any, batch: StepRows, task: Task) -> None:
    """A task is one row. It finds the lowest score that it takes, a digit at a time, and then lists the entries."""
    choosing = given[0]
    row = task.number
    chosen = choosing.chosen[row]
    num_entries = (batch.positions[row] + 1) // choosing.stride
    if num_entries <= len(chosen):
        for entry in range(num_entries):
            chosen[entry] = entry
        return
    bits = choosing.scores.view(np.int32)
    counts = choosing.counts[task.thread]
    lowest = 0  # its digits so far
    num_ties = len(chosen)  # how many of the entries whose scores start with those digits are taken
    for shift in (2 * DIGIT_BITS, DIGIT_BITS, 0):
        counts[:] = 0
        for first in range(0, num_entries, RUN):
            for each in bits[first // RUN, row, : num_entries - first]:
                digits = _ordered(each) >> shift
                if digits >> DIGIT_BITS == lowest:
                    counts[digits & (len(counts) - 1)] += 1
        digit = len(counts) - 1
        while counts[digit] < num_ties:
            num_ties -= counts[digit]
            digit -= 1
        lowest = lowest << DIGIT_BITS | digit
    place = 0
    for first in range(0, num_entries, RUN):
        for slot, each in enumerate(bits[first // RUN, row, : num_entries - first]):
            score = _ordered(each)
            if score > lowest or (score == lowest and num_ties > 0):
                chosen[place] = first + slot
                place += 1
                if score == lowest:
                    num_ties -= 1
