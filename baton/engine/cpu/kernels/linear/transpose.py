"""Pack plain floats in one compiled pass. `Format.pack` states the layouts, and a test holds the two together.

The formats here are made of words of 32 bits, so packing picks a matrix's rows and transposes squares of words.
"""

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.dots import WORDS
from baton.engine.cpu.kernels.base.jit import I16, I32, I64, Array, emitted, entry
from baton.engine.cpu.kernels.base.tiles import LANES, PANEL, STRIP
from baton.engine.cpu.kernels.base.vector import broadcast, constant, pointer_to, read, seen_by_kernels, shift, write
from baton.engine.cpu.kernels.linear.formats import GROUP, BFloat16, BFloat16Dot, Format

_SOURCES = {Format: ("float32",), BFloat16: ("bfloat16",), BFloat16Dot: ("bfloat16", "float32")}


def can_transpose(form: Format, values: np.ndarray) -> bool:
    return values.dtype.name in _SOURCES.get(type(form), ()) and values.strides[1] == values.itemsize


def transposed(form: Format, values: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return `form.pack(take(values, features))`. The features are whole groups, and the columns whole strips."""
    if features.max() >= len(values):
        raise IndexError(f"a matrix of {len(values)} features has no feature {features.max()}")
    groups = np.empty((len(features) // GROUP, values.shape[1] // STRIP * form.strip_bytes), np.uint8)
    # A word of BFloat16 has two features, and one of BFloat16Dot has two columns.
    per_panel = LANES if type(form) is BFloat16 else PANEL
    per_strip = STRIP // 2 if type(form) is BFloat16Dot else STRIP
    out = groups.view(form.marker).reshape(len(groups), -1, GROUP // PANEL, per_strip, per_panel)
    # Numba would compile once more for an array that is read-only or has gaps, so it gets an address and a type.
    _transpose((values.ctypes.data, values.strides[0]), seen_by_kernels(np.empty(0, values.dtype)), features, out)
    return groups


@entry
def _transpose(source: tuple[int, int], like: np.ndarray, features: np.ndarray, out: np.ndarray) -> None:
    """`source` is the matrix's address, and the bytes from one row to the next. Its floats have the type of `like`."""
    num_groups, num_strips, num_panels, per_strip, per_panel = out.shape
    for group in range(num_groups):
        for panel in range(num_panels):
            for lane in range(0, per_panel, LANES):
                first = group * GROUP + panel * PANEL + lane
                for strip in range(num_strips):
                    for word in range(0, per_strip, LANES):
                        place = group, strip, panel, word, lane
                        _transpose_square(source, like, features, first, strip * per_strip + word, out, place)


@emitted(types.void)
def _transpose_square(
    b: ir.IRBuilder,
    source: list[ir.Value],
    like: Array,
    features: Array,
    first: ir.Value,
    word: ir.Value,
    out: Array,
    place: list[ir.Value],
) -> None:
    """Take `LANES` words from `word` on, of the features from `first` on, and write them at `place`."""
    address, row_bytes = source

    def words_of(offset: int) -> ir.Value:
        feature = b.load(features.at(b.add(first, I64(offset))))
        is_real = b.icmp_signed(">=", feature, I64(0))
        row = pointer_to(b, b.add(address, b.mul(b.select(is_real, feature, I64(0)), row_bytes)))
        if out.dtype == BFloat16.marker:
            words = b.zext(read(b, shift(b, row, b.mul(word, I64(2))), ir.VectorType(I16, LANES)), WORDS)
        elif out.dtype == BFloat16Dot.marker and like.dtype == "float32":
            words = _rounded_pairs(b, shift(b, row, b.mul(word, I64(8))))
        else:
            words = read(b, shift(b, row, b.mul(word, I64(4))), WORDS)
        return b.and_(words, broadcast(b, b.sext(is_real, I32), LANES))

    rows = [words_of(offset) for offset in range(LANES)]
    if out.dtype == BFloat16.marker:
        rows = [b.or_(low, b.shl(words_of(LANES + at), constant(I32, LANES, 16))) for at, low in enumerate(rows)]
    for index, row in enumerate(columns_of(b, rows)):
        write(b, b.gep(out.at(*place), [b.mul(out.size(4), I64(index))]), row)


def columns_of(b: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose `LANES` registers, by interleaving the first half of them with the second, log2(LANES) times over."""
    halves = np.arange(2 * LANES).reshape(2, LANES).T.reshape(2, LANES).tolist()
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
        rows = [b.shuffle_vector(*pair, WORDS(half)) for pair in pairs for half in halves]
    return rows


def _rounded_pairs(b: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Round twice `LANES` floats to bfloat16 as ml_dtypes does: ties go to even, and a NaN keeps only its sign."""

    def each(value: int) -> ir.Value:
        return constant(I32, 2 * LANES, value)

    bits = read(b, pointer, ir.VectorType(I32, 2 * LANES))
    high = b.lshr(bits, each(16))
    rounded = b.lshr(b.add(bits, b.add(b.and_(high, each(1)), each(0x7FFF))), each(16))
    is_nan = b.icmp_unsigned(">", b.and_(bits, each(0x7FFFFFFF)), each(0x7F800000))
    halves = b.select(is_nan, b.or_(b.and_(high, each(0x8000)), each(0x7FC0)), rounded)
    return b.bitcast(b.trunc(halves, ir.VectorType(I16, 2 * LANES)), WORDS)
