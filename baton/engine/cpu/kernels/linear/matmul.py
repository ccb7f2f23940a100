"""Matrix multiplication. A task is some rows times one group of packed weights.

It sums each slice of the depth from zero, and adds the slices by their tree. Most matrices have one slice.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import I64, Array, emitted, inlined, kernel
from baton.engine.cpu.kernels.base.tiles import LINE_BYTES, PANEL, STRIP, Sums, each_height
from baton.engine.cpu.kernels.base.vector import (
    WIDTH,
    exp,
    fma,
    keep_first,
    load,
    maximum,
    minimum,
    pointer_to,
    prefetch_line,
    shift,
    splat,
    store,
    vector,
)
from baton.engine.cpu.kernels.linear.formats import GROUP, Format, TileOperands, TileScales, read_scales
from baton.engine.cpu.kernels.linear.inputs import put_inputs
from baton.engine.cpu.kernels.linear.lora import NO_SITE, widen
from baton.engine.cpu.kernels.linear.quantized import FORMATS
from baton.engine.cpu.kernels.linear.squeeze import expand, first_patch
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of
from baton.engine.cpu.kernels.sums import carry, path_of

_STRIP_BYTES = 2 * GROUP * STRIP  # of a group, once expanded
_SQUEEZED_STRIP_BYTES = _STRIP_BYTES * 3 // 4
_SQUEEZED_PACE = 256 * 3 // 4
_PANELS = GROUP // PANEL
_EXPANDED_STRIPS = 4
EXPANDED_BYTES = _EXPANDED_STRIPS * _STRIP_BYTES
# How far ahead weights are prefetched that are read only once. It is one turn of expanding, and fits the first cache.
_LEAD_BYTES = _EXPANDED_STRIPS * _SQUEEZED_STRIP_BYTES
ROW_BLOCK = 96  # rows that are multiplied together: their inputs stay in the second-level cache

STORE, ADD, GATE, SQUARE, GELU = range(5)
ACTIVATIONS = GATE, SQUARE, GELU  # of MLPs. Their target is the next matmul's inputs


class Packed(NamedTuple):
    data: np.ndarray  # its dtype tells the format
    patches: np.ndarray  # empty unless it is squeezed
    num_groups: int  # of each expert
    group_bytes: int
    edges: np.ndarray  # of the slices, in strips


class Scales(NamedTuple):
    """Of a quantized matrix that takes floats. The first two view the packed data, from the first group's on."""

    scales: np.ndarray
    zeros: np.ndarray  # empty if all are `zero`
    zero: float
    edges: np.ndarray  # of the runs of strips that share a scale. None crosses the edge of a slice
    first_runs: np.ndarray  # [slices + 1]
    factors: np.ndarray  # the format's


class StripScales(NamedTuple):
    """Of a quantized matrix whose tiles apply the scales, as all do that take int8. The views are as in `Scales`."""

    scales: np.ndarray
    zeros: np.ndarray | None
    runs: np.ndarray  # [strips]: the run that each is in; or [strips, STRIP], if each column has its own


class _ScalesAt(NamedTuple):
    """Where a tile is among a matrix's `StripScales`, if that has any."""

    matrix: StripScales | None
    strip: int
    group_offset: int  # in bytes
    ahead_bytes: int  # from this group to the next one that the thread needs


class How(NamedTuple):
    """What becomes of a product."""

    kind: int
    scale: float = 1.0  # for ADD
    num_real: int = 2**30  # for STORE: the features past these get -inf
    linear: float = 1.0  # for GATE, as in `Activation`. A group is a strip of gates, then their strip of ups
    cubic: float = 0.0
    limit: float = np.inf
    up_offset: float = 0.0
    uses_erf: int = 0  # for GATE and GELU: the exact GELU takes the place of `linear` and `cubic`
    num_heads: int = 1  # each has an equal share of the groups, and its own strips of the inputs; only without scales
    first_column: int = 0  # of the target, where several ranks fill one


