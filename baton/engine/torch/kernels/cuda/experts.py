"""The kernels around the experts' matmuls. Their grids follow from the number of rows, so a graph can hold them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.cuda.rows import softplus
from baton.engine.torch.kernels.cuda.sums import steps_of
from baton.engine.torch.kernels.interface import NO_EXPERT, Choices, Slices
from baton.models.architecture import Routing

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_LOWEST = tl.constexpr(-1e30)  # of a key that can still be chosen
_SLOTS_AT_ONCE = 1024
_COLUMNS = 1024


@triton.jit
def _best(keys: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the largest keys. Of equal ones, the first counts."""
    marked = ids < 0
    for _ in range(COUNT):
        marked |= ids == tl.argmax(tl.where(marked, -float("inf"), keys), 0, tie_break_left=True)
    return marked


@triton.jit
def _choose(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    table: tl.tensor,
    token_ids: tl.tensor,
    num_tokens: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: float,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, PADDED)
    real = ids < EXPERTS
    keys = tl.load(logits + row * EXPERTS + ids, real, -float("inf"))
    if SCORING == "sigmoid":
        scores = 1 / (1 + tl.exp(-keys))
        keys = scores
    elif SCORING == "sqrt_softplus":
        scores = tl.sqrt(softplus(keys))
        keys = scores
    else:
        scores = tl.exp(keys - tl.max(keys))
        scores = scores / tl.sum(scores)
    if choice_bias is not None:
        keys += tl.load(choice_bias + ids, real, 0.0)
    keys = tl.where(real, tl.where(keys > _LOWEST, keys, _LOWEST), -float("inf"))  # a row of NaNs gets experts too
    if TOP_GROUPS < GROUPS:
        groups = ids // (EXPERTS // GROUPS)
        group_keys = tl.full((PADDED,), -float("inf"), tl.float32)
        for group in range(GROUPS):
            best_two = _best(tl.where(groups == group, keys, -float("inf")), ids, 2)
            group_keys = tl.where(ids == group, tl.sum(tl.where(best_two, keys, 0.0)), group_keys)
        kept = tl.gather(_best(group_keys, ids, TOP_GROUPS).to(tl.int32), groups, 0)
        keys = tl.where(kept > 0, keys, -float("inf"))
    if table is None:
        chosen = _best(keys, ids, TOP_K)
    else:  # from here on, a lane stands for a place in the table's row
        chosen = ids < TOP_K
        ids = tl.load(table + tl.load(token_ids + row) * TOP_K + ids, chosen, 0)
        scores = tl.gather(scores, ids, 0)
    if NORMALIZED:
        scores = scores / (tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20)
    slots = row * TOP_K + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(experts + slots, tl.where(row >= tl.load(num_tokens), _NO_EXPERT, ids), chosen)
    tl.store(weights + slots, scores * scale, chosen)


@triton.jit(do_not_specialize=["num_rows", "most_slots", "first_expert"])
def _list_slots(
    experts: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    num_rows: int,
    most_slots: int,
    first_expert: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    count = 0
    for start in range(0, num_rows * TOP_K, BLOCK):
        at = start + tl.arange(0, BLOCK)
        own = (tl.load(experts + at, at < num_rows * TOP_K, _NO_EXPERT) == first_expert + expert).to(tl.int32)
        tl.store(slots + expert * most_slots + count + tl.cumsum(own, 0) - 1, at, own > 0)
        count += tl.sum(own)
    tl.store(counts + expert, count)


def choose(
    logits: Tensor, routing: Routing, choice_bias: Tensor | None, batch: Batch, own: range, table: Tensor | None = None
) -> Choices:
    num_rows, num_experts = logits.shape
    most_slots = num_rows if table is None else num_rows * routing.top_k  # a table may name an expert twice
    choices = Choices(
        experts=logits.new_empty(num_rows, routing.top_k, dtype=torch.int32),
        weights=logits.new_empty(num_rows, routing.top_k),
        slots=logits.new_empty(len(own), most_slots, dtype=torch.int32),
        counts=logits.new_empty(len(own), dtype=torch.int32),
        num_experts=num_experts,
    )
    _choose[(num_rows,)](
        logits,
        choice_bias,
        table,
        None if table is None else batch.token_ids,
        batch.num_tokens,
        choices.experts,
        choices.weights,
        float(routing.scale),
        EXPERTS=num_experts,
        PADDED=max(triton.next_power_of_2(num_experts), 32),
        TOP_K=routing.top_k,
        SCORING=routing.scoring,
        NORMALIZED=routing.normalized,
        GROUPS=routing.num_groups,
        TOP_GROUPS=routing.top_groups,
        num_warps=1,
    )
    if own:
        _list_slots[(len(own),)](
            choices.experts,
            choices.slots,
            choices.counts,
            num_rows,
            most_slots,
            own.start,
            routing.top_k,
            _SLOTS_AT_ONCE,
        )
    return choices


@triton.jit
def _sum_slices(terms: tl.tuple, ids: tl.tuple, edges: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Add the terms whose experts lie in each of some slices, and then those slices by the tree."""
    if COUNT % 2 == 0:
        total = _sum_slices(terms, ids, edges, COUNT // 2) + _sum_slices(terms, ids, edges + COUNT // 2, COUNT // 2)
    elif COUNT > 1:
        total = _sum_slices(terms, ids, edges, 1)
        for index in tl.static_range(1, COUNT):
            total += _sum_slices(terms, ids, edges + index, 1)
    else:
        first, stop = tl.load(edges), tl.load(edges + 1)
        total = tl.zeros_like(terms[0])
        for place in tl.static_range(len(terms)):
            total = tl.where((first <= ids[place]) & (ids[place] < stop), total + terms[place], total)
    return total


@triton.jit(do_not_specialize=["addend_step", "row_step"])
def _combine(
    outputs: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    edges: tl.tensor,
    out: tl.tensor,
    addend_step: int,
    row_step: int,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    SLICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program has some columns of one row of one addend, which is `SLICES` slices."""
    row, addend = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < SIZE
    edges += addend * SLICES
    first, stop = tl.load(edges), tl.load(edges + SLICES)
    terms: tl.tuple = ()
    ids: tl.tuple = ()
    for place in tl.static_range(TOP_K):
        slot = row * TOP_K + place
        expert = tl.load(experts + slot)
        written = inside & (first <= expert) & (expert < stop)  # neither padding nor another rank's
        terms += (tl.load(outputs + slot * SIZE + columns, written, 0.0).to(tl.float32) * tl.load(weights + slot),)
        ids += (expert,)
    total = _sum_slices(terms, ids, edges, SLICES)
    tl.store(out + (addend * addend_step + row * row_step) * SIZE + columns, total, inside)


def combine(outputs: Tensor, choices: Choices, slices: Slices, out: Tensor | None = None) -> Tensor:
    num_rows, top_k = choices.experts.shape
    size = outputs.shape[1]
    if out is None:
        out = outputs.new_empty(1, num_rows, size, dtype=torch.float32)
    _combine[(num_rows, -(-size // _COLUMNS), len(out))](
        outputs,
        choices.experts,
        choices.weights,
        slices.edges,
        out,
        *steps_of(out),
        SIZE=size,
        TOP_K=top_k,
        SLICES=slices.size // len(out),
        COLUMNS=_COLUMNS,
        enable_fp_fusion=False,
    )
    return out
