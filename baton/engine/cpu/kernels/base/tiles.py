"""The register tile that matmul and attention share.

Their left operand lies in strips, [K / STRIP, rows, STRIP], so that every row of a tile is a
constant distance from one pointer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from baton.engine.cpu.kernels.base.jit import F32, FEATURES, I64
from baton.engine.cpu.kernels.base.vector import broadcast, multiply_add, read, shift, write

STRIP = 32
LINE_BYTES = 64
LANES = 16 if "avx512f" in FEATURES else 8
PANEL = 2 * LANES  # the columns of the tallest tile
TILE_ROWS = 12 if LANES == 16 else 6  # as many sums as the registers hold
TERMS_PER_TURN = 1 if LANES == 16 else 4  # beside one term of so small a tile, counting and prefetching cost much
REGISTER = ir.VectorType(F32, LANES)


class Sums:
    """A rows x vectors grid of running sums, which LLVM keeps in registers."""

    def __init__(self, b: ir.IRBuilder, rows: int, vectors: int, kind: ir.VectorType = REGISTER) -> None:
        self._b = b
        self._slots = [[cgutils.alloca_once_value(b, kind(None)) for _ in range(vectors)] for _ in range(rows)]

    def update(self, change: Callable[[int, int, ir.Value], ir.Value]) -> None:
        """Replace each sum with `change(row, vector, sum)`."""
        for row, slots in enumerate(self._slots):
            for vector, slot in enumerate(slots):
                self._b.store(change(row, vector, self._b.load(slot)), slot)

    def get(self, row: int, vector: int) -> ir.Value:
        return self._b.load(self._slots[row][vector])

    def add_products(self, left: ir.Value, right: list[ir.Value]) -> None:
        """Add one term to each sum. `left` points at the first row's factor, in a strip of floats."""
        b = self._b
        factors = [broadcast(b, read(b, shift(b, left, 4 * STRIP * r), F32), LANES) for r in range(len(self._slots))]
        self.update(lambda row, vector, value: multiply_add(b, factors[row], right[vector], value))

    def load(self, first: ir.Value, row_floats: int) -> None:
        b = self._b
        self.update(lambda row, vector, _: read(b, shift(b, first, 4 * (row * row_floats + vector * LANES)), REGISTER))

    def store(self, first: ir.Value, row_floats: int) -> None:
        for row, slots in enumerate(self._slots):
            for vector, slot in enumerate(slots):
                write(self._b, shift(self._b, first, 4 * (row * row_floats + vector * LANES)), self._b.load(slot))


def each_height(b: ir.IRBuilder, num_rows: ir.Value, tallest: int) -> Iterator[int]:
    """Emit the caller's loop body once for each height; `num_rows` picks one at run time."""
    after = b.append_basic_block()
    switch = b.switch(num_rows, after)
    for rows in range(1, tallest + 1):
        case = b.append_basic_block()
        switch.add_case(I64(rows), case)
        b.position_at_end(case)
        yield rows
        b.branch(after)
    b.position_at_end(after)


@contextmanager
def loop(b: ir.IRBuilder, stop: ir.Value | int, start: ir.Value | None = None) -> Iterator[ir.Value]:
    """A loop that LLVM does not unroll: the tile already fills the registers, and compiling stays quick."""
    with cgutils.for_range(b, I64(stop) if isinstance(stop, int) else stop, start) as each:
        yield each.index
        last = b.basic_block
    hint = b.module.add_metadata(["llvm.loop.unroll.disable"])
    node = b.module.add_metadata([f"loop {len(b.module.metadata)}", hint])
    node.operands = (node, hint)  # LLVM wants a loop's node to name itself
    last.terminator.set_metadata("llvm.loop", node)