class Product(NamedTuple):
    inputs: np.ndarray  # in strips
    totals: np.ndarray  # of their runs, if there are `scales`
    packed: Packed
    scales: Scales | None
    strip_scales: StripScales | None
    bias: np.ndarray  # may be empty
    used: np.ndarray  # [experts, (expert, first row, rows)]; empty without experts
    how: How
    rows: np.ndarray  # the target of STORE and ADD
    strips: np.ndarray  # the target of the activations
    products: np.ndarray  # [threads, 2, ROW_BLOCK, GROUP]
    expanded: np.ndarray  # [threads, ...]
    tree: np.ndarray  # [threads, LEVELS, ROW_BLOCK * GROUP]
    site: int  # for adapters
    narrowed: np.ndarray
    # How many strips ahead inputs in bfloat16 are prefetched. With None, the kernel is compiled without that code,
    # which slows a decoding step by about 2% even where it does not run.
    input_lead: int | None


class Gathering(NamedTuple):
    """What turns the products of a mixed matrix's parts into the matrix's own."""

    products: np.ndarray  # [rows, the features of all parts]
    per_row: int  # rows of products for each of the step's
    places: np.ndarray  # of each feature among those
    scratch: np.ndarray  # [threads, 1, GROUP]
    how: How
    rows: np.ndarray  # the targets are as in `Product`
    strips: np.ndarray


@emitted(types.int64)
def _tile_rows(b: ir.IRBuilder, weights: Array) -> ir.Value:
    return I64(FORMATS[weights.dtype].tile_rows)


@emitted(types.int64)
def _strip_bytes(b: ir.IRBuilder, weights: Array) -> ir.Value:
    return I64(FORMATS[weights.dtype].strip_bytes)


@emitted(types.int64)
def _scale_bytes(b: ir.IRBuilder, weights: Array) -> ir.Value:
    return I64(GROUP * FORMATS[weights.dtype].scale_bytes)


@emitted(types.int64)
def _is_squeezable(b: ir.IRBuilder, weights: Array) -> ir.Value:
    return I64(int(FORMATS[weights.dtype].squeezable))


@emitted(vector)
def _load_scales(b: ir.IRBuilder, scales: Array, index: ir.Value) -> ir.Value:
    return read_scales(b, scales.at(index), scales.dtype, WIDTH)


@emitted(types.void)
def _prefetch(b: ir.IRBuilder, address: ir.Value) -> None:
    prefetch_line(b, pointer_to(b, address))


def _num_panels(form: Format, height: int) -> int:
    """A low tile spans several panels, or it would wait on the latency of too few sums."""
    return max(p for p in (1, 2, 4) if p == 1 or (p * PANEL <= GROUP and p * height < form.tile_rows))


@emitted(types.int64)
def _rows_of_one_tile(b: ir.IRBuilder, weights: Array) -> ir.Value:
    """Return the most rows whose tile spans a whole group."""
    form = FORMATS[weights.dtype]
    return I64(sum(_num_panels(form, height) == _PANELS for height in range(1, form.tile_rows + 1)))


def _tile_scales(at: Any) -> TileScales | None:
    """`at` is a `_ScalesAt` of IR values."""
    if at.matrix is None:
        return None
    scales, zeros, runs = at.matrix
    return TileScales(scales, zeros, runs.at(at.strip), at.group_offset, at.ahead_bytes)


@emitted(types.int64)
def _tile(b: ir.IRBuilder, left: list[Any], right: list[Any], ahead: list[Any], result: list[Any]) -> ir.Value:
    """Add the product of some rows and as many panels as fit beside them. Returns how many that is.

    In a format with `factors`, it replaces what was there.
    """
    inputs, strip, num_strips, row, num_rows = left
    weights, offset, panel, scales_at = right
    out, out_row = result
    form = FORMATS[weights.dtype]
    first = inputs.at(strip, row)
    strip_bytes = b.mul(inputs.size(1), I64(form.input_width * np.dtype(form.input_dtype).itemsize))
    group = shift(b, weights.at(), offset)
    target = out.at(out_row, b.mul(panel, I64(PANEL)))
    prefetch = pointer_to(b, ahead[0]), ahead[1], ahead[2]
    scales = _tile_scales(_ScalesAt(*scales_at))
    for height in each_height(b, num_rows, form.tile_rows):
        count = _num_panels(form, height)
        sums = Sums(b, height, 2 * count)
        if not form.factors:
            sums.load(target, GROUP)
        tile = TileOperands(b, first, strip_bytes, num_strips, group, panel, count, height, *prefetch, scales)
        form.multiply(tile, sums)
        sums.store(target, GROUP)
    taken = I64(1)
    for height in range(1, form.tile_rows):
        taken = b.select(b.icmp_signed("==", num_rows, I64(height)), I64(_num_panels(form, height)), taken)
    return taken


