"""The number formats of matmul: how weights are packed, how inputs are stored, and how a tile multiplies them.

A matrix [N, K] is packed as groups of `GROUP` output features, each one run of memory and one task.
A group is [strips, panels, k within the strip, `PANEL` features]. The dtype of the packed array
tells the compiler its format, and means nothing else. `quantized.py` has the formats of quantized checkpoints.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from llvmlite import ir

from baton.engine.cpu.kernels.base.dots import (
    HAS_VNNI,
    QUADS,
    WORDS,
    add_bfloat16_pairs,
    halves_of,
    strip_dots,
)
from baton.engine.cpu.kernels.base.jit import F32, I8, I32, I64, Array
from baton.engine.cpu.kernels.base.tiles import (
    LANES,
    LINE_BYTES,
    PANEL,
    REGISTER,
    STRIP,
    TERMS_PER_TURN,
    TILE_ROWS,
    Sums,
    loop,
)
from baton.engine.cpu.kernels.base.vector import (
    FLOAT16,
    broadcast,
    constant,
    multiply_add,
    prefetch_line,
    read,
    read_floats,
    shift,
)
from baton.engine.cpu.kernels.linear.inputs import INT8, INT8_WIDTH, SCALE_AT, SUM_AT
from baton.models.formats.matrix import Matrix

GROUP = 64


def read_scales(b: ir.IRBuilder, pointer: ir.Value, dtype: str, lanes: int) -> ir.Value:
    """Scales of one byte are the exponents of float32s."""
    if dtype != "uint8":
        return read_floats(b, pointer, dtype, lanes)
    exponents = b.zext(read(b, pointer, ir.VectorType(I8, lanes)), ir.VectorType(I32, lanes))
    return b.bitcast(b.shl(exponents, constant(I32, lanes, 23)), ir.VectorType(F32, lanes))


@dataclass(frozen=True)
class TileScales:
    """Where a tile finds the scales and zeros of a checkpoint in integers. A group has [runs, GROUP] of each."""

    scales: Array
    zeros: Array | None
    runs: ir.Value  # the address of the first strip's entry in the list of each strip's run
    group_offset: ir.Value  # in bytes
    ahead_bytes: ir.Value  # from this group to the next one that the thread needs

    def read(self, tile: "TileOperands", array: Array, strip: ir.Value, prefetches: bool = True) -> list[ir.Value]:
        """Return a strip's scales or zeros for each vector of the tile, and prefetch those of the next group."""
        b = tile.b
        group = b.bitcast(shift(b, array.at(), self.group_offset), array.at().type)
        run = b.load(b.gep(self.runs, [strip]))
        first = b.gep(group, [b.add(b.mul(run, I64(GROUP)), b.mul(tile.first_panel, I64(PANEL)))])
        num_features = tile.num_panels * PANEL
        for line in range(0, num_features * np.dtype(array.dtype).itemsize if prefetches else 0, LINE_BYTES):
            prefetch_line(b, shift(b, shift(b, first, self.ahead_bytes), line))
        reader = read_scales if array is self.scales else read_floats
        return [reader(b, b.gep(first, [I64(at)]), array.dtype, LANES) for at in range(0, num_features, LANES)]


