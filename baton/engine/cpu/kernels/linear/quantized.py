"""The formats that keep a quantized checkpoint's weights at their stored size, and the table of all formats."""

import ml_dtypes
import numpy as np
from llvmlite import ir

from baton.engine.cpu.kernels.base.dots import (
    QUADS,
    WORDS,
    look_up,
    strip_dots,
)
from baton.engine.cpu.kernels.base.jit import F32, I8, I16, I32, I64
from baton.engine.cpu.kernels.base.tiles import (
    LANES,
    LINE_BYTES,
    PANEL,
    REGISTER,
    STRIP,
    Sums,
    loop,
)
from baton.engine.cpu.kernels.base.vector import (
    FLOAT8_GAIN,
    WIDTH,
    broadcast,
    constant,
    float8_as_halves,
    multiply_add,
    prefetch_line,
    read,
    shift,
)
from baton.engine.cpu.kernels.linear.formats import (
    GROUP,
    BFloat16,
    BFloat16Dot,
    Float16,
    Format,
    Int8,
    Int8Dot,
    Int8Inputs,
    TileOperands,
    in_groups,
    input_words,
    weight_words,
)
from baton.engine.cpu.kernels.linear.inputs import FLOAT4_ZERO, HALF, HALVES_WIDTH, INT8, SCALE_AT, SUM_AT
from baton.models.formats.matrix import MIDDLE_CODE, Matrix


