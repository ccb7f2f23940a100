"""Matrix multiplication on packed weights, in each number format.

A matrix [N, K] is packed as panels of `PANEL` output features, each one run of memory ordered
by k. `GROUP` features make one task. The dtype of the packed array tells the compiler its format.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.kernels.cpu.jit import F32, FEATURES, I8, I16, I32, I64, Array, call, emitted, kernel
from baton.engine.kernels.cpu.tiles import LANES, LINE_BYTES, PANEL, REGISTER, STRIP, TILE_ROWS, Sums, each_height, loop
from baton.engine.kernels.cpu.vector import (
    FLOAT16,
    FLOATS,
    WIDTH,
    broadcast,
    constant,
    fold,
    larger,
    multiply_add,
    narrow,
    prefetch_line,
    read,
    read_floats,
    shift,
    write,
)

GROUP = 64
WORDS = ir.VectorType(I32, LANES)


@dataclass(frozen=True)
class Tile:
    """The operands of one register tile, as IR values."""

    b: ir.IRBuilder
    inputs: Array  # [strips, rows, ...]
    row: ir.Value
    num_rows: int
    num_strips: ir.Value
    panels: list[ir.Value]  # the address of each
    ahead: ir.Value  # where to prefetch from, as one run: memory serves that fastest
    ahead_pace: ir.Value  # in 256ths of the pace at which the panels are read

    def weights(self, step: ir.Value, step_bytes: int) -> list[ir.Value]:
        """Each panel's address at `step`. Prefetches as it goes."""
        b = self.b
        offset = b.mul(step, I64(step_bytes))
        num_bytes = step_bytes * len(self.panels)
        ahead = shift(b, self.ahead, b.lshr(b.mul(b.mul(step, I64(num_bytes)), self.ahead_pace), I64(8)))
        for line in range(0, num_bytes, LINE_BYTES):
            prefetch_line(b, shift(b, ahead, line))
        return [shift(b, panel, offset) for panel in self.panels]


class Format:
    """Float32 weights, and the base of every format that widens its weights to float32."""

    marker = "float32"  # the dtype of the packed array
    weight_bytes = 4
    scale_bytes = 0  # for each feature, after its panel
    input_dtype, input_width = "float32", STRIP  # one row of one strip
    tile_rows = TILE_ROWS

    def panel_bytes(self, num_strips: Any) -> Any:
        return PANEL * (num_strips * STRIP * self.weight_bytes + self.scale_bytes)

    def pack(self, weight: np.ndarray) -> np.ndarray:
        """[N, K] -> bytes [N / PANEL, panel_bytes]."""
        return _panels(weight.astype(np.float32, copy=False))

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        return [read_floats(b, shift(b, pointer, at * self.weight_bytes), self.marker, LANES) for at in (0, LANES)]

    def multiply(self, tile: Tile) -> Sums:
        b, sums = tile.b, Sums(tile.b, tile.num_rows, 2 * len(tile.panels))
        with loop(b, tile.num_strips) as strip, loop(b, STRIP) as k:
            pointers = tile.weights(b.add(b.mul(strip, I64(STRIP)), k), PANEL * self.weight_bytes)
            sums.add_products(tile.inputs.at(strip, tile.row, k), [w for p in pointers for w in self.widen(b, p)])
        return sums


class Float16(Format):
    marker, weight_bytes = FLOAT16, 2

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return _panels(weight.view(np.uint16))


class BFloat16(Format):
    """Features i and i + LANES share a word, so a shift and a mask widen them."""

    marker, weight_bytes = "uint32", 2

    def pack(self, weight: np.ndarray) -> np.ndarray:
        halves = weight.view(np.uint16).reshape(-1, 2, LANES, weight.shape[1])
        words = halves[:, 0] | halves[:, 1].astype(np.uint32) << 16
        return _as_bytes(words.transpose(0, 2, 1))

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        words = read(b, pointer, WORDS)
        halves = b.shl(words, constant(I32, LANES, 16)), b.and_(words, constant(I32, LANES, -(1 << 16)))
        return [b.bitcast(half, REGISTER) for half in halves]


