"""One forward pass of the whole model, as one compiled call.

A model is a table of phases, and a phase is a number of independent tasks. Each thread works
through its own range of a phase's tasks, then takes what is left of the others' ranges. A phase
ends when its tasks are done, not when all threads arrive, so a thread may join late, lose its core
or leave between two tasks.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.attention import PAGE, attend, rotate_and_cache
from baton.engine.cpu.kernels.formats import GROUP, put_inputs
from baton.engine.cpu.kernels.jit import entry, inlined, kernel
from baton.engine.cpu.kernels.matmul import Matrices, multiply_group
from baton.engine.cpu.kernels.threads import compiled_fair_share, fetch_add, peek, wait_until
from baton.engine.cpu.kernels.tiles import STRIP
from baton.engine.cpu.kernels.vector import WIDTH, exp, keep_first, load, splat, store, total

# Kinds of phase. From QKV on they are matmuls, named for what becomes of the product.
NORM, ROTATE, ATTEND, QKV, ADD_ATTENTION, GATE, ADD_MLP, LOGITS = range(8)

PHASE = np.dtype(
    [
        ("kind", np.int64),
        ("index", np.int64),  # the layer; for NORM, the row of `norms`
        ("outputs_only", np.int64),  # past the last layer's cache write, other rows are not needed
        ("window", np.int64),  # for ATTEND, how many positions a token sees
        ("offset", np.int64),  # of the packed matrix, in bytes
        ("group_bytes", np.int64),
        ("num_groups", np.int64),
        ("num_strips", np.int64),
        ("next_matmul", np.int64),  # the phase to prefetch for
    ]
)

ROW_BLOCK = 96  # rows of a matmul task: their inputs stay in the second-level cache
_ROWS_PER_TASK = PAGE
_FETCH_AHEAD_BYTES = 384 * 1024  # well within a second-level cache


class Model(NamedTuple):
    phases: np.ndarray  # [phases] of PHASE
    matrices: Matrices
    norms: np.ndarray  # [2 * layers + 1, hidden]
    biases: np.ndarray  # [layers or none, (heads + 2 * kv heads) * head_dim]
    head_norms: np.ndarray  # [layers or none, 2 * head_dim]: for queries, then for keys
    angles: np.ndarray  # [positions, 2, head_dim / 2]
    cache: np.ndarray
    num_heads: int
    head_dim: int  # without padding
    hidden_size: int  # without padding
    vocab_size: int  # without padding
    norm_eps: float
    query_scale: float


class StepRows(NamedTuple):
    """The rows of a step. Those that need logits come first, and so do their spans."""

    positions: np.ndarray  # [rows]
    tables: np.ndarray  # [rows]: where each row's sequence starts in `pages`
    pages: np.ndarray
    spans: np.ndarray  # [spans, (first row, rows)]: consecutive tokens that attend together
    num_output_rows: int
    num_output_spans: int


class Buffers(NamedTuple):
    hidden: np.ndarray  # [rows, hidden]: the residual stream
    qkv: np.ndarray  # [rows, (heads + 2 * kv heads) * head_dim]
    inputs: np.ndarray  # in strips: normed rows, or attention's output
    gated: np.ndarray  # in strips
    logits: np.ndarray  # [output rows, vocabulary], padded with -inf


class Scratch(NamedTuple):
    """One thread's own memory."""

    matmul: tuple[np.ndarray, np.ndarray]  # the product [ROW_BLOCK, GROUP], and expanded weights
    attention: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class Team(NamedTuple):
    taken: np.ndarray  # [threads, phases]: tasks taken from each thread's range
    done: np.ndarray  # [1]: tasks finished, over all phases
    busy: np.ndarray  # [workers of this machine], in shared memory
    worker: int
    num_cores: int