@inlined
def _num_passes(weights: np.ndarray, num_rows: int) -> int:
    return (num_rows + _tile_rows(weights) - 1) // _tile_rows(weights)


@inlined
def _pass_over(left: Any, weights: Any, ahead: Any, input_lead: int | None, out: np.ndarray) -> float:
    """Multiply some strips of all rows by the whole group.

    `ahead` is (address, pace, bytes for each panel of a pass). Returns how far the prefetching got.
    """
    inputs, strip, num_strips, first_row, num_rows = left
    data, offset, scales_at = weights
    fetched, pace, panel_bytes = ahead
    num_passes = _num_passes(data, num_rows)
    start = 0
    for index in range(num_passes):
        stop = num_rows * (index + 1) // num_passes
        panel = 0
        while panel < _PANELS:
            rows = (inputs, strip, num_strips, first_row + start, stop - start)
            taken = _tile(rows, (data, offset, panel, scales_at), (int(fetched), pace, input_lead), (out, start))
            panel += taken
            fetched = fetched + taken * panel_bytes
        start = stop
    return fetched


@inlined
def _first_input(product: Product, task: Task) -> int:
    """Return the first strip of the inputs of the task's head."""
    _, _, num_groups, _, edges = product.packed
    return task.number % num_groups * product.how.num_heads // num_groups * edges[len(edges) - 1]