class Float8(Format):
    """FP8 as a checkpoint has it. The matmul scales the sums of each run of strips."""

    marker = "int16"
    weight_bytes = 1
    factors = (FLOAT8_GAIN,) * GROUP

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return in_groups(weight.view(np.uint8))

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
        return in_groups((codes[:, 0::2] | codes[:, 1::2] << 4).view(np.uint16), per_strip=STRIP // 4)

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


class _InQuads(Format):
    """Codes of four bits, as `_in_quads` lays them out."""

    @property
    def strip_bytes(self) -> int:
        return GROUP * STRIP // 2

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return _in_quads(weight)


class FourBitsDot(_InQuads, Int8Inputs):
    """The codes of `FourBits`, with inputs in int8."""

    marker = "int64"
    zero = MIDDLE_CODE
    largest_weight = 15

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b

        def weights(quad: ir.Value) -> list[ir.Value]:
            return [self._decode(b, codes) for codes in _quad_codes(tile, strip, quad, QUADS)]

        with loop(b, tile.num_strips) as strip:
            self._add_strip(tile, sums, strip, weights)

    def _decode(self, b: ir.IRBuilder, codes: ir.Value) -> ir.Value:
        return codes


class Float4Dot(FourBitsDot):
    """MXFP4 with inputs in int8. The sums are of twice its values."""

    marker = "complex64"
    zero = FLOAT4_ZERO
    largest_weight = 2 * FLOAT4_ZERO

    def _decode(self, b: ir.IRBuilder, codes: ir.Value) -> ir.Value:
        return _doubled_float4s(b, codes, FLOAT4_ZERO)

    def _scales_and_zeros(self, tile: TileOperands, strip: ir.Value) -> tuple[list[ir.Value], list[ir.Value]]:
        scales, zeros = super()._scales_and_zeros(tile, strip)
        return [tile.b.fmul(each, REGISTER([0.5] * LANES)) for each in scales], zeros


class ShuffledFourBits(_InQuads):
    """Codes whose groups' columns lie apart, so each term looks up its own scales and zeros. It takes floats."""

    marker = "timedelta64[s]"

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        stored = tile.scales
        assert stored is not None
        with loop(b, tile.num_strips) as strip, loop(b, QUADS) as quad:
            words = [read(b, pointer, WORDS) for pointer in tile.weights(strip, quad, QUADS, 4 * LANES)]
            inputs = tile.input(strip, b.mul(quad, I64(16)))
            first_column = b.add(b.mul(strip, I64(STRIP)), b.mul(quad, I64(4)))
            for term in range(4):
                column = b.add(first_column, I64(term))
                scales = stored.read(tile, stored.scales, column, prefetches=term == 0)
                zeros = [constant(F32, LANES, MIDDLE_CODE)] * len(scales)
                if stored.zeros:
                    zeros = stored.read(tile, stored.zeros, column, prefetches=term == 0)
                shifted = [b.lshr(word, constant(I32, LANES, 8 * term + at)) for word in words for at in (0, 4)]
                codes = [b.sitofp(b.and_(each, constant(I32, LANES, 0xF)), REGISTER) for each in shifted]
                weights = [
                    b.fmul(b.fsub(code, zero), scale) for code, zero, scale in zip(codes, zeros, scales, strict=True)
                ]
                sums.add_products(shift(b, inputs, 4 * term), weights)


class Nvfp4(Format):
    """NVFP4, whose scales lie among its weights. Each feature's own scale follows each slice.

    A panel of a strip is nine steps of equal size: the FP8 scales of the strip's halves, and then its eight quads.
    """

    marker = "timedelta64[ms]"
    scale_bytes = 4

    @property
    def strip_bytes(self) -> int:
        return GROUP * (STRIP // 2 + 2)

    def pack_slice(self, matrix: Matrix, columns: slice) -> np.ndarray:
        assert matrix.scales is not None and matrix.feature_scales is not None
        codes = _in_quads(matrix.values[:, columns])
        scales = in_groups(matrix.scales[:, columns.start // HALF : columns.stop // HALF].view(np.uint8), per_strip=2)
        panels = np.concatenate([scales.reshape(-1, 2 * PANEL), codes.reshape(-1, QUADS * 2 * PANEL)], axis=1)
        # A tile sees values that are twice too large, and scales that are `FLOAT8_GAIN` times too small.
        feature_scales = matrix.feature_scales * np.float32(FLOAT8_GAIN / 2)
        return np.concatenate(
            [panels.reshape(len(codes), -1), feature_scales.reshape(-1, GROUP).view(np.uint8)], axis=1
        )

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        b = tile.b
        with loop(b, tile.num_strips) as strip:
            panels = tile.weights(strip, I64(0), 1 + QUADS, 2 * PANEL)
            with loop(b, 2) as half:
                halves = [float8_as_halves(b, shift(b, panel, b.mul(half, I64(PANEL))), PANEL) for panel in panels]
                self._add_half(tile, sums, strip, half, [scales for each in halves for scales in _from_halves(b, each)])
        self._scale_features(tile, sums)

    def _add_half(
        self, tile: TileOperands, sums: Sums, strip: ir.Value, half: ir.Value, scales: list[ir.Value]
    ) -> None:
        b = tile.b
        with loop(b, QUADS // 2) as index:
            quad = b.add(b.mul(half, I64(QUADS // 2)), index)
            words = self._quad(tile, strip, quad, zero=0)
            inputs = tile.input(strip, b.mul(quad, I64(16)))
            for term in range(4):
                on_top = [b.shl(word, constant(I32, LANES, 24 - 8 * term)) for word in words]
                values = [b.sitofp(b.ashr(each, constant(I32, LANES, 24)), REGISTER) for each in on_top]
                weights = [b.fmul(value, scale) for value, scale in zip(values, scales, strict=True)]
                sums.add_products(shift(b, inputs, 4 * term), weights)

    @staticmethod
    def _quad(tile: TileOperands, strip: ir.Value, quad: ir.Value, zero: int) -> list[ir.Value]:
        codes = _quad_codes(tile, strip, tile.b.add(quad, I64(1)), 1 + QUADS)
        return [_doubled_float4s(tile.b, each, zero) for each in codes]


class Nvfp4Dot(Nvfp4):
    """NVFP4 with inputs in int8. Each half of a strip is summed in whole numbers, and then scaled and added."""

    marker = "timedelta64[us]"
    input_dtype = INT8
    input_width = HALVES_WIDTH
    tile_rows = Int8Inputs.tile_rows

    def _add_half(
        self, tile: TileOperands, sums: Sums, strip: ir.Value, half: ir.Value, scales: list[ir.Value]
    ) -> None:
        b = tile.b

        def inputs_at(offset: ir.Value) -> list[ir.Value]:
            return input_words(tile, strip, offset, HALVES_WIDTH)

        def operands(index: ir.Value) -> tuple[list[ir.Value], list[ir.Value]]:
            quad = b.add(b.mul(half, I64(QUADS // 2)), index)
            return self._quad(tile, strip, quad, FLOAT4_ZERO), inputs_at(b.mul(quad, I64(4)))

        dots = strip_dots(b, (tile.num_rows, len(scales)), operands, 2 * FLOAT4_ZERO, num_quads=QUADS // 2)
        input_scales = [b.bitcast(word, REGISTER) for word in inputs_at(I64(SCALE_AT))]
        excesses = [b.bitcast(word, REGISTER) for word in inputs_at(b.add(I64(SUM_AT), b.mul(half, I64(4))))]

        def add(row: int, vector: int, value: ir.Value) -> ir.Value:
            exact = b.fsub(b.sitofp(dots.get(row, vector), REGISTER), excesses[row])
            return multiply_add(b, exact, b.fmul(scales[vector], input_scales[row]), value)

        sums.update(add)


class StoredInt8(Format):
    """A checkpoint's int8. The matmul scales the sums of each run of strips."""

    marker = "timedelta64[ns]"
    weight_bytes = 1
    factors = (1.0,) * GROUP

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return in_groups(weight)

    def widen(self, b: ir.IRBuilder, pointer: ir.Value) -> list[ir.Value]:
        return Int8().widen(b, pointer)


class StoredInt8Dot(Int8Inputs):
    """The same weights, with inputs in int8."""

    marker = "timedelta64[ps]"
    weight_bytes = 1
    zero = Int8Dot.zero
    largest_weight = Int8Dot.largest_weight

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return in_groups((weight.view(np.uint8) ^ 0x80).view(np.uint32), per_strip=QUADS)

    def multiply(self, tile: TileOperands, sums: Sums) -> None:
        with loop(tile.b, tile.num_strips) as strip:
            self._add_strip(tile, sums, strip, lambda quad: weight_words(tile, strip, quad, QUADS))


_KINDS = (
    *(Format, Float16, BFloat16, BFloat16Dot, Int8, Int8Dot),
    *(Float8, StoredInt8, StoredInt8Dot, Float4, Float4Dot, Nvfp4, Nvfp4Dot, FourBits, FourBitsDot, ShuffledFourBits),
)
FORMATS = {kind.marker: kind() for kind in _KINDS}


def _in_quads(codes: np.ndarray) -> np.ndarray:
    """Pack codes so that a word has four terms, and each of its bytes a code for each of a panel's two registers."""
    pairs = codes.view(np.uint8).reshape(-1, 2, LANES, codes.shape[1])
    both = np.ascontiguousarray(pairs[:, 0] | pairs[:, 1] << 4).reshape(-1, codes.shape[1])
    return in_groups(both.view(np.uint32), per_panel=LANES, per_strip=QUADS)


def _quad_codes(tile: TileOperands, strip: ir.Value, step: ir.Value, num_steps: int) -> list[ir.Value]:
    """Read one step of what `_in_quads` packs. Each vector of the tile gets a register with a code in each byte."""
    b = tile.b
    words = [read(b, pointer, WORDS) for pointer in tile.weights(strip, step, num_steps, 4 * LANES)]
    codes = [each for word in words for each in (word, b.lshr(word, constant(I32, LANES, 4)))]
    return [b.and_(each, constant(I32, LANES, 0x0F0F0F0F)) for each in codes]


def _doubled_float4s(b: ir.IRBuilder, codes: ir.Value, zero: int) -> ir.Value:
    """Replace each byte's code by twice its value, which is a whole number from -12 to 12, plus `zero`."""
    values = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn)
    table = ir.VectorType(I8, len(values))([int(2 * float(value)) + zero for value in values])
    return b.bitcast(look_up(b, table, b.bitcast(codes, ir.VectorType(I8, 4 * LANES))), WORDS)


def _from_halves(b: ir.IRBuilder, bits: ir.Value) -> list[ir.Value]:
    """A panel's two registers, from the bits of float16s."""
    halves = b.bitcast(bits, ir.VectorType(ir.HalfType(), PANEL))
    lanes = [ir.VectorType(I32, LANES)(list(range(at, at + LANES))) for at in (0, LANES)]
    return [b.fpext(b.shuffle_vector(halves, halves, each), REGISTER) for each in lanes]
