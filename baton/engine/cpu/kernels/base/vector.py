"""A vector of 16 floats for kernels to compute with. LLVM splits it to fit the registers."""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from baton.engine.cpu.kernels.base.jit import F32, I8, I16, I32, I64, Array, call, emitted, inlined

WIDTH = 16
FLOATS = ir.VectorType(F32, WIDTH)

# Numba has no narrow floats, so arrays of them are viewed as integers.
FLOAT16 = "uint16"
BFLOAT16 = "int16"
FLOAT8 = "int8"  # e4m3
FLOAT8_GAIN = 256.0  # its exponent's bias is 8 less than float16's
_FLOAT8_MAX = 448.0
_VIEWS = {"float16": FLOAT16, "bfloat16": BFLOAT16, "float8_e4m3fn": FLOAT8, "float32": "float32"}


def seen_by_kernels(floats: np.ndarray) -> np.ndarray:
    return floats.view(_VIEWS[floats.dtype.name])


class _VectorType(types.Type):
    pass


vector = _VectorType("vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def constant(element: ir.Type, lanes: int, value: float) -> ir.Constant:
    return ir.VectorType(element, lanes)([value] * lanes)


def broadcast(b: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    first = b.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return b.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def shift(b: ir.IRBuilder, pointer: ir.Value, num_bytes: ir.Value | int) -> ir.Value:
    """The address `num_bytes` past `pointer`."""
    return b.gep(b.bitcast(pointer, I8.as_pointer()), [I64(num_bytes) if isinstance(num_bytes, int) else num_bytes])


def pointer_to(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.inttoptr(address, I8.as_pointer())


def read(b: ir.IRBuilder, pointer: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def write(b: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def read_floats(b: ir.IRBuilder, pointer: ir.Value, dtype: str, lanes: int) -> ir.Value:
    floats = ir.VectorType(F32, lanes)
    if dtype == FLOAT16:
        return b.fpext(read(b, pointer, ir.VectorType(ir.HalfType(), lanes)), floats)
    if dtype == BFLOAT16:
        words = b.zext(read(b, pointer, ir.VectorType(I16, lanes)), ir.VectorType(I32, lanes))
        return b.bitcast(b.shl(words, constant(I32, lanes, 16)), floats)
    if dtype == FLOAT8:
        halves = float8_as_halves(b, pointer, lanes)
        nan = b.and_(b.add(halves, constant(I16, lanes, 0x80)), constant(I16, lanes, 0x4000))  # seven ones carry
        widened = b.fpext(b.bitcast(b.or_(halves, nan), ir.VectorType(ir.HalfType(), lanes)), floats)
        return b.fmul(widened, constant(F32, lanes, FLOAT8_GAIN))
    if dtype == "uint8":
        return b.uitofp(read(b, pointer, ir.VectorType(I8, lanes)), floats)
    return read(b, pointer, floats)


def float8_as_halves(b: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    """The bits of float16s that are `FLOAT8_GAIN` times too small. A NaN becomes a number."""
    words = b.sext(read(b, pointer, ir.VectorType(I8, lanes)), ir.VectorType(I16, lanes))
    return b.and_(b.shl(words, constant(I16, lanes, 7)), constant(I16, lanes, ~0x4000))


def narrow(b: ir.IRBuilder, floats: ir.Value, dtype: str) -> ir.Value:
    """Round to the nearest value of `dtype`, ties to even."""
    shorts = ir.VectorType(I16, WIDTH)
    if dtype == FLOAT16:
        return b.bitcast(b.fptrunc(floats, ir.VectorType(ir.HalfType(), WIDTH)), shorts)
    if dtype == BFLOAT16:
        bits = b.bitcast(floats, ir.VectorType(I32, WIDTH))
        sixteen = constant(I32, WIDTH, 16)
        odd = b.and_(b.lshr(bits, sixteen), constant(I32, WIDTH, 1))
        rounded = b.trunc(b.lshr(b.add(bits, b.add(odd, constant(I32, WIDTH, 0x7FFF))), sixteen), shorts)
        return b.select(b.fcmp_unordered("uno", floats, floats), constant(I16, WIDTH, 0x7FC0), rounded)
    return _narrow_to_float8(b, floats) if dtype == FLOAT8 else floats


def _narrow_to_float8(b: ir.IRBuilder, floats: ir.Value) -> ir.Value:
    """What is too large becomes the largest."""
    words = ir.VectorType(I32, WIDTH)

    def integers(value: int) -> ir.Value:
        return constant(I32, WIDTH, value)

    size = call(b, "llvm.fabs.v16f32", FLOATS, floats)
    size = b.select(
        b.fcmp_ordered("<", size, constant(F32, WIDTH, _FLOAT8_MAX)), size, constant(F32, WIDTH, _FLOAT8_MAX)
    )
    bits = b.bitcast(size, words)
    odd = b.and_(b.lshr(bits, integers(20)), integers(1))
    normal = b.sub(b.lshr(b.add(bits, b.add(odd, integers(2**19 - 1))), integers(20)), integers(120 << 3))
    small = b.fptosi(call(b, "llvm.rint.v16f32", FLOATS, b.fmul(size, constant(F32, WIDTH, 2.0**9))), words)
    code = b.select(b.fcmp_ordered("<", size, constant(F32, WIDTH, 2.0**-6)), small, normal)
    code = b.select(b.fcmp_unordered("uno", floats, floats), integers(0x7F), code)
    sign = b.and_(b.lshr(b.bitcast(floats, words), integers(24)), integers(0x80))
    return b.trunc(b.or_(code, sign), ir.VectorType(I8, WIDTH))


def fold(b: ir.IRBuilder, value: ir.Value, combine: Any) -> ir.Value:
    """Combine the lanes in a fixed tree."""
    while (half := value.type.count // 2) > 0:
        lanes = ir.VectorType(I32, half)
        low, high = (b.shuffle_vector(value, value, lanes(list(range(at, at + half)))) for at in (0, half))
        value = combine(b, low, high)
    return b.extract_element(value, I32(0))


def larger(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The larger in each lane; `y` where either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def prefetch_line(b: ir.IRBuilder, pointer: ir.Value, level: int = 2) -> None:
    """Start to load a line into the cache of that level."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(pointer, I8.as_pointer()), I32(0), I32(4 - level), I32(1))


@emitted(vector)
def load(b: ir.IRBuilder, array: Array, *index: ir.Value) -> ir.Value:
    return read_floats(b, array.at(*index), array.dtype, WIDTH)


@emitted(types.void)
def store(b: ir.IRBuilder, value: ir.Value, array: Array, *index: ir.Value) -> None:
    write(b, array.at(*index), narrow(b, value, array.dtype))


@emitted(types.void)
def store_column(b: ir.IRBuilder, value: ir.Value, array: Array, *index: ir.Value) -> None:
    """Store the lanes `WIDTH` elements apart."""
    narrowed = narrow(b, value, array.dtype)
    first = array.at(*index)
    for lane in range(WIDTH):
        write(b, b.gep(first, [I64(lane * WIDTH)]), b.extract_element(narrowed, I32(lane)))


@emitted(vector)
def splat(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return broadcast(b, value, WIDTH)


@emitted(vector)
def maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return larger(b, x, y)


@emitted(vector)
def minimum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """`y` where either is NaN."""
    return b.select(b.fcmp_ordered("<", x, y), x, y)


@emitted(vector)
def fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return multiply_add(b, x, y, z)


@emitted(types.float32)
def total(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return fold(b, value, ir.IRBuilder.fadd)


@emitted(types.float32)
def largest(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return fold(b, value, larger)


@emitted(vector)
def keep_first(b: ir.IRBuilder, value: ir.Value, count: ir.Value, other: ir.Value) -> ir.Value:
    """The first `count` lanes of `value`, and the number `other` in the rest."""
    lanes = ir.VectorType(I32, WIDTH)(list(range(WIDTH)))
    kept = b.icmp_signed("<", lanes, broadcast(b, b.trunc(count, I32), WIDTH))
    return b.select(kept, value, broadcast(b, other, WIDTH))


@emitted(vector)
def keep_from(b: ir.IRBuilder, value: ir.Value, key: ir.Value, floor: ir.Value, other: ir.Value) -> ir.Value:
    """`value` in the lanes where `key` is at least the number `floor`, and the number `other` in the rest."""
    return b.select(b.fcmp_ordered(">=", key, broadcast(b, floor, WIDTH)), value, broadcast(b, other, WIDTH))


@emitted(types.boolean)
def any_above(b: ir.IRBuilder, value: ir.Value, floor: ir.Value) -> ir.Value:
    above = b.fcmp_ordered(">", value, broadcast(b, floor, WIDTH))
    return b.icmp_unsigned("!=", b.bitcast(above, I16), I16(0))


@emitted(vector)
def exp(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """e ** x as 2 ** n * e ** r, with a Taylor series in r. It is 0 below -87, and NaN stays NaN."""

    def floats(value: float) -> ir.Value:
        return constant(F32, WIDTH, value)

    clamped = b.select(b.fcmp_ordered("<", floats(88.0), x), floats(88.0), x)
    # Adding 1.5 * 2 ** 23 rounds to a whole number and leaves it in the lowest bits.
    shifter = floats(1.5 * 2**23 + 127)
    shifted = multiply_add(b, clamped, floats(1 / math.log(2)), shifter)
    n = b.fsub(shifted, shifter)
    ln2_high = 355 / 512  # few bits, so that its product with n is exact
    r = multiply_add(b, n, floats(ln2_high - math.log(2)), multiply_add(b, n, floats(-ln2_high), clamped))
    series = floats(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(b, series, r, floats(1 / math.factorial(power)))
    scale = b.bitcast(b.shl(b.bitcast(shifted, ir.VectorType(I32, WIDTH)), constant(I32, WIDTH, 23)), FLOATS)
    return b.select(b.fcmp_ordered("<", x, floats(-87.0)), floats(0.0), b.fmul(series, scale))


@inlined
def sigmoid(x: Any) -> Any:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@inlined
def softplus(x: Any) -> Any:
    """Return max(x, 0) + log(1 + t), where t is exp(-|x|).

    That logarithm is 2 * atanh(t / (2 + t)). The argument is at most 1 / 3, so eight terms of its series fill float32.
    """
    small = exp(minimum(x, splat(0.0) - x))
    ratio = small / (splat(2.0) + small)
    series = splat(0.0)
    for power in range(15, 0, -2):
        series = fma(series, ratio * ratio, splat(2 / power))
    return fma(series, ratio, maximum(splat(0.0), x))


def _define(operation: Any, in_place: Any, instruction: Any) -> None:
    for each in (operation, in_place):
        infer_global(each)(type("Typing", (ConcreteTemplate,), {"cases": [vector(vector, vector)]}))
        lower_builtin(each, vector, vector)(lambda context, b, signature, values: instruction(b, *values))


_define(operator.add, operator.iadd, ir.IRBuilder.fadd)
_define(operator.sub, operator.isub, ir.IRBuilder.fsub)
_define(operator.mul, operator.imul, ir.IRBuilder.fmul)
_define(operator.truediv, operator.itruediv, ir.IRBuilder.fdiv)