@inlined
def _multiply_in_place(product: Product, rows: Any, offset: int, task: Task, index: int, fetched: float) -> float:
    """Multiply slice `index` as it lies in memory, and prefetch from `fetched` on. Returns how far that got."""
    first_row, num_rows = rows
    data, _, _, _, edges = product.packed
    num_passes = _num_passes(data, num_rows)
    first, count = edges[index], edges[index + 1] - edges[index]
    ahead_bytes = int(task.ahead - np.int64(data.ctypes.data) - offset)
    scales_at = _ScalesAt(product.strip_scales, first, offset, ahead_bytes)
    weights = (data, offset + first * _strip_bytes(data) + index * _scale_bytes(data), scales_at)
    ahead = (fetched, (256 + num_passes - 1) // num_passes, count * _strip_bytes(data) / (num_passes * _PANELS))
    left = (product.inputs, _first_input(product, task) + first, count, first_row, num_rows)
    return _pass_over(left, weights, ahead, product.input_lead, product.products[task.thread, 0])


@inlined
def _multiply_squeezed(product: Product, rows: Any, offset: int, task: Task, index: int, patch: int) -> int:
    """Expand slice `index` a few strips at a time, and multiply those. Returns the next patch.

    With few rows, memory is the limit. It stays busy only if the turns are short, so they have one strip, and the
    expanding prefetches. With more rows, the tiles take most of the time, and they prefetch.
    """
    first_row, num_rows = rows
    data, patches, _, group_bytes, edges = product.packed
    expanded = product.expanded[task.thread]
    num_passes = _num_passes(data, num_rows)
    has_few_rows = num_rows <= _rows_of_one_tile(data)
    turn = 1 if has_few_rows else 2 if num_passes <= 2 else _EXPANDED_STRIPS
    tile_pace = 0 if has_few_rows else (_SQUEEZED_PACE + num_passes - 1) // num_passes
    panel_share = _SQUEEZED_STRIP_BYTES / (num_passes * _PANELS)
    first_input = _first_input(product, task)
    unused = _ScalesAt(product.strip_scales, 0, 0, 0)  # this is compiled for formats with scales too, but never runs
    stop = edges[index + 1]
    for strip in range(edges[index], stop, turn):
        count = min(turn, stop - strip)
        lead = strip * _SQUEEZED_STRIP_BYTES + _LEAD_BYTES
        ahead = np.int64(data.ctypes.data) + offset + lead if lead < group_bytes else task.ahead + lead - group_bytes
        span = (strip * _STRIP_BYTES, count * _STRIP_BYTES, ahead, _SQUEEZED_PACE if has_few_rows else 0)
        patch = expand(data, offset, span, patches, patch, expanded)
        left = (product.inputs, first_input + strip, count, first_row, num_rows)
        prefetching = (float(ahead), tile_pace, count * panel_share)
        _pass_over(left, (expanded, 0, unused), prefetching, None, product.products[task.thread, 0])
    return patch


@inlined
def _multiply_scaled(
    product: Product, scaling: Scales, rows: Any, offset: int, task: Task, index: int, fetched: float
) -> float:
    """For each run of strips in slice `index`, out += (sum of value * input - zero * sum of input) * scale."""
    first_row, num_rows = rows
    data, _, _, group_bytes, edges = product.packed
    out = product.products[task.thread, 0]
    sums = product.products[task.thread, 1]
    num_passes = _num_passes(data, num_rows)
    pace = (256 + num_passes - 1) // num_passes  # a quicker one would skip lines
    panel_share = _strip_bytes(data) / (num_passes * _PANELS)
    weight_bytes = edges[len(edges) - 1] * _strip_bytes(data)
    tail_share = (group_bytes - weight_bytes) // len(product.totals)
    first_scale = offset // scaling.scales.itemsize
    for run in range(scaling.first_runs[index], scaling.first_runs[index + 1]):
        strip = scaling.edges[np.uint64(run)]
        count = scaling.edges[np.uint64(run + 1)] - strip
        left = (product.inputs, strip, count, first_row, num_rows)
        weights = (data, offset + strip * _strip_bytes(data), _ScalesAt(None, 0, 0, 0))
        fetched = _pass_over(left, weights, (fetched, pace, count * panel_share), None, sums)
        for at in range(0, tail_share, LINE_BYTES):
            _prefetch(task.ahead + weight_bytes + run * tail_share + at)
        for at in range(0, GROUP, WIDTH):
            place = run * GROUP + at
            scale = _load_scales(scaling.scales, first_scale + place)
            zero = load(scaling.zeros, offset + place) if len(scaling.zeros) else splat(scaling.zero)
            factor = load(scaling.factors, at)
            for row in range(num_rows):
                total = product.totals[np.uint64(run), np.uint64(first_row + row)]
                value = load(sums, row, at) * factor - zero * splat(total)
                store(load(out, row, at) + value * scale, out, row, at)
    return fetched


@kernel
def _add_bias(out: np.ndarray, num_rows: int, bias: np.ndarray, first: int) -> None:
    for row in range(num_rows):
        for at in range(0, GROUP, WIDTH):
            store(load(out, row, at) + load(bias, first + at), out, row, at)


@kernel
def _carry_slice(out: np.ndarray, num_rows: int, index: int, count: int, tree: np.ndarray) -> None:
    """Move a slice's sums into the tree. `out` is then zero for the next slice, or has the sums of all."""
    path = path_of(index, count)
    for row in range(num_rows):
        for at in range(0, GROUP, WIDTH):
            value = carry(load(out, row, at), path, tree, row * GROUP + at)
            store(value if index == count - 1 else splat(0.0), out, row, at)


@kernel
def _multiply_group(
    product: Product, scaling: Scales | None, rows: Any, group: int, task: Task, adapters: np.ndarray
) -> None:
    """Multiply `rows` (first, count) by a group. Numba compiles only the branch that is needed.

    If several tiles read the group, they prefetch the one at `task.ahead` meanwhile, at an even pace.
    """
    out = product.products[task.thread, 0]
    for row in range(rows[1]):
        for at in range(0, GROUP, WIDTH):
            store(splat(0.0), out, row, at)
    offset = group * product.packed.group_bytes
    num_slices = len(product.packed.edges) - 1
    fetched = float(task.ahead)
    if rows[1] <= _rows_of_one_tile(product.packed.data):
        fetched = float(np.int64(product.packed.data.ctypes.data) + offset + _LEAD_BYTES)
    patch = first_patch(product.packed.data, offset) if len(product.packed.patches) else 0
    for index in range(num_slices):
        if scaling is not None:
            fetched = _multiply_scaled(product, scaling, rows, offset, task, index, fetched)
        elif _is_squeezable(product.packed.data) and len(product.packed.patches):
            patch = _multiply_squeezed(product, rows, offset, task, index, patch)
        else:
            fetched = _multiply_in_place(product, rows, offset, task, index, fetched)
        if index == 0 and len(adapters) and product.site != NO_SITE:
            widen(product.site, product.narrowed, adapters, rows, group, out)
        if index == 0 and len(product.bias):
            _add_bias(out, rows[1], product.bias, group * GROUP)
        if num_slices > 1:
            _carry_slice(out, rows[1], index, num_slices, product.tree[task.thread])


@inlined
def _exact_gelu(x: Any) -> Any:
    """Return max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2.

    The series is formula 7.1.26 of Abramowitz and Stegun, whose error is at most 1.5e-7.
    """
    size = maximum(splat(0.0) - x, x)
    t = splat(1.0) / fma(size, splat(0.3275911 / np.sqrt(2)), splat(1.0))
    series = splat(1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, splat(coefficient))
    erfc = series * t * exp(splat(-0.5) * x * x)
    return maximum(splat(0.0), x) - splat(0.5) * size * erfc


@inlined
def _activated(x: Any, how: How) -> Any:
    if how.uses_erf:
        return _exact_gelu(x)
    slope = splat(how.linear) + splat(how.cubic) * x * x
    return x / (splat(1.0) + exp(splat(0.0) - x * slope))


@inlined
def _gated(gate: Any, up: Any, how: How) -> Any:
    gate = minimum(splat(how.limit), gate)
    up = maximum(splat(-how.limit), minimum(splat(how.limit), up)) + splat(how.up_offset)
    return _activated(gate, how) * up


@inlined
def _squared_relu(up: Any) -> Any:
    positive = maximum(splat(0.0), up)
    return positive * positive


@kernel
def _deliver(out: np.ndarray, rows: Any, group: int, how: How, to: np.ndarray, strips: Any) -> None:
    first_row, num_rows = rows
    for index in range(num_rows):
        row = first_row + index
        if how.kind == GATE:
            low = _gated(load(out, index, 0), load(out, index, STRIP), how)
            high = _gated(load(out, index, WIDTH), load(out, index, STRIP + WIDTH), how)
            put_inputs(low, high, strips, group, row)
            continue
        if how.kind == SQUARE:
            for at in range(0, GROUP, STRIP):
                low, high = _squared_relu(load(out, index, at)), _squared_relu(load(out, index, at + WIDTH))
                put_inputs(low, high, strips, (group * GROUP + at) // STRIP, row)
            continue
        if how.kind == GELU:
            for at in range(0, GROUP, STRIP):
                low, high = _activated(load(out, index, at), how), _activated(load(out, index, at + WIDTH), how)
                put_inputs(low, high, strips, (group * GROUP + at) // STRIP, row)
            continue
        for at in range(0, GROUP, WIDTH):
            value = load(out, index, at)
            column = how.first_column + group * GROUP + at
            if how.kind == STORE:
                store(keep_first(value, how.num_real - column, -np.inf), to, row, column)
            else:
                store(load(to, row, column) + value * splat(how.scale), to, row, column)


@phase_kernel
def multiply(given: Any, batch: StepRows, task: Task) -> None:
    """A task has one block of the step's rows, or all the rows of one expert."""
    product = given[0]
    num_groups = product.packed.num_groups
    part, group = divmod(task.number, num_groups)
    expert, first, size = 0, 0, task.size
    first_block, num_blocks = part, 1
    if len(product.used):
        expert, first, size = product.used[part, 0], product.used[part, 1], product.used[part, 2]
        first_block, num_blocks = 0, (size + ROW_BLOCK - 1) // ROW_BLOCK
    all_blocks = (size + ROW_BLOCK - 1) // ROW_BLOCK
    for block in range(first_block, first_block + num_blocks):
        row = size * block // all_blocks
        rows = first + row, size * (block + 1) // all_blocks - row
        _multiply_group(product, product.scales, rows, expert * num_groups + group, task, batch.adapters)
        _deliver(product.products[task.thread, 0], rows, group, product.how, product.rows, product.strips)


@phase_kernel
def gather_parts(given: Any, batch: StepRows, task: Task) -> None:
    products, per_row, places, scratch, how, to, strips = given[0]
    out = scratch[task.thread]
    for row in range(rows_of(task).start * per_row, rows_of(task).stop * per_row):
        for group in range(len(places) // GROUP):
            for feature in range(GROUP):
                out[0, feature] = products[row, np.uint64(places[group * GROUP + feature])]
            _deliver(out, (row, 1), group, how, to, strips)
