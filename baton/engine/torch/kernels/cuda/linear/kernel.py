"""A matmul whose order of adding ignores the batch.

One program adds an output's terms along the depth into one float32 sum, first to last. Libraries fill a GPU with few
rows by splitting the depth to suit the batch. Narrow tiles do that here.

The last matmul of a branch has such a sum for each slice that the model fixes, and its tiles count from the start of
each slice. `sliced.py` says which program takes which slices.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.cuda import float8, limits
from baton.engine.torch.kernels.cuda.linear.rounding import round_to_fp8
from baton.engine.torch.kernels.cuda.sums import steps_of
from baton.engine.torch.kernels.interface import Choices, Slices, Weight
from baton.models.architecture import Activation, SquaredRelu
from baton.models.formats.matrix import MIDDLE_CODE


class Tile(NamedTuple):
    rows: int
    features: int
    depth: int
    num_warps: int
    num_stages: int


_LEAST_DEPTH = 32  # of a tile
_MIDDLE_CODE = tl.constexpr(float(MIDDLE_CODE))
_BAND = tl.constexpr(8)  # tiles of rows that go through the weights together, and share them in the L2 cache


@triton.jit
def _widened(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    feature_scales: tl.tensor,
    group_ids: tl.tensor,
    features: tl.tensor,
    start: int,
    stop: int,
    num_features: int,
    depth: int,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    EVEN: tl.constexpr,
    MULTIPLE: tl.constexpr,
    FLOAT4: tl.constexpr,
    INT8: tl.constexpr,
) -> tl.tensor:
    """[features, DEPTH] of a quantized weight, in float32. `start` is a multiple of `MULTIPLE`."""
    steps = start + tl.arange(0, DEPTH)[None, :]
    # A tile of NVFP4 has a few whole groups, whose scales it loads once and then repeats.
    repeats: tl.constexpr = feature_scales is not None and GROUP < DEPTH and MULTIPLE % GROUP == 0
    if group_ids is not None:
        groups = tl.load(group_ids + steps, steps < stop, 0) * num_features + features
    elif GROUP % DEPTH == 0:
        groups = start // GROUP * num_features + features
    elif repeats:
        own = start // GROUP + tl.arange(0, DEPTH // GROUP)[None, :]
        groups = tl.minimum(own, (depth - 1) // GROUP) * num_features + features
    else:
        groups = tl.minimum(steps, depth - 1) // GROUP * num_features + features
    if weight.dtype.element_ty == tl.uint8:
        width = tl.cdiv(depth, 2)
        if MULTIPLE == 1:  # a slice may start in the middle of a byte
            pairs = tl.load(weight + features * width + steps // 2, steps < stop, 0)
            codes = tl.where(steps % 2 == 0, pairs & 0xF, pairs >> 4)
        else:
            first = start // 2
            if EVEN:  # the same values, but the compiler sees that they are aligned, and loads many bytes at once
                width, first = depth // DEPTH * (DEPTH // 2), start // DEPTH * (DEPTH // 2)
            columns = first + tl.arange(0, DEPTH // 2)[None, :]
            at = weight + features * width + columns
            pairs = tl.load(at) if EVEN else tl.load(at, columns < width, 0)
            codes = tl.interleave(pairs & 0xF, pairs >> 4)
        if FLOAT4:  # as a float16, whose exponent's bias is 14 more
            bits = codes.to(tl.uint16)
            values = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384
        else:
            values = codes.to(tl.float32) - (_MIDDLE_CODE if zeros is None else tl.load(zeros + groups).to(tl.float32))
    else:
        at = weight + features * depth + steps
        stored = tl.load(at) if EVEN else tl.load(at, steps < stop, 0)
        values = stored.to(tl.float32) if INT8 else float8.widen(stored).to(tl.float32)
    if scales.dtype.element_ty == tl.uint8:  # the exponents of powers of two
        factors = (tl.load(scales + groups).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif feature_scales is None:
        factors = tl.load(scales + groups).to(tl.float32)
    else:
        factors = float8.widen(tl.load(scales + groups)).to(tl.float32) * tl.load(feature_scales + features)
    if repeats:
        by_group = tl.reshape(values, (values.shape[0], DEPTH // GROUP, GROUP)) * factors[:, :, None]
        weights = tl.reshape(by_group, values.shape)
    else:
        weights = values * factors
    return weights


@triton.jit(do_not_specialize=["num_rows", "addend_step", "row_step"])
def _matmul(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    feature_scales: tl.tensor,
    group_ids: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    edges: tl.tensor,
    out: tl.tensor,
    addend_step: int,
    row_step: int,
    num_rows: int,
    num_features: int,
    depth: int,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    GROUP: tl.constexpr,
    FLOAT4: tl.constexpr,
    INT8: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    SQUARED_RELU: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,
    MULTIPLE: tl.constexpr,
    SLICES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """It is gated if it has a `LINEAR`. With `slots`, a tile's rows are some of one expert's slots.

    With `edges`, the grid's second axis counts the addends, and each has `SLICES` slices. The tree adds those in one or
    two runs of `RUN`. Several slices need edges that are `EVEN`, so that one loop can load ahead across them.

    With `input_scales`, inputs and weights are both FP8, and a tile's depth is one group of the inputs.
    """
    if slots is None:
        per_band = _BAND * tl.cdiv(num_features, FEATURES)
        band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
        height = tl.minimum(tl.cdiv(num_rows, ROWS) - band * _BAND, _BAND)
        rows = ((band * _BAND + place % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        live = rows < num_rows
        first = place // height * FEATURES
    else:
        tile = tl.program_id(0) // tl.cdiv(num_features, FEATURES)
        first = tl.program_id(0) % tl.cdiv(num_features, FEATURES) * FEATURES
        ids = tl.arange(0, PADDED_EXPERTS)
        num_tiles = tl.cdiv(tl.load(counts + ids, ids < EXPERTS, 0), ROWS)
        earlier = tl.cumsum(num_tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32)).to(tl.int64)
        if expert >= EXPERTS:  # the grid is for the worst case
            return
        places = (tile - tl.sum(tl.where(earlier, num_tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
        live = places < tl.load(counts + expert)
        rows = tl.load(slots + expert * num_rows + places, live, 0).to(tl.int64)
        weight += expert * num_features * (tl.cdiv(depth, 2) if weight.dtype.element_ty == tl.uint8 else depth)
        if scales is not None:
            scales += expert * num_features * tl.cdiv(depth, GROUP)
        if zeros is not None:
            zeros += expert * num_features * tl.cdiv(depth, GROUP)
        if feature_scales is not None:
            feature_scales += expert * num_features
        if group_ids is not None:
            group_ids += expert * depth
        if bias is not None:
            bias += expert * num_features
    features, steps = first + tl.arange(0, FEATURES), tl.arange(0, DEPTH)
    wrapped = (features % num_features).to(tl.int64)
    if edges is None:
        begin, end = 0, depth
        is_first = live
    else:
        edges += tl.program_id(1) * SLICES
        begin, end = tl.multiple_of(tl.load(edges), MULTIPLE), tl.multiple_of(tl.load(edges + SLICES), MULTIPLE)
        is_first = live & (tl.program_id(1) == 0)
    left = inputs + rows // SLOTS_PER_INPUT * depth + begin + steps[None, :]
    right = weight + wrapped[None, :] * depth + begin + steps[:, None]
    if addend is None:
        sums = tl.zeros((ROWS, FEATURES), tl.float32)
    else:  # added last, it would not fit the registers
        sums = tl.load(addend + rows * num_features + wrapped[None, :], is_first, 0.0)
    if bias is not None and edges is not None:
        sums += tl.load(bias + wrapped, tl.program_id(1) == 0, 0.0)[None, :]
    if SLICES > 1:
        run, first_run = tl.zeros_like(sums), tl.zeros_like(sums)
        num_done, edge = 0, tl.load(edges + 1)
    for start in range(begin, end, DEPTH):
        x = tl.load(left, live, 0.0) if EVEN else tl.load(left, live & (steps[None, :] < end - start), 0.0)
        if scales is None or input_scales is not None:
            w = tl.load(right) if EVEN else tl.load(right, steps[:, None] < end - start, 0.0)
        else:
            w = _widened(
                weight,
                scales,
                zeros,
                feature_scales,
                group_ids,
                wrapped[:, None],
                start,
                end,
                num_features,
                depth,
                DEPTH,
                GROUP,
                EVEN,
                MULTIPLE,
                FLOAT4,
                INT8,
            )
            w = tl.trans(w.to(x.dtype))
        if input_scales is None:
            sums = tl.dot(x, w, sums, input_precision="ieee")
        else:  # the tensor cores keep few bits of a sum of FP8 products, so each group starts from zero
            of_rows = tl.load(
                input_scales + rows // SLOTS_PER_INPUT * tl.cdiv(depth, DEPTH) + start // DEPTH, live, 0.0
            )
            of_features = tl.load(scales + start // GROUP * num_features + wrapped).to(tl.float32)
            sums = tl.fma(float8.dot(x, w), of_rows * of_features[None, :], sums)
        left += DEPTH
        right += DEPTH
        if SLICES > 1:  # noqa: SIM102 (the compiler decides this condition, and the GPU the next)
            if start + DEPTH == edge:
                run += sums
                sums = tl.zeros_like(sums)
                num_done += 1
                edge = tl.load(edges + tl.minimum(num_done + 1, SLICES))
                if SLICES > RUN:
                    first_run = tl.where(num_done == RUN, run, first_run)
                    run = tl.where(num_done == RUN, 0.0, run)
    if SLICES > 1:
        sums = first_run + run if SLICES > RUN else run
    if edges is not None:
        rows = tl.program_id(1).to(tl.int64) * addend_step + rows * row_step
    elif bias is not None:
        sums += tl.load(bias + wrapped)[None, :]
    if SQUARED_RELU:
        sums = tl.where(sums < 0, 0.0, sums * sums)
    if LINEAR is not None:
        gates, ups = tl.split(tl.reshape(sums, (ROWS, FEATURES // 2, 2)))
        pairs = first // 2 + tl.arange(0, FEATURES // 2)[None, :]
        pairs = tl.max_contiguous(tl.multiple_of(pairs, (1, FEATURES // 2)), (1, FEATURES // 2))
        width = num_features // 2
        if LIMIT is not None:
            gates = tl.where(gates > LIMIT, LIMIT, gates)
            ups = tl.where(ups > LIMIT, LIMIT, tl.where(ups < -LIMIT, -LIMIT, ups))
        if UP_OFFSET != 0:
            ups += UP_OFFSET
        slope = LINEAR + CUBIC * gates * gates if CUBIC != 0 else LINEAR
        tl.store(out + rows * width + pairs, gates / (1 + tl.exp(-gates * slope)) * ups, live & (pairs < width))
    else:
        tl.store(out + rows * num_features + features[None, :], sums, live & (features[None, :] < num_features))


def fits_tiles(slices: Slices) -> bool:
    """Tell whether tiles can have such a depth that no edge cuts one."""
    return slices.multiple >= _LEAST_DEPTH


def run_length(num_slices: int) -> int:
    """Return how many slices the bottom of the tree adds from first to last. That is 2 of 8, and 3 of 12."""
    odd = num_slices // (num_slices & -num_slices)
    return odd if odd > 1 else min(num_slices, 2)


def _group_size(weight: Weight, depth: int, tile_depth: int) -> int:
    """Return how many columns share a scale. A group that spans the whole depth is rounded up to whole tiles."""
    return weight.group_size if weight.group_size < depth else depth + -depth % tile_depth


def _fitted(tile: Tile, inputs: Tensor, weight: Weight) -> Tile:
    """Cut a tile's depth to the weight's groups and slices, and its stages to the GPU's shared memory."""
    depth = tile.depth
    if weight.group_size in (32, 64):  # so that a tile has one scale for each feature
        depth = min(depth, weight.group_size)
    if weight.slices and fits_tiles(weight.slices):
        depth = min(depth, weight.slices.multiple)
    if weight.input_group:
        depth = weight.input_group
        if limits.lacks_registers(inputs.device):  # a group's products need registers beside the sums
            tile = tile._replace(features=min(tile.features, 64))
    if weight.group_ids is not None and limits.lacks_registers(inputs.device):  # each weight's scale needs one too
        tile = tile._replace(features=min(tile.features, 64))
    stage_bytes = (tile.rows + tile.features) * depth * inputs.element_size()
    if weight.group_ids is not None or _group_size(weight, inputs.shape[1], depth) % depth:
        # Each weight may then bring its own scale and zero.
        stage_bytes += 4 * tile.features * depth
    num_stages = max(min(tile.num_stages, limits.shared_bytes(inputs.device) // stage_bytes), 1)
    return tile._replace(depth=depth, num_stages=num_stages)


def launch(
    inputs: Tensor,
    weight: Weight,
    out: Tensor,
    wanted: Tile,
    activation: Activation | SquaredRelu | None = None,
    choices: Choices | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """If the weight has slices, `out` is [addends, rows, features]."""
    input_scales = None
    if weight.input_group:
        inputs, input_scales = round_to_fp8(inputs, weight.input_group)
    tile = _fitted(wanted, inputs, weight)
    num_rows, depth = inputs.shape
    num_slots = out.shape[-2]
    num_features = weight.num_features
    num_tiles = -(-num_rows // tile.rows)
    num_experts = 0
    if choices:
        num_experts, num_rows = choices.slots.shape
        num_tiles = min(num_slots // tile.rows + num_experts, num_slots)
    slices = weight.slices
    multiple = min(slices.multiple, tile.depth) if slices else tile.depth
    per_program = slices.size // len(out) if slices else 1
    gating = activation if isinstance(activation, Activation) else None
    _matmul[(num_tiles * -(-num_features // tile.features), len(out) if slices else 1)](
        inputs,
        input_scales,
        float8.as_bytes(weight.values),
        None if weight.scales is None else float8.as_bytes(weight.scales),
        weight.zeros,
        weight.feature_scales,
        weight.group_ids,
        weight.bias,
        addend,
        choices.slots if choices else None,
        choices.counts if choices else None,
        slices.edges if slices else None,
        out,
        *(steps_of(out) if slices else (0, 1)),
        num_rows,
        num_features,
        depth,
        ROWS=tile.rows,
        FEATURES=tile.features,
        DEPTH=tile.depth,
        EVEN=depth % tile.depth == 0 and multiple == tile.depth,
        GROUP=_group_size(weight, depth, tile.depth),
        LINEAR=gating.linear if gating else None,
        CUBIC=gating.cubic if gating else None,
        LIMIT=gating.limit if gating and gating.limit < math.inf else None,
        UP_OFFSET=gating.up_offset if gating else None,
        SQUARED_RELU=isinstance(activation, SquaredRelu),
        FLOAT4=weight.is_float4,
        INT8=weight.values.dtype == torch.int8,
        EXPERTS=num_experts,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        SLOTS_PER_INPUT=num_slots // len(inputs),
        MULTIPLE=multiple,
        SLICES=per_program,
        RUN=run_length(per_program),
        num_warps=tile.num_warps,
        maxnreg=255 if limits.lacks_registers(inputs.device) else None,  # or ptxas spills to fit more programs
        num_stages=tile.num_stages,
        enable_fp_fusion=False,
    )
    return out
