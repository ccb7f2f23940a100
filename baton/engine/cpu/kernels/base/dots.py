"""The instructions that add several products into each lane, and what replaces them on a processor that lacks them."""

from collections.abc import Callable, Iterable

from llvmlite import ir

from baton.engine.cpu.kernels.base.jit import FEATURES, I8, I16, I32, I64, call
from baton.engine.cpu.kernels.base.tiles import LANES, REGISTER, STRIP, Sums, loop
from baton.engine.cpu.kernels.base.vector import constant, multiply_add

WORDS = ir.VectorType(I32, LANES)
_SHORTS = ir.VectorType(I16, 2 * LANES)
_BYTES = ir.VectorType(I8, 4 * LANES)

HAS_BFLOAT16 = {"avx512f", "avx512bf16"} <= FEATURES
HAS_INT8 = ("avx512bw" if LANES == 16 else "avx2") in FEATURES
HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
QUADS = STRIP // 4  # a word holds four terms
LARGEST_INPUT = 127

# Given a quad's place in the strip, this returns a register of weights for each vector, and of inputs for each row.
QuadOperands = Callable[[ir.Value], tuple[list[ir.Value], list[ir.Value]]]


def _x86(name: str) -> str:
    return f"llvm.x86.avx512.{name}.512" if LANES == 16 else f"llvm.x86.avx2.{name}"


def halves_of(b: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    """Widen the low bfloat16 of each word, and the high one."""
    halves = b.shl(words, constant(I32, LANES, 16)), b.and_(words, constant(I32, LANES, -(1 << 16)))
    return [b.bitcast(half, REGISTER) for half in halves]


def add_bfloat16_pairs(b: ir.IRBuilder, sums: Sums, weights: list[ir.Value], inputs: list[ir.Value]) -> None:
    """Add two products to each sum: first that of the words' high halves, and then that of the low ones."""
    if HAS_BFLOAT16:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        sums.update(lambda row, vector, value: call(b, name, REGISTER, value, weights[vector], inputs[row]))
        return

    def add_half(half: int) -> None:
        right = [halves_of(b, each)[half] for each in weights]
        left = [halves_of(b, each)[half] for each in inputs]
        sums.update(lambda row, vector, value: multiply_add(b, left[row], right[vector], value))

    add_half(1)
    add_half(0)


def look_up(b: ir.IRBuilder, table: ir.Value, codes: ir.Value) -> ir.Value:
    """Replace each byte of `codes`, which is below 16, by that one of the 16 bytes of `table`."""
    count = codes.type.count

    def picked(left: ir.Value, right: ir.Value, places: Iterable[int]) -> ir.Value:
        chosen = list(places)
        return b.shuffle_vector(left, right, ir.VectorType(I32, len(chosen))(chosen))

    if count > (_BYTES.count if HAS_INT8 else table.type.count):
        halves = (picked(codes, codes, range(at, at + count // 2)) for at in (0, count // 2))
        low, high = (look_up(b, table, half) for half in halves)
        return picked(low, high, range(count))
    if HAS_INT8:
        repeated = picked(table, table, (at % table.type.count for at in range(count)))
        return call(b, _x86("pshuf.b"), _BYTES, repeated, codes)
    result = codes.type(ir.Undefined)  # LLVM knows this pattern as other processors' instruction for tables
    for at in map(I32, range(count)):
        result = b.insert_element(result, b.extract_element(table, b.extract_element(codes, at)), at)
    return result


def strip_dots(
    b: ir.IRBuilder, shape: tuple[int, int], operands: QuadOperands, largest_weight: int, num_quads: int = QUADS
) -> Sums:
    """Multiply up to a strip of unsigned weights by signed inputs, all of one byte. `shape` is (rows, vectors).

    The sums are exact, so every processor gets the same ones. Without VNNI, small weights are quickest summed in
    16 bits. A lane of that size takes two products of each quad, so it has room for eight quads of weights up to 16.
    """
    dots = Sums(b, *shape, WORDS)
    room = (2**15 - 1) // (2 * LARGEST_INPUT * largest_weight)
    if HAS_VNNI or not room:
        with loop(b, num_quads) as quad:
            weights, inputs = operands(quad)
            dots.update(lambda row, vector, value: _add_quad(b, value, weights[vector], inputs[row]))
        return dots

    def add_in_shorts(first: int, stop: int) -> None:
        shorts = Sums(b, *shape, _SHORTS)
        with loop(b, stop, I64(first)) as quad:
            weights, inputs = ([b.bitcast(word, _BYTES) for word in each] for each in operands(quad))
            name = _x86("pmaddubs.w" if LANES == 16 else "pmadd.ub.sw")
            shorts.update(lambda row, vector, value: b.add(value, call(b, name, _SHORTS, weights[vector], inputs[row])))
        ones = constant(I16, 2 * LANES, 1)
        dots.update(lambda row, vector, value: b.add(value, _pair_sums(b, shorts.get(row, vector), ones)))

    for first in range(0, num_quads, room):
        add_in_shorts(first, min(first + room, num_quads))
    return dots


def _pair_sums(b: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Multiply numbers of 16 bits, and add each two neighbours into a word."""
    return call(b, _x86("pmaddw.d" if LANES == 16 else "pmadd.wd"), WORDS, left, right)


def _add_quad(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
    if HAS_VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, weights, inputs)
    weights, inputs = b.bitcast(weights, _SHORTS), b.bitcast(inputs, _SHORTS)
    eight = constant(I16, 2 * LANES, 8)
    even = _pair_sums(b, b.and_(weights, constant(I16, 2 * LANES, 0xFF)), b.ashr(b.shl(inputs, eight), eight))
    odd = _pair_sums(b, b.lshr(weights, eight), b.ashr(inputs, eight))
    return b.add(sums, b.add(even, odd))