@dataclass(frozen=True)
class TileOperands:
    """The operands of one register tile, as IR values."""

    b: ir.IRBuilder
    inputs: ir.Value  # the first row's address in the first strip
    strip_bytes: ir.Value  # from one strip of inputs to the next
    num_strips: ir.Value
    group: ir.Value  # the address of the weights' first strip
    first_panel: ir.Value
    num_panels: int
    num_rows: int
    ahead: ir.Value  # where to prefetch from, as one run: memory serves that fastest
    ahead_pace: ir.Value  # in 256ths of the pace at which the panels are read
    input_lead: ir.Value | None  # how many strips ahead the inputs are prefetched, if at all
    scales: TileScales | None

    def input(self, strip: ir.Value, offset_bytes: ir.Value) -> ir.Value:
        return shift(self.b, self.inputs, self.b.add(self.b.mul(strip, self.strip_bytes), offset_bytes))

    def prefetch_inputs(self, strip: ir.Value, row_bytes: int) -> None:
        """Prefetch the rows of a later strip. Strips lie too far apart for the processor to foresee that."""
        if self.input_lead is None:
            return
        b = self.b
        ahead = b.add(strip, self.input_lead)
        with b.if_then(b.icmp_signed("<", ahead, self.num_strips)):
            for line in range(0, self.num_rows * row_bytes, LINE_BYTES):
                prefetch_line(b, self.input(ahead, I64(line)), level=1)

    def weights(self, strip: ir.Value, step: ir.Value, num_steps: int, step_bytes: int) -> list[ir.Value]:
        """Return each panel's address at one of a strip's steps, and prefetch.

        A tile as wide as its group reads the weights only once, and soon, so they go straight to the first-level cache.
        """
        b = self.b
        panel_bytes = num_steps * step_bytes
        num_bytes = self.num_panels * step_bytes
        read_bytes = b.mul(b.add(b.mul(strip, I64(num_steps)), step), I64(num_bytes))
        ahead = shift(b, self.ahead, b.lshr(b.mul(read_bytes, self.ahead_pace), I64(8)))
        for line in range(0, num_bytes, LINE_BYTES):
            prefetch_line(b, shift(b, ahead, line), level=1 if self.num_panels * PANEL == GROUP else 2)
        panel = b.add(b.mul(strip, I64(GROUP // PANEL)), self.first_panel)
        first = shift(b, self.group, b.add(b.mul(panel, I64(panel_bytes)), b.mul(step, I64(step_bytes))))
        return [shift(b, first, index * panel_bytes) for index in range(self.num_panels)]


class Format:
    """Float32 weights, and the base of every format that widens its weights to float32."""

    marker = "float32"  # the dtype of the packed array
    weight_bytes = 4
    factors: tuple[float, ...] = ()  # if the matmul scales its sums: what each feature of a group still lacks
    scale_bytes = 0  # for each feature, after each slice of its group
    input_dtype = "float32"
    input_width = STRIP  # one row of one strip
    tile_rows = TILE_ROWS
    squeezable = False

    @property
    def strip_bytes(self) -> int:
        return GROUP * STRIP * self.weight_bytes

    def pack(self, weight: np.ndarray) -> np.ndarray:
        """Turn one slice [N, K] into bytes [N / GROUP, size]."""
        return in_groups(weight.astype(np.float32, copy=False))

    def pack_slice(self, matrix: Matrix, columns: slice) -> np.ndarray:
        """A format that keeps its scales among the weights needs more than the values."""
        return self.pack(matrix.values[:, columns])

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        return [read_floats(b, shift(b, pointer, at * self.weight_bytes), self.marker, LANES) for at in (0, LANES)]

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        term_bytes = PANEL * self.weight_bytes
        num_terms = TERMS_PER_TURN if tile.num_panels == 1 else 1  # a wider tile waits for memory
        with loop(b, tile.num_strips) as strip, loop(b, STRIP // num_terms) as step:
            pointers = tile.weights(strip, step, STRIP // num_terms, num_terms * term_bytes)
            inputs = tile.input(strip, b.mul(step, I64(4 * num_terms)))
            for term in range(num_terms):
                weights = [w for p in pointers for w in self.widen(b, shift(b, p, term * term_bytes))]
                sums.add_products(shift(b, inputs, 4 * term), weights)

    def _scale_features(self, tile: TileOperands, sums: Sums) -> None:
        """Multiply a slice's sums by the float32 for each feature that follows its weights."""
        b = tile.b
        first = b.add(b.mul(tile.num_strips, I64(self.strip_bytes)), b.mul(tile.first_panel, I64(4 * PANEL)))
        scales = shift(b, tile.group, first)
        sums.update(lambda _, vector, value: b.fmul(value, read(b, shift(b, scales, 4 * LANES * vector), REGISTER)))


class Float16(Format):
    marker = FLOAT16
    weight_bytes = 2

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return in_groups(weight.view(np.uint16))


class BFloat16(Format):
    """Features i and i + LANES share a word, so a shift and a mask widen them."""

    marker = "uint32"
    weight_bytes = 2
    squeezable = True

    def pack(self, weight: np.ndarray) -> np.ndarray:
        halves = weight.view(np.uint16).reshape(-1, 2, LANES, weight.shape[1])
        words = halves[:, 0] | halves[:, 1].astype(np.uint32) << 16
        return in_groups(words.reshape(-1, weight.shape[1]), per_panel=LANES)

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        return halves_of(b, read(b, pointer, WORDS))


class BFloat16Dot(Format):
    """Inputs are rounded to bfloat16 too, and one instruction adds two products to a float32 sum."""

    marker = "int32"
    weight_bytes = 2
    input_dtype = "int16"
    squeezable = True

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return in_groups(weight.astype(ml_dtypes.bfloat16, copy=False).view(np.uint32), per_strip=STRIP // 2)

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        with loop(b, tile.num_strips) as strip:
            tile.prefetch_inputs(strip, 2 * STRIP)
            with loop(b, STRIP // 2) as pair:
                weights = weight_words(tile, strip, pair, STRIP // 2)
                inputs = input_words(tile, strip, b.mul(pair, I64(4)), 2 * STRIP)
                add_bfloat16_pairs(b, sums, weights, inputs)


class Int8(Format):
    """Weights rounded to 8 bits, with one scale for each output feature and slice."""

    marker = "int8"
    weight_bytes = 1
    scale_bytes = 4

    def pack(self, weight: np.ndarray) -> np.ndarray:
        floats = weight.astype(np.float32)
        scales = np.abs(floats).max(axis=1, keepdims=True) / np.float32(127)
        rounded = np.rint(floats / np.where(scales > 0, scales, 1)).astype(np.int8)
        return np.concatenate([self._pack_rounded(rounded), scales.reshape(-1, GROUP).view(np.uint8)], axis=1)

    def _pack_rounded(self, rounded: np.ndarray) -> np.ndarray:
        return in_groups(rounded)

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        return [b.sitofp(read(b, shift(b, pointer, at), ir.VectorType(I8, LANES)), REGISTER) for at in (0, LANES)]

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        self._multiply_rounded(tile, sums)
        self._scale_features(tile, sums)

    def _multiply_rounded(self, tile: TileOperands, sums: Sums) -> None:
        super().multiply(tile, sums)


class Int8Inputs(Format):
    """Inputs are rounded to 8 bits. A strip is summed in whole numbers, and then scaled and added in float32.

    The instructions take one unsigned operand, so the weights count from a zero.
    """

    input_dtype = INT8
    input_width = INT8_WIDTH
    tile_rows = TILE_ROWS // 2 if HAS_VNNI else 5  # each sum needs an integer and a float register
    zero = 0
    largest_weight = 0

    def _add_strip(
        self,
        tile: TileOperands,
        sums: Sums,
        strip: ir.Value,
        weights: Callable[[ir.Value], list[ir.Value]],
    ) -> None:
        """`weights` returns the registers of one of the strip's quads."""
        b = tile.b
        dots = strip_dots(
            b,
            (tile.num_rows, 2 * tile.num_panels),
            lambda quad: (weights(quad), input_words(tile, strip, b.mul(quad, I64(4)), INT8_WIDTH)),
            self.largest_weight,
        )
        scales, zeros = self._scales_and_zeros(tile, strip)
        input_scales, input_sums = (
            [b.bitcast(word, REGISTER) for word in input_words(tile, strip, I64(at), INT8_WIDTH)]
            for at in (SCALE_AT, SUM_AT)
        )

        def add(row: int, vector: int, value: ir.Value) -> ir.Value:
            # These are whole numbers below 2 ** 24, so float32 holds them exactly.
            exact = b.fsub(b.sitofp(dots.get(row, vector), REGISTER), b.fmul(zeros[vector], input_sums[row]))
            return multiply_add(b, exact, b.fmul(scales[vector], input_scales[row]), value)

        sums.update(add)

    def _scales_and_zeros(self, tile: TileOperands, strip: ir.Value) -> tuple[list[ir.Value], list[ir.Value]]:
        """Return a register of each for every vector of the tile."""
        scales = [REGISTER([1.0] * LANES)] * 2 * tile.num_panels
        zeros = [REGISTER([float(self.zero)] * LANES)] * 2 * tile.num_panels
        if stored := tile.scales:
            scales = stored.read(tile, stored.scales, strip)
            zeros = stored.read(tile, stored.zeros, strip) if stored.zeros else zeros
        return scales, zeros


class Int8Dot(Int8Inputs, Int8):
    marker = "uint8"
    zero = 128
    largest_weight = 255

    def _pack_rounded(self, rounded: np.ndarray) -> np.ndarray:
        return in_groups((rounded.view(np.uint8) ^ 0x80).view(np.uint32), per_strip=QUADS)

    def _multiply_rounded(self, tile: TileOperands, sums: Sums) -> None:
        with loop(tile.b, tile.num_strips) as strip:
            self._add_strip(tile, sums, strip, lambda quad: weight_words(tile, strip, quad, QUADS))


def in_groups(matrix: np.ndarray, per_panel: int = PANEL, per_strip: int = STRIP) -> np.ndarray:
    """Where an element holds several weights, a panel has fewer rows or a strip fewer columns."""
    tiles = matrix.reshape(-1, GROUP // PANEL, per_panel, matrix.shape[1] // per_strip, per_strip)
    return np.ascontiguousarray(tiles.transpose(0, 3, 1, 4, 2)).reshape(len(tiles), -1).view(np.uint8)


def weight_words(tile: TileOperands, strip: ir.Value, step: ir.Value, num_steps: int) -> list[ir.Value]:
    pointers = tile.weights(strip, step, num_steps, 4 * PANEL)
    return [read(tile.b, shift(tile.b, pointer, 4 * at), WORDS) for pointer in pointers for at in (0, LANES)]


def input_words(tile: TileOperands, strip: ir.Value, offset_bytes: ir.Value, row_bytes: int) -> list[ir.Value]:
    b = tile.b
    first = tile.input(strip, offset_bytes)
    return [broadcast(b, read(b, shift(b, first, row * row_bytes), I32), LANES) for row in range(tile.num_rows)]
