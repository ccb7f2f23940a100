"""How kernels are compiled: the host's features, the decorators and the cache on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global

from baton.storage.cache import cache_folder, source_digest

Compiled = Callable[..., Any]

# NUMBA_CPU_FEATURES narrows the target, which is how one machine tests the other tile shapes.
_TARGET = numba.config.CPU_FEATURES
FEATURES = frozenset(
    feature[1:]
    for feature in (binding.get_host_cpu_features().flatten() if _TARGET is None else _TARGET).split(",")
    if feature.startswith("+")
)

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


# Numba notices edits only to a function's own file, so the folder is named after them all.
CACHE_FOLDER = cache_folder("kernels") / source_digest("engine/cpu/kernels")

# Kernels allocate nothing, so they do without Numba's reference counts, which are atomic.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Compiled:
    """Compile a function that only other kernels call."""
    compiled: Compiled = numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
    return compiled


def inlined(function: Callable[..., Any]) -> Compiled:
    """Compile a function as part of its caller. Each level of real calls has LLVM optimize all below it again."""
    compiled: Compiled = numba.njit(inline="always", **_OPTIONS)(function)
    return compiled


def entry(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    shared = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(CACHE_FOLDER)
    try:
        return numba.njit(cache=True, **_OPTIONS | options)(function)
    finally:
        numba.config.CACHE_DIR = shared


@dataclass(frozen=True)
class Array:
    """An array argument, as an emitter sees it."""

    context: Any
    builder: ir.IRBuilder
    type: Any
    value: ir.Value

    @property
    def dtype(self) -> str:
        return str(self.type.dtype)

    def at(self, *index: ir.Value | int) -> ir.Value:
        """The address of an element. Missing trailing indices are zero, and none is checked."""
        full = [I64(i) if isinstance(i, int) else i for i in index] + [I64(0)] * (self.type.ndim - len(index))
        return cgutils.get_item_pointer(self.context, self.builder, self.type, self._view(), full)

    def size(self, axis: int) -> ir.Value:
        return self.builder.extract_value(self._view().shape, axis)

    def _view(self) -> Any:
        return self.context.make_array(self.type)(self.context, self.builder, self.value)


def emitted(result: Any) -> Callable[[Callable[..., Any]], Compiled]:
    """Let kernels call `emit(builder, *arguments)`, which writes LLVM IR in place of the call.

    Integers arrive as i64, floats as float32, tuples as lists, arrays as `Array` and None as itself.
    """

    def register(emit: Callable[..., Any]) -> Compiled:
        class Typing(AbstractTemplate):
            key = emit

            def generic(self, args: tuple[Any, ...], kws: dict[str, Any]) -> Any:
                return result(*map(types.unliteral, args))

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
            arguments = [_argument(context, builder, *pair) for pair in zip(signature.args, values, strict=True)]
            value = emit(builder, *arguments)
            return context.get_dummy_value() if value is None else value

        infer_global(emit, types.Function(Typing))
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return register


def _argument(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, types.Array):
        return Array(context, builder, kind, value)
    if isinstance(kind, types.BaseTuple):
        items = cgutils.unpack_tuple(builder, value)
        return [_argument(context, builder, *pair) for pair in zip(kind, items, strict=True)]
    if isinstance(kind, types.NoneType):
        return None
    if isinstance(kind, types.Integer):
        return context.cast(builder, value, kind, types.int64)
    if isinstance(kind, types.Float):
        return context.cast(builder, value, kind, types.float32)
    return value


def call(b: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C library function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)
