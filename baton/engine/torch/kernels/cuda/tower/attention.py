"""Attention of every patch to every other, with a running softmax, so that no score reaches memory.

A program takes some queries of one head, and reads all keys and values in blocks, from first to last.

A block's sides must be powers of two. So a head is read in two parts, its *front* and its *back*: a head of 72 as 64
and 16, where one part would take 128. A head of 64 has no back.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.cuda import limits

_LEAST_SIDE = 16  # that the tensor cores take


@triton.jit
def _part(
    starts: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Load `WIDTH` dimensions of the heads at `starts`, with zeros past their end and in rows that are not `live`."""
    dims = FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + dims, live[:, None] & (dims < HEAD_DIM), 0.0)


@triton.jit(do_not_specialize=["num_queries", "num_keys"])
def _attend_both_ways(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    num_queries: int,
    num_keys: int,
    scale: float,
    ROW_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Neighbouring programs have the same head, so that they share its keys in the L2 cache."""
    head = tl.program_id(1)
    rows = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)).to(tl.int64)
    live = rows < num_queries
    own_queries = queries + rows * ROW_STRIDE + head * HEAD_DIM
    query_front = _part(own_queries, live, 0, FRONT, HEAD_DIM)
    sums_front = tl.zeros((QUERIES, FRONT), tl.float32)
    if BACK > 0:
        query_back = _part(own_queries, live, FRONT, BACK, HEAD_DIM)
        sums_back = tl.zeros((QUERIES, BACK), tl.float32)
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)

    offsets = tl.arange(0, KEYS) * ROW_STRIDE + head * HEAD_DIM
    for start in range(0, num_keys, KEYS):
        exists = tl.arange(0, KEYS) < num_keys - start
        key_front = _part(keys + offsets, exists, 0, FRONT, HEAD_DIM)
        scores = tl.dot(query_front, tl.trans(key_front), input_precision="ieee")
        if BACK > 0:
            key_back = _part(keys + offsets, exists, FRONT, BACK, HEAD_DIM)
            scores = tl.dot(query_back, tl.trans(key_back), scores, input_precision="ieee")
        scores = tl.where(exists[None, :], scores * scale, -float("inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - top[:, None])
        decay = tl.exp2(peak - top)
        peak = top
        mass = mass * decay + tl.sum(weights, 1)
        rounded = weights.to(values.dtype.element_ty)
        value_front = _part(values + offsets, exists, 0, FRONT, HEAD_DIM)
        sums_front = tl.dot(rounded, value_front, sums_front * decay[:, None], input_precision="ieee")
        if BACK > 0:
            value_back = _part(values + offsets, exists, FRONT, BACK, HEAD_DIM)
            sums_back = tl.dot(rounded, value_back, sums_back * decay[:, None], input_precision="ieee")
        keys += KEYS * ROW_STRIDE
        values += KEYS * ROW_STRIDE

    targets = out + (rows[:, None] * tl.num_programs(1) + head) * HEAD_DIM
    front = tl.arange(0, FRONT)[None, :]
    tl.store(targets + front, sums_front / mass[:, None], live[:, None] & (front < HEAD_DIM))
    if BACK > 0:
        back = FRONT + tl.arange(0, BACK)[None, :]
        tl.store(targets + back, sums_back / mass[:, None], live[:, None] & (back < HEAD_DIM))


def _parts_of(head_dim: int) -> tuple[int, int]:
    """Return the widths of a head's front and back."""
    front = max(2 ** (head_dim.bit_length() - 1), _LEAST_SIDE)
    return front, max(triton.next_power_of_2(head_dim - front), _LEAST_SIDE) if head_dim > front else 0


def attend_both_ways(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    num_queries, num_heads, head_dim = queries.shape
    out = queries.new_empty(queries.shape)
    front, back = _parts_of(head_dim)
    is_float32 = queries.dtype == torch.float32  # without the tensor cores, the operands of a block lie in registers
    per_program = 32 if is_float32 else 128
    _attend_both_ways[(-(-num_queries // per_program), num_heads)](
        queries,
        keys,
        values,
        out,
        num_queries,
        len(keys),
        math.log2(math.e) * scale,
        ROW_STRIDE=keys.stride(0),
        HEAD_DIM=head_dim,
        FRONT=front,
        BACK=back,
        QUERIES=per_program,
        KEYS=32 if is_float32 else 64,
        num_warps=8,
        num_stages=3,
        maxnreg=255 if limits.lacks_registers(queries.device) else None,  # or ptxas spills to fit more programs
        enable_fp_fusion=False,
    )
    return out
