"""Matrix multiplication: some rows times one group of packed weights."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.formats import FORMATS, GROUP, Format, TileOperands
from baton.engine.cpu.kernels.jit import I64, Array, emitted, kernel
from baton.engine.cpu.kernels.squeeze import expand, first_patch
from baton.engine.cpu.kernels.tiles import PANEL, STRIP, Sums, each_height
from baton.engine.cpu.kernels.vector import WIDTH, shift, splat, store

_STRIP_BYTES = 2 * GROUP * STRIP  # of a group, once expanded
_EXPANDED_STRIPS = 4
EXPANDED_BYTES = _EXPANDED_STRIPS * _STRIP_BYTES


class Matrices(NamedTuple):
    packed: np.ndarray  # every matrix, in the order of use
    patches: np.ndarray  # empty unless they are squeezed


@emitted(types.int64)
def _tile_rows(b: ir.IRBuilder, weights: Array) -> ir.Value:
    return I64(FORMATS[weights.dtype].tile_rows)


def _num_panels(form: Format, height: int) -> int:
    """A low tile spans several panels, or it would wait on the latency of too few sums."""
    return max(p for p in (1, 2, 4) if p == 1 or (p * PANEL <= GROUP and p * height < form.tile_rows))


@emitted(types.int64)
def _tile(b: ir.IRBuilder, left: list[Any], right: list[Any], ahead: list[Any], result: list[Any]) -> ir.Value:
    """Add the product of some rows and as many panels as fit beside them. Returns how many that is."""
    inputs, strip, num_strips, row, num_rows = left
    weights, offset, panel = right
    out, out_row = result
    form = FORMATS[weights.dtype]
    first = inputs.at(strip, row)
    strip_bytes = b.mul(inputs.size(1), I64(form.input_width * np.dtype(form.input_dtype).itemsize))
    group = shift(b, weights.at(), offset)
    target = out.at(out_row, b.mul(panel, I64(PANEL)))
    prefetch = shift(b, ahead[0].at(), ahead[1]), ahead[2]
    for height in each_height(b, num_rows, form.tile_rows):
        count = _num_panels(form, height)
        sums = Sums(b, height, 2 * count)
        sums.load(target, GROUP)
        form.multiply(TileOperands(b, first, strip_bytes, num_strips, group, panel, count, height, *prefetch), sums)
        sums.store(target, GROUP)
    taken = I64(1)
    for height in range(1, form.tile_rows):
        taken = b.select(b.icmp_signed("==", num_rows, I64(height)), I64(_num_panels(form, height)), taken)
    return taken


@kernel
def multiply_group(
    inputs: np.ndarray, rows: Any, matrices: Matrices, phase: Any, group: int, ahead: int, scratch: Any
) -> None:
    """Multiply `rows` (first, count) by a group of the phase's matrix, into `scratch` (product, expanded weights).

    The weights at byte `ahead` are prefetched meanwhile, at an even pace over all the tiles.
    """
    first_row, num_rows = rows
    out, expanded = scratch
    packed, patches = matrices
    offset = phase.offset + group * phase.group_bytes
    num_strips = phase.num_strips
    squeezed = len(patches) > 0
    for row in range(num_rows):
        for at in range(0, GROUP, WIDTH):
            store(splat(0.0), out, row, at)
    num_passes = (num_rows + _tile_rows(packed) - 1) // _tile_rows(packed)
    num_shares = num_passes + squeezed  # expanding takes about as long as a pass of one row
    pace = ((192 if squeezed else 256) + num_shares - 1) // num_shares
    panel_share = phase.group_bytes / (num_strips * num_shares * (GROUP // PANEL))  # bytes, for one strip
    weights, start_byte, chunk = (expanded, 0, _EXPANDED_STRIPS) if squeezed else (packed, offset, num_strips)
    patch = first_patch(packed, offset)
    fetched = 0.0
    for strip in range(0, num_strips, chunk):
        count = min(chunk, num_strips - strip)
        start = 0
        if squeezed:
            span = (strip * _STRIP_BYTES, count * _STRIP_BYTES, ahead + int(fetched), pace)
            patch = expand(packed, offset, span, patches, patch, expanded)
            fetched += GROUP // PANEL * count * panel_share
        for index in range(num_passes):
            stop = num_rows * (index + 1) // num_passes
            panel = 0
            while panel < GROUP // PANEL:
                left = (inputs, strip, count, first_row + start, stop - start)
                taken = _tile(left, (weights, start_byte, panel), (packed, ahead + int(fetched), pace), (out, start))
                panel += taken
                fetched = fetched + taken * count * panel_share
            start = stop
