"""The phases around the experts' matmuls: choose, sort, gather and combine.

A row has a slot for each of its experts. Slots are sorted by expert, so that each expert's weights are read once.
Every rank makes all choices, but has only some of the experts. The others' choices get `NO_SLOT`.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from baton.engine.cpu.kernels.base.jit import call, emitted, kernel
from baton.engine.cpu.kernels.base.vector import (
    FLOATS,
    WIDTH,
    exp,
    largest,
    load,
    maximum,
    sigmoid,
    softplus,
    splat,
    store,
    total,
    vector,
)
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of
from baton.engine.cpu.kernels.sums import carry, path_of

NO_SLOT = -1
SCORINGS = "softmax", "sigmoid", "sqrt_softplus"
_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = range(len(SCORINGS))
_LOWEST = -1e30  # of a key that can still be chosen


class Choices(NamedTuple):
    """Each is [rows, top k], in the order of the experts' ids."""

    experts: np.ndarray
    weights: np.ndarray
    slots: np.ndarray


class Choosing(NamedTuple):
    logits: np.ndarray  # [rows, padded experts], padded with -inf
    keys: np.ndarray  # [threads, 2, padded experts]: each expert's, and each group's
    num_experts: int
    scoring: int  # its place in `SCORINGS`
    choice_bias: np.ndarray  # [padded experts]
    num_groups: int
    top_groups: int
    table: np.ndarray  # [token ids, top k] in the order of the experts' ids, or empty
    token_ids: np.ndarray  # [rows], if there is a table
    normalized: int
    scale: float
    choices: Choices


class Sorting(NamedTuple):
    choices: Choices
    first_expert: int  # the rank's
    ends: np.ndarray  # [its experts], scratch
    used: np.ndarray  # [experts, (expert among the rank's, first slot, slots)]
    rows_count: int  # places in the step's counts
    used_count: int


class Moving(NamedTuple):
    choices: Choices
    source: np.ndarray
    target: np.ndarray


class Combining(NamedTuple):
    choices: Choices
    source: np.ndarray  # by slot
    edges: np.ndarray  # of the slices, as ids of experts
    tree: np.ndarray  # [threads, LEVELS, width]
    accumulates: int  # if so, the sum is added to the target. Otherwise it replaces it
    target: np.ndarray


class Gating(NamedTuple):
    gates: np.ndarray
    scale: float
    source: np.ndarray
    target: np.ndarray


@kernel
def _best(keys: np.ndarray, first: int, stop: int, skipped: int) -> int:
    best = first + (first == skipped)
    for index in range(best + 1, stop):
        if keys[index] > keys[best] and index != skipped:
            best = index
    return best