@kernel
def _normalize(hidden: np.ndarray, row: int, gains: np.ndarray, index: int, size: int, eps: float, out: Any) -> None:
    squares = splat(0.0)
    for at in range(0, hidden.shape[1], WIDTH):
        x = load(hidden, row, at)
        squares += x * x
    scale = splat(1 / np.sqrt(total(squares) / size + eps))
    for at in range(0, hidden.shape[1], STRIP):
        low = load(hidden, row, at) * scale * load(gains, index, at)
        high = load(hidden, row, at + WIDTH) * scale * load(gains, index, at + WIDTH)
        put_inputs(low, high, out, at // STRIP, row)


@kernel
def _adjust_heads(qkv: np.ndarray, row: int, model: Model, layer: int) -> None:
    """Add the biases and normalize each head of queries and keys, in the families that do."""
    for at in range(0, model.biases.shape[1], WIDTH):
        store(load(qkv, row, at) + load(model.biases, layer, at), qkv, row, at)
    size = model.head_norms.shape[1] // 2
    for head in range(model.num_heads + model.cache.shape[2] if size else 0):
        first = head * size
        gains = size * (head >= model.num_heads)
        squares = splat(0.0)
        for at in range(first, first + size, WIDTH):
            squares += load(qkv, row, at) * load(qkv, row, at)
        scale = splat(1 / np.sqrt(total(squares) / model.head_dim + model.norm_eps))
        for at in range(0, size, WIDTH):
            store(load(qkv, row, first + at) * scale * load(model.head_norms, layer, gains + at), qkv, row, first + at)


@kernel
def _deliver(kind: int, product: np.ndarray, first_row: int, num_rows: int, group: int, vocab: int, to: Any) -> None:
    """Put a group's product where its phase wants it."""
    for index in range(num_rows):
        row = first_row + index
        if kind == GATE:  # a group is a strip of gates, then their strip of ups
            zero = splat(0.0)
            one = splat(1.0)
            low, high = load(product, index, 0), load(product, index, WIDTH)
            low = low / (one + exp(zero - low)) * load(product, index, STRIP)
            high = high / (one + exp(zero - high)) * load(product, index, STRIP + WIDTH)
            put_inputs(low, high, to.gated, group, row)
            continue
        for at in range(0, GROUP, WIDTH):
            value = load(product, index, at)
            column = group * GROUP + at
            if kind == QKV:
                store(value, to.qkv, row, column)
            elif kind == LOGITS:
                store(keep_first(value, vocab - column, -np.inf), to.logits, row, column)
            else:
                store(load(to.hidden, row, column) + value, to.hidden, row, column)


@kernel
def _count(phase: Any, batch: StepRows, num_kv_heads: int) -> tuple[int, int]:
    """A phase's rows (for ATTEND, its spans) and its tasks."""
    if phase.kind == ATTEND:
        num_spans = batch.num_output_spans if phase.outputs_only else len(batch.spans)
        return num_spans, num_spans * num_kv_heads
    num_rows = batch.num_output_rows if phase.outputs_only else len(batch.positions)
    if phase.kind >= QKV:
        return num_rows, (num_rows + ROW_BLOCK - 1) // ROW_BLOCK * phase.num_groups
    return num_rows, (num_rows + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK


@entry
def run_step(model: Model, batch: StepRows, buffers: Buffers, team: Team, scratch: Scratch, thread: int) -> None:
    """Work on the step as `thread`. It is complete when thread 0 returns."""
    num_threads = len(team.taken)
    num_kv_heads = model.cache.shape[2]
    num_before = 0
    fetched = fetch_stop = 0  # in the weights of this thread's next matmul tasks
    for number in range(len(model.phases)):
        phase = model.phases[number]
        size, num_tasks = _count(phase, batch, num_kv_heads)
        following = model.phases[phase.next_matmul]
        own_first = _count(following, batch, num_kv_heads)[1] * thread // num_threads % following.num_groups
        next_phase_offset = following.offset + own_first * following.group_bytes
        fetched = wait_until(team.done, num_before, model.matrices.packed, fetched, fetch_stop)
        if thread > 0 and thread >= compiled_fair_share(team.busy, team.worker, team.num_cores):
            return
        num_done = 0
        for turn in range(num_threads):
            owner = (thread + turn) % num_threads
            first, stop = num_tasks * owner // num_threads, num_tasks * (owner + 1) // num_threads
            while first + peek(team.taken, owner, number) < stop:
                task = first + fetch_add(1, team.taken, owner, number)
                if task >= stop:
                    break
                if phase.kind >= QKV:
                    ahead = phase.offset + (task + 1) % phase.num_groups * phase.group_bytes
                    ahead = ahead if task + 1 < stop else next_phase_offset
                    _run_matmul(phase, model, buffers, scratch, task, size, ahead)
                elif phase.kind == ATTEND:
                    row = batch.spans[task % size, 0]
                    num_rows = batch.spans[task % size, 1]
                    head = (model.cache, batch.pages, batch.tables[row], phase.index, task // size)
                    sharing = model.num_heads // num_kv_heads
                    span = (row, num_rows, batch.positions[row])
                    attend(head, buffers.qkv, span, phase.window, sharing, scratch.attention, buffers.inputs)
                else:
                    _run_rows(phase, model, batch, buffers, task * _ROWS_PER_TASK, size)
                num_done += 1
        if num_done:
            fetch_add(num_done, team.done, 0)
        num_before += num_tasks
        if phase.kind >= QKV:
            fetched = next_phase_offset + phase.group_bytes
            fetch_stop = next_phase_offset + _FETCH_AHEAD_BYTES
    if thread == 0:
        wait_until(team.done, num_before, model.matrices.packed, 0, 0)


@inlined
def _run_matmul(phase: Any, model: Model, buffers: Buffers, scratch: Scratch, task: int, size: int, ahead: int) -> None:
    num_blocks = (size + ROW_BLOCK - 1) // ROW_BLOCK
    block = task // phase.num_groups
    group = task % phase.num_groups
    row = size * block // num_blocks
    num_rows = size * (block + 1) // num_blocks - row
    inputs = buffers.gated if phase.kind == ADD_MLP else buffers.inputs
    multiply_group(inputs, (row, num_rows), model.matrices, phase, group, ahead, scratch.matmul)
    _deliver(phase.kind, scratch.matmul[0], row, num_rows, group, model.vocab_size, buffers)


@kernel
def _run_rows(phase: Any, model: Model, batch: StepRows, buffers: Buffers, first_row: int, num_rows: int) -> None:
    for row in range(first_row, min(first_row + _ROWS_PER_TASK, num_rows)):
        if phase.kind == NORM:
            _normalize(buffers.hidden, row, model.norms, phase.index, model.hidden_size, model.norm_eps, buffers.inputs)
        else:
            _adjust_heads(buffers.qkv, row, model, phase.index)
            position = batch.positions[row]
            where = (model.cache, batch.pages[batch.tables[row] + position // PAGE], phase.index)
            rotate_and_cache(buffers.qkv, row, model.angles, position, model.num_heads, model.query_scale, where)