class BFloat16Dot(Format):
    """Inputs are rounded to bfloat16 too, and one instruction adds two products to a float32 sum."""

    marker, weight_bytes, input_dtype = "int32", 2, "int16"
    available = {"avx512f", "avx512bf16"} <= FEATURES

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return _panels(weight.astype(ml_dtypes.bfloat16, copy=False).view(np.uint32))

    def multiply(self, tile: Tile) -> Sums:
        b, sums = tile.b, Sums(tile.b, tile.num_rows, 2 * len(tile.panels))
        with loop(b, tile.num_strips) as strip, loop(b, STRIP // 2) as pair:
            weights = _words(tile, b.add(b.mul(strip, I64(STRIP // 2)), pair))
            inputs = _input_words(tile, strip, b.mul(pair, I64(4)), 2 * STRIP)
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            sums.update(lambda row, vector, value: call(b, name, REGISTER, value, weights[vector], inputs[row]))
        return sums


class Int8(Format):
    """Weights rounded to 8 bits, with one scale for each output feature."""

    marker, weight_bytes, scale_bytes = "int8", 1, 4

    def pack(self, weight: np.ndarray) -> np.ndarray:
        floats = weight.astype(np.float32)
        scales = np.abs(floats).max(axis=1, keepdims=True) / np.float32(127)
        rounded = np.rint(floats / np.where(scales > 0, scales, 1)).astype(np.int8)
        return np.concatenate([self._pack_rounded(rounded), _panels(scales)], axis=1)

    def _pack_rounded(self, rounded: np.ndarray) -> np.ndarray:
        return _panels(rounded)

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        return [b.sitofp(read(b, shift(b, pointer, at), ir.VectorType(I8, LANES)), REGISTER) for at in (0, LANES)]

    def multiply(self, tile: Tile) -> Sums:
        b, sums = tile.b, self._multiply_rounded(tile)
        ends = [shift(b, panel, b.mul(tile.num_strips, I64(STRIP * PANEL))) for panel in tile.panels]
        scales = [read(b, shift(b, end, 4 * at), REGISTER) for end in ends for at in (0, LANES)]
        sums.update(lambda _, vector, value: b.fmul(value, scales[vector]))
        return sums

    def _multiply_rounded(self, tile: Tile) -> Sums:
        return super().multiply(tile)


class Int8Dot(Int8):
    """Inputs are rounded to 8 bits too, a strip at a time, and one instruction adds four products.

    It takes one unsigned operand, so weights are stored plus 128. A strip of inputs holds its 32
    values, their scale, and the sum that takes the 128s out again.
    """

    marker, input_dtype, input_width = "uint8", "int8", STRIP + 8
    tile_rows = TILE_ROWS // 2  # each sum needs an integer and a float register
    available = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES

    def _pack_rounded(self, rounded: np.ndarray) -> np.ndarray:
        return _panels((rounded.view(np.uint8) ^ 0x80).view(np.uint32))

    def _multiply_rounded(self, tile: Tile) -> Sums:
        b, vectors = tile.b, 2 * len(tile.panels)
        sums, dots = Sums(b, tile.num_rows, vectors), Sums(b, tile.num_rows, vectors, WORDS)
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        with loop(b, tile.num_strips) as strip:
            offsets = _input_words(tile, strip, I64(STRIP + 4), self.input_width)
            dots.update(lambda row, *_: offsets[row])
            with loop(b, STRIP // 4) as quad:
                weights = _words(tile, b.add(b.mul(strip, I64(STRIP // 4)), quad))
                inputs = _input_words(tile, strip, b.mul(quad, I64(4)), self.input_width)
                dots.update(lambda row, vector, value: call(b, name, WORDS, value, weights[vector], inputs[row]))
            scales = [b.bitcast(word, REGISTER) for word in _input_words(tile, strip, I64(STRIP), self.input_width)]
            sums.update(lambda r, v, value: multiply_add(b, b.sitofp(dots.get(r, v), REGISTER), scales[r], value))
        return sums


FORMATS = {kind.marker: kind() for kind in (Format, Float16, BFloat16, BFloat16Dot, Int8, Int8Dot)}


def _as_bytes(panels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(panels).reshape(len(panels), -1).view(np.uint8)


def _panels(matrix: np.ndarray) -> np.ndarray:
    return _as_bytes(matrix.reshape(-1, PANEL, matrix.shape[1]).transpose(0, 2, 1))


def _words(tile: Tile, step: ir.Value) -> list[ir.Value]:
    return [read(tile.b, shift(tile.b, p, 4 * at), WORDS) for p in tile.weights(step, 4 * PANEL) for at in (0, LANES)]


def _input_words(tile: Tile, strip: ir.Value, offset_bytes: ir.Value, row_bytes: int) -> list[ir.Value]:
    b = tile.b
    first = shift(b, tile.inputs.at(strip, tile.row), offset_bytes)
    return [broadcast(b, read(b, shift(b, first, row * row_bytes), I32), LANES) for row in range(tile.num_rows)]


@emitted(types.void)
def put_inputs(b: ir.IRBuilder, low: ir.Value, high: ir.Value, inputs: Array, strip: ir.Value, row: ir.Value) -> None:
    """Store one row of one strip, in the form that the next matmul reads."""
    first = inputs.at(strip, row)
    if inputs.dtype != Int8Dot.input_dtype:
        for at, half in ((0, low), (WIDTH, high)):
            write(b, b.gep(first, [I64(at)]), narrow(b, half, inputs.dtype))
        return
    peak = fold(b, larger(b, *(call(b, "llvm.fabs.v16f32", FLOATS, half) for half in (low, high))), larger)
    scale = b.fdiv(larger(b, peak, F32(1e-30)), F32(127))
    inverse = broadcast(b, b.fdiv(F32(1), scale), WIDTH)
    rounded = [call(b, "llvm.rint.v16f32", FLOATS, b.fmul(half, inverse)) for half in (low, high)]
    for at, half in zip((0, WIDTH), rounded, strict=True):
        write(b, shift(b, first, at), b.trunc(b.fptosi(half, ir.VectorType(I16, WIDTH)), ir.VectorType(I8, WIDTH)))
    offset = b.fmul(fold(b, b.fadd(*rounded), ir.IRBuilder.fadd), F32(-128))
    # Integers have no NaN, so the scale carries one on.
    write(b, shift(b, first, STRIP), b.fadd(scale, b.fmul(offset, F32(0))))
    write(b, shift(b, first, STRIP + 4), b.fptosi(offset, I32))


@emitted(types.int64)
def _tile_rows(b: ir.IRBuilder, weights: Array) -> ir.Value:
    return I64(FORMATS[weights.dtype].tile_rows)


@emitted(types.int64)
def _tile(b: ir.IRBuilder, operands: list[Any], rows: list[ir.Value], panel: list[ir.Value]) -> ir.Value:
    """Multiply `num_rows` rows by as many panels as fit beside them. Returns how many that is."""
    (inputs, num_strips, weights, out), (row, num_rows, out_row) = operands, rows
    offset, panel_bytes, column, ahead, ahead_pace = panel
    form = FORMATS[weights.dtype]
    taken = I64(1)
    for height in each_height(b, num_rows, form.tile_rows):
        starts = [b.add(offset, b.mul(panel_bytes, I64(p))) for p in range(_num_panels(form, height))]
        panels = [shift(b, weights.at(), start) for start in starts]
        sums = form.multiply(
            Tile(b, inputs, row, height, num_strips, panels, shift(b, weights.at(), ahead), ahead_pace)
        )
        sums.store(out.at(out_row, column), GROUP)
    for height in range(1, form.tile_rows):
        taken = b.select(b.icmp_signed("==", num_rows, I64(height)), I64(_num_panels(form, height)), taken)
    return taken


def _num_panels(form: Format, height: int) -> int:
    """A low tile spans several panels, or it would wait on the latency of too few sums."""
    return max(p for p in (1, 2, 4) if p == 1 or (p * PANEL <= GROUP and p * height < form.tile_rows))


@kernel
def multiply_group(
    inputs: np.ndarray,
    first_row: int,
    num_rows: int,
    num_strips: int,
    weights: np.ndarray,
    offset: int,
    group_bytes: int,
    ahead: int,
    out: np.ndarray,
) -> None:
    """out[:num_rows, :GROUP] = the rows times the group at byte `offset` of `weights`.

    The group at byte `ahead` is prefetched meanwhile, an equal share in each pass over this one.
    """
    panel_bytes = group_bytes // (GROUP // PANEL)
    num_passes = (num_rows + _tile_rows(weights) - 1) // _tile_rows(weights)
    pace = (256 + num_passes - 1) // num_passes
    for index in range(num_passes):
        start, stop = num_rows * index // num_passes, num_rows * (index + 1) // num_passes
        panel = 0
        while panel < GROUP // PANEL:
            at = panel * panel_bytes
            panel += _tile(
                (inputs, num_strips, weights, out),
                (first_row + start, stop - start, start),
                (offset + at, panel_bytes, panel * PANEL, ahead + (index * group_bytes + at) // num_passes, pace),
            )