@emitted(vector)
def _sqrt(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(b, "llvm.sqrt.v16f32", FLOATS, x)


@kernel
def _score(task: Choosing, row: int, keys: np.ndarray) -> Any:
    """Turn a row's logits into scores, and fill in the keys to choose by. Returns what a score is a share of."""
    logits = task.logits
    peaks = splat(-np.inf)
    for at in range(0, len(keys), WIDTH):
        peaks = maximum(load(logits, row, at), peaks)
    peak = splat(largest(peaks))
    sums = splat(0.0)
    for at in range(0, len(keys), WIDTH):
        logit = load(logits, row, at)
        if task.scoring == _SOFTMAX:
            score = exp(logit - peak)
            key = logit
        else:
            score = sigmoid(logit) if task.scoring == _SIGMOID else _sqrt(softplus(logit))
            key = score + load(task.choice_bias, at)
        store(maximum(key, splat(_LOWEST)), keys, at)  # a row of NaNs gets experts too
        store(score, logits, row, at)
        sums += score
    return total(sums) if task.scoring == _SOFTMAX else np.float32(1)


@kernel
def _drop_groups(task: Choosing, keys: np.ndarray, group_keys: np.ndarray) -> None:
    size = task.num_experts // task.num_groups
    for group in range(task.num_groups):
        best = _best(keys, group * size, (group + 1) * size, -1)
        group_keys[group] = keys[best] + keys[_best(keys, group * size, (group + 1) * size, best)]
    for _ in range(task.top_groups):
        group_keys[_best(group_keys, 0, task.num_groups, -1)] = -np.inf
    for expert in range(task.num_experts):
        if group_keys[expert // size] > -np.inf:
            keys[expert] = -np.inf


@kernel
def _take_best(keys: np.ndarray, num_experts: int, experts: np.ndarray) -> None:
    """Fill a row's `experts` with those of the largest keys, in the order of their ids."""
    for turn in range(len(experts)):
        place = turn
        best = _best(keys, 0, num_experts, -1)
        keys[best] = -np.inf
        while place and experts[place - 1] > best:
            experts[place] = experts[place - 1]
            place -= 1
        experts[place] = best


@phase_kernel
def choose(given: Any, batch: StepRows, task: Task) -> None:
    choosing = given[0]
    experts, weights, _ = choosing.choices
    keys = choosing.keys[task.thread, 0]
    top_k = experts.shape[1]
    for row in rows_of(task):
        whole = _score(choosing, row, keys)
        if choosing.top_groups < choosing.num_groups:
            _drop_groups(choosing, keys, choosing.keys[task.thread, 1])
        if len(choosing.table):
            for place in range(top_k):
                experts[row, place] = choosing.table[choosing.token_ids[row], place]
        else:
            _take_best(keys, choosing.num_experts, experts[row])
        if choosing.normalized:
            whole = np.float32(1e-20)
            for place in range(top_k):
                whole += choosing.logits[row, experts[row, place]]
        for place in range(top_k):
            weights[row, place] = choosing.logits[row, experts[row, place]] / whole * choosing.scale


@phase_kernel
def sort(given: Any, batch: StepRows, task: Task) -> None:
    """One task gives out all slots, and lists the experts that have any."""
    (experts, _, slots), first_expert, ends, used, rows_count, used_count = given[0]
    num_rows = batch.counts[rows_count]
    for expert in range(len(ends)):
        ends[expert] = 0
    for row in range(num_rows):
        for expert in experts[row]:
            if 0 <= expert - first_expert < len(ends):
                ends[expert - first_expert] += 1
    num_used = num_slots = 0
    for expert in range(len(ends)):
        count = ends[expert]
        if count:
            used[num_used, 0] = expert
            used[num_used, 1] = num_slots
            used[num_used, 2] = count
            num_used += 1
        ends[expert] = num_slots
        num_slots += count
    for row in range(num_rows):
        for place, expert in enumerate(experts[row]):
            slots[row, place] = NO_SLOT
            if 0 <= expert - first_expert < len(ends):
                slots[row, place] = ends[expert - first_expert]
                ends[expert - first_expert] += 1
    batch.counts[used_count] = num_used


@phase_kernel
def gather(given: Any, batch: StepRows, task: Task) -> None:
    """Copy each row's strips, seen as words, to its slots."""
    choices, source, target = given[0]
    for strip in range(len(source)):
        for row in rows_of(task):
            for slot in choices.slots[row]:
                if slot == NO_SLOT:
                    continue
                for word in range(source.shape[2]):
                    target[strip, np.uint64(slot), np.uint64(word)] = source[strip, row, np.uint64(word)]


@phase_kernel
def combine(given: Any, batch: StepRows, task: Task) -> None:
    """Sum the weighted outputs in a row's slots, slice by slice."""
    (experts, weights, slots), source, edges, trees, accumulates, target = given[0]
    tree = trees[task.thread]
    num_slices = len(edges) - 1
    for row in rows_of(task):
        stop = 0
        for index in range(num_slices):
            while stop < slots.shape[1] and experts[row, stop] < edges[index]:
                stop += 1
            first = stop
            while stop < slots.shape[1] and experts[row, stop] < edges[index + 1]:
                stop += 1
            path = path_of(index, num_slices)
            for at in range(0, target.shape[1], WIDTH):
                sums = splat(0.0)
                for place in range(first, stop):
                    sums += load(source, slots[row, place], at) * splat(weights[row, place])
                sums = carry(sums, path, tree, at)
                if index == num_slices - 1:
                    store(load(target, row, at) + sums if accumulates else sums, target, row, at)


@phase_kernel
def add_gated(given: Any, batch: StepRows, task: Task) -> None:
    """Add a shared expert's output to the target, weighted by the sigmoid of the row's first gate."""
    gates, scale, source, target = given[0]
    for row in rows_of(task):
        weight = sigmoid(splat(gates[row, 0])) * splat(scale)
        for at in range(0, target.shape[1], WIDTH):
            store(load(target, row, at) + load(source, row, at) * weight, target, row, at)


@phase_kernel
def list_choices(given: Any, batch: StepRows, task: Task) -> None:
    """Copy the experts' ids to the target, as floats."""
    experts, target = given[0]
    for row in rows_of(task):
        for place in range(experts.shape[1]):
            target[row, place] = experts[row, place]


@phase_kernel
def scale_weights(given: Any, batch: StepRows, task: Task) -> None:
    """Multiply each chosen expert's weight by that expert's own scale."""
    choices, scales = given[0]
    for row in rows_of(task):
        for place in range(choices.experts.shape[1]):
            choices.weights[row, place] *= scales[choices.experts[row, place]]
