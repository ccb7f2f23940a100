"""The tree that adds the slices of a sum, as `tree_sum` defines it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.interface import Parts

_COLUMNS = 1024
# Steps count rows of a tensor, and not its values. So a kernel lays a row over its threads in one way, wherever the
# addends lie, and a norm adds that row's squares in one order.
STEPS = ["addend_step", "row_step", "shared_step", "shared_row_step"]


@triton.jit
def _tree(first: tl.tensor, stride: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    if COUNT % 2 == 0:
        total = _tree(first, stride, inside, COUNT // 2)
        total += _tree(first + COUNT // 2 * stride, stride, inside, COUNT // 2)
    else:
        total = tl.load(first, inside, 0.0).to(tl.float32)
        for index in tl.static_range(1, COUNT):
            total += tl.load(first + index * stride, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def sum_of_parts(
    values: tl.tensor,
    shared: tl.tensor,
    shared_gates: tl.tensor,
    addend_step: tl.tensor,
    row_step: tl.tensor,
    shared_step: tl.tensor,
    shared_row_step: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
    ADDENDS: tl.constexpr,
    SHARED_ADDENDS: tl.constexpr,
) -> tl.tensor:
    """Return some columns of one row of the sum. Its caller must be compiled without fused multiply-adds."""
    inside = columns < SIZE
    total = _tree(values + row * row_step * SIZE + columns, addend_step.to(tl.int64) * SIZE, inside, ADDENDS)
    if shared is not None:
        first = shared + row * shared_row_step * SIZE + columns
        other = _tree(first, shared_step.to(tl.int64) * SIZE, inside, SHARED_ADDENDS)
        if shared_gates is not None:
            other *= 1 / (1 + tl.exp(-tl.load(shared_gates + row)))
        total += other
    return total


@triton.jit(do_not_specialize=[*STEPS, "out_row_step"])
def _add_up(
    out: tl.tensor,
    out_row_step: int,
    values: tl.tensor,
    shared: tl.tensor,
    shared_gates: tl.tensor,
    addend_step: int,
    row_step: int,
    shared_step: int,
    shared_row_step: int,
    SIZE: tl.constexpr,
    ADDENDS: tl.constexpr,
    SHARED_ADDENDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = sum_of_parts(
        values,
        shared,
        shared_gates,
        addend_step,
        row_step,
        shared_step,
        shared_row_step,
        row,
        columns,
        SIZE,
        ADDENDS,
        SHARED_ADDENDS,
    )
    tl.store(out + row * out_row_step * SIZE + columns, total, columns < SIZE)


def add_up(parts: Parts, out: Tensor | None = None) -> Tensor:
    _, num_rows, size = parts.values.shape
    if out is None:
        out = parts.values.new_empty(num_rows, size, dtype=torch.float32)
    _add_up[(num_rows, -(-size // _COLUMNS))](
        out, out.stride(0) // size, **arguments_of(parts), COLUMNS=_COLUMNS, enable_fp_fusion=False
    )
    return out


def steps_of(addends: Tensor) -> tuple[int, int]:
    """Return how many rows lie between two addends of [addends, rows, size], and between two rows of one addend."""
    return addends.stride(0) // addends.shape[2], addends.stride(1) // addends.shape[2]


def arguments_of(parts: Parts) -> dict[str, Any]:
    """Return what a kernel passes on to `sum_of_parts`."""
    steps = *steps_of(parts.values), *((0, 0) if parts.shared is None else steps_of(parts.shared))
    return {
        "values": parts.values,
        "shared": parts.shared,
        "shared_gates": parts.shared_gates,
        **dict(zip(STEPS, steps, strict=True)),
        "SIZE": parts.values.shape[2],
        "ADDENDS": len(parts.values),
        "SHARED_ADDENDS": 0 if parts.shared is None else len(parts.shared),
    }
