"""The number formats of matmul: how weights are packed, how inputs are stored, and how a tile multiplies them.

A matrix [N, K] is packed as groups of `GROUP` output features, each one run of memory and one task.
A group is [strips, panels, k within the strip, `PANEL` features]. The dtype of the packed array
tells the compiler its format.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import F32, FEATURES, I8, I16, I32, I64, Array, call, emitted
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
    FLOAT8_GAIN,
    FLOAT16,
    FLOATS,
    WIDTH,
    broadcast,
    constant,
    float8_as_halves,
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
_DOT = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"  # of unsigned bytes and signed ones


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

    def input(self, strip: ir.Value, offset_bytes: ir.Value) -> ir.Value:
        return shift(self.b, self.inputs, self.b.add(self.b.mul(strip, self.strip_bytes), offset_bytes))

    def weights(self, strip: ir.Value, step: ir.Value, num_steps: int, step_bytes: int) -> list[ir.Value]:
        """Each panel's address at one of a strip's steps. Prefetches as it goes."""
        b = self.b
        panel_bytes = num_steps * step_bytes
        num_bytes = self.num_panels * step_bytes
        read_bytes = b.mul(b.add(b.mul(strip, I64(num_steps)), step), I64(num_bytes))
        ahead = shift(b, self.ahead, b.lshr(b.mul(read_bytes, self.ahead_pace), I64(8)))
        for line in range(0, num_bytes, LINE_BYTES):
            prefetch_line(b, shift(b, ahead, line))
        panel = b.add(b.mul(strip, I64(GROUP // PANEL)), self.first_panel)
        first = shift(b, self.group, b.add(b.mul(panel, I64(panel_bytes)), b.mul(step, I64(step_bytes))))
        return [shift(b, first, index * panel_bytes) for index in range(self.num_panels)]


class Format:
    """Float32 weights, and the base of every format that widens its weights to float32."""

    marker = "float32"  # the dtype of the packed array
    weight_bytes = 4
    factors: tuple[float, ...] = ()  # of a format with scales: what the sum of each feature of a group still lacks
    digits = 1  # the rows of a tile that one row of inputs takes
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
        return _groups(weight.astype(np.float32, copy=False))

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


class Float16(Format):
    marker = FLOAT16
    weight_bytes = 2

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return _groups(weight.view(np.uint16))


class BFloat16(Format):
    """Features i and i + LANES share a word, so a shift and a mask widen them."""

    marker = "uint32"
    weight_bytes = 2
    squeezable = True

    def pack(self, weight: np.ndarray) -> np.ndarray:
        halves = weight.view(np.uint16).reshape(-1, 2, LANES, weight.shape[1])
        words = halves[:, 0] | halves[:, 1].astype(np.uint32) << 16
        return _groups(words.reshape(-1, weight.shape[1]), per_panel=LANES)

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        words = read(b, pointer, WORDS)
        halves = b.shl(words, constant(I32, LANES, 16)), b.and_(words, constant(I32, LANES, -(1 << 16)))
        return [b.bitcast(half, REGISTER) for half in halves]


class BFloat16Dot(Format):
    """Inputs are rounded to bfloat16 too, and one instruction adds two products to a float32 sum."""

    marker = "int32"
    weight_bytes = 2
    input_dtype = "int16"
    squeezable = True
    available = {"avx512f", "avx512bf16"} <= FEATURES

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return _groups(weight.astype(ml_dtypes.bfloat16, copy=False).view(np.uint32), per_strip=STRIP // 2)

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        with loop(b, tile.num_strips) as strip, loop(b, STRIP // 2) as pair:
            weights = _words(tile, strip, pair, STRIP // 2)
            inputs = _input_words(tile, strip, b.mul(pair, I64(4)), 2 * STRIP)
            sums.update(lambda row, vector, value: call(b, name, REGISTER, value, weights[vector], inputs[row]))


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
        return _groups(rounded)

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        return [b.sitofp(read(b, shift(b, pointer, at), ir.VectorType(I8, LANES)), REGISTER) for at in (0, LANES)]

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        self._multiply_rounded(tile, sums)
        first = b.add(b.mul(tile.num_strips, I64(STRIP * GROUP)), b.mul(tile.first_panel, I64(4 * PANEL)))
        scales = shift(b, tile.group, first)
        sums.update(lambda _, vector, value: b.fmul(value, read(b, shift(b, scales, 4 * LANES * vector), REGISTER)))

    def _multiply_rounded(self, tile: TileOperands, sums: Sums) -> None:
        super().multiply(tile, sums)


class Int8Dot(Int8):
    """Inputs are rounded to 8 bits too, a strip at a time, and one instruction adds four products.

    It takes one unsigned operand, so weights are stored plus 128. A strip of inputs holds its 32
    values, their scale, and the sum that takes the 128s out again.
    """

    marker = "uint8"
    input_dtype = "int8"
    input_width = STRIP + 8
    tile_rows = TILE_ROWS // 2  # each sum needs an integer and a float register
    available = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES

    def _pack_rounded(self, rounded: np.ndarray) -> np.ndarray:
        return _groups((rounded.view(np.uint8) ^ 0x80).view(np.uint32), per_strip=STRIP // 4)

    def _multiply_rounded(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        dots = Sums(tile.b, tile.num_rows, 2 * tile.num_panels, WORDS)
        with loop(b, tile.num_strips) as strip:
            offsets = _input_words(tile, strip, I64(STRIP + 4), self.input_width)
            dots.update(lambda row, *_: offsets[row])
            with loop(b, STRIP // 4) as quad:
                weights = _words(tile, strip, quad, STRIP // 4)
                inputs = _input_words(tile, strip, b.mul(quad, I64(4)), self.input_width)
                dots.update(lambda row, vector, value: call(b, _DOT, WORDS, value, weights[vector], inputs[row]))
            scales = [b.bitcast(word, REGISTER) for word in _input_words(tile, strip, I64(STRIP), self.input_width)]
            sums.update(lambda r, v, value: multiply_add(b, b.sitofp(dots.get(r, v), REGISTER), scales[r], value))


class Float8(Format):
    """FP8 as a checkpoint has it. The matmul scales the sums of each run of strips."""

    marker = "int16"
    weight_bytes = 1
    factors = (FLOAT8_GAIN,) * GROUP

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return _groups(weight.view(np.uint8))

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        return _from_halves(b, float8_as_halves(b, pointer, PANEL))


class Float4(Format):
    """MXFP4's values. A word of 16 bits has four terms of a feature, which shifts and a mask turn into float16s."""

    marker = "float64"
    factors = (2.0**14,) * GROUP  # the exponent's bias is that much less than float16's

    @property
    def strip_bytes(self) -> int:
        return GROUP * STRIP // 2

    def pack(self, weight: np.ndarray) -> np.ndarray:
        codes = weight.view(np.uint8)
        return _groups((codes[:, 0::2] | codes[:, 1::2] << 4).view(np.uint16), per_strip=STRIP // 4)

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        with loop(b, tile.num_strips) as strip, loop(b, STRIP // 4) as quad:
            words = [read(b, p, ir.VectorType(I16, PANEL)) for p in tile.weights(strip, quad, STRIP // 4, 2 * PANEL)]
            inputs = tile.input(strip, b.mul(quad, I64(16)))
            for term in range(4):
                codes = [b.shl(each, constant(I16, PANEL, 12 - 4 * term)) for each in words]
                halves = [
                    b.and_(b.ashr(each, constant(I16, PANEL, 3)), constant(I16, PANEL, ~0x71FF)) for each in codes
                ]
                sums.add_products(shift(b, inputs, 4 * term), [w for each in halves for w in _from_halves(b, each)])


class FourBits(Format):
    """A checkpoint's codes. The matmul takes the zeros out of the sums of each run of strips, and scales them.

    A line of 16 words has two terms of the whole group: one in the words' low halves, and one in the high. A half
    has a code of each vector of features. A mask picks it without a shift, so its sums are 16 ** vector too large.
    """

    marker = "uint64"
    factors = tuple(16.0 ** -(feature // WIDTH) for feature in range(GROUP))

    @property
    def strip_bytes(self) -> int:
        return GROUP * STRIP // 2

    def pack(self, weight: np.ndarray) -> np.ndarray:
        codes = weight.reshape(-1, GROUP // WIDTH, WIDTH, weight.shape[1]).astype(np.uint16)
        words = (codes[:, 0] | codes[:, 1] << 4 | codes[:, 2] << 8 | codes[:, 3] << 12).view(np.uint32)
        return np.ascontiguousarray(words.swapaxes(1, 2)).reshape(len(words), -1).view(np.uint8)

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        per_line = WIDTH // LANES  # registers
        first = b.trunc(b.mul(tile.first_panel, I64(4 * PANEL // WIDTH)), I32)
        masks = [broadcast(b, b.shl(I32(0xF << 4 * v), first), LANES) for v in range(tile.num_panels * PANEL // WIDTH)]
        share = b.mul(tile.ahead_pace, I64(LINE_BYTES * tile.num_panels * PANEL // GROUP))
        with loop(b, tile.num_strips) as strip, loop(b, STRIP // 4) as quad:
            inputs = tile.input(strip, b.mul(quad, I64(16)))
            for pair in range(2):
                line = b.add(b.add(b.mul(strip, I64(STRIP // 2)), b.mul(quad, I64(2))), I64(pair))
                prefetch_line(b, shift(b, tile.ahead, b.lshr(b.mul(line, share), I64(8))))
                pointer = shift(b, tile.group, b.mul(line, I64(LINE_BYTES)))
                low = [read(b, shift(b, pointer, 4 * LANES * part), WORDS) for part in range(per_line)]
                for term, words in enumerate([low, [b.lshr(each, constant(I32, LANES, 16)) for each in low]]):
                    weights = [b.sitofp(b.and_(each, mask), REGISTER) for mask in masks for each in words]
                    sums.add_products(shift(b, inputs, 4 * (2 * pair + term)), weights)


class FourBitsDot(FourBits):
    """The same codes, where one instruction adds four products of bytes. That takes a third of the instructions.

    The inputs of a run become whole numbers of three bytes, which hold as much as a float32 sum of them does.
    A byte of weights has a code for each of a panel's two registers, the second's 16 times too large.
    """

    marker = "int64"
    factors = tuple(16.0 ** -(feature // LANES % 2) for feature in range(GROUP))
    digits = 3
    input_dtype = "int8"
    available = Int8Dot.available

    def pack(self, weight: np.ndarray) -> np.ndarray:
        pairs = weight.reshape(-1, 2, LANES, weight.shape[1])
        codes = (pairs[:, 0] | pairs[:, 1] << 4).reshape(-1, weight.shape[1])
        return _groups(codes.view(np.uint32), per_panel=LANES, per_strip=STRIP // 4)

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        dots = Sums(b, tile.num_rows, 2 * tile.num_panels, WORDS)
        masks = [constant(I32, LANES, mask) for mask in (0x0F0F0F0F, ~0x0F0F0F0F)]
        with loop(b, tile.num_strips) as strip, loop(b, STRIP // 4) as quad:
            pointers = tile.weights(strip, quad, STRIP // 4, 4 * LANES)
            weights = [b.and_(read(b, pointer, WORDS), mask) for pointer in pointers for mask in masks]
            inputs = _input_words(tile, strip, b.mul(quad, I64(4)), STRIP)
            dots.update(lambda row, vector, value: call(b, _DOT, WORDS, value, weights[vector], inputs[row]))
        sums.update(lambda row, vector, _: b.sitofp(dots.get(row, vector), REGISTER))


_KINDS = Format, Float16, BFloat16, BFloat16Dot, Int8, Int8Dot, Float8, Float4, FourBits, FourBitsDot
FORMATS = {kind.marker: kind() for kind in _KINDS}


def _groups(matrix: np.ndarray, per_panel: int = PANEL, per_strip: int = STRIP) -> np.ndarray:
    """Where an element holds several weights, a panel has fewer rows or a strip fewer columns."""
    tiles = matrix.reshape(-1, GROUP // PANEL, per_panel, matrix.shape[1] // per_strip, per_strip)
    return np.ascontiguousarray(tiles.transpose(0, 3, 1, 4, 2)).reshape(len(tiles), -1).view(np.uint8)


def _from_halves(b: ir.IRBuilder, bits: ir.Value) -> list[ir.Value]:
    """A panel's two registers, from the bits of float16s."""
    halves = b.bitcast(bits, ir.VectorType(ir.HalfType(), PANEL))
    lanes = [ir.VectorType(I32, LANES)(list(range(at, at + LANES))) for at in (0, LANES)]
    return [b.fpext(b.shuffle_vector(halves, halves, each), REGISTER) for each in lanes]


def _words(tile: TileOperands, strip: ir.Value, step: ir.Value, num_steps: int) -> list[ir.Value]:
    pointers = tile.weights(strip, step, num_steps, 4 * PANEL)
    return [read(tile.b, shift(tile.b, pointer, 4 * at), WORDS) for pointer in pointers for at in (0, LANES)]


def _input_words(tile: TileOperands, strip: ir.Value, offset_bytes: ir.Value, row_bytes: int) -> list[ir.Value]:
    b = tile.b
    first = tile.input(strip, offset_bytes)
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
