"""The phases of a step as they are written down, and the buffers that they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.adapters import narrowed_width
from baton.engine.cpu.kernels import drafting, step, sums
from baton.engine.cpu.kernels.base.tiles import LINE_BYTES, STRIP
from baton.engine.cpu.kernels.linear import lora, matmul
from baton.engine.cpu.kernels.linear.formats import GROUP, Format
from baton.engine.cpu.kernels.linear.inputs import (
    INT8,
    Ordering,
    Rounding,
    Summing,
    put_in_order,
    round_to_int8,
    sum_runs,
)
from baton.engine.cpu.kernels.linear.quantized import FORMATS
from baton.engine.cpu.kernels.mixers.attention import Layer
from baton.engine.cpu.memory import allocate, round_up
from baton.engine.cpu.packing import PackedMatrix, PackedParts
from baton.models.adapters import Site

_NO_STRIPS = (0, 0, 0)
_ALL_AT_ONCE = 2**40  # as a unit, it gives one task if there is any row


class _Phase(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    counted: int
    unit: int
    width: int
    weights: int
    group_bytes: int


class Exchange:
    """The memory through which the programs of a stage's ranks meet and exchange their addends."""

    def __init__(self, degree: int) -> None:
        self.degree = degree
        self.arrivals = allocate((degree, 2 * LINE_BYTES // 8), np.int64)  # processors fetch lines in pairs
        self._buffers: dict[tuple[Any, ...], np.ndarray] = {}

    def buffer(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = allocate(shape, np.float32)
        return self._buffers[name, shape]


class Program:
    """One rank's phases for steps of up to `num_rows`. It owns all memory that its table of phases points to."""

    def __init__(
        self,
        *,
        num_rows: int,
        num_threads: int,
        inputs: Format,
        max_experts: int,
        max_lora_rank: int,
        exchange: Exchange,
        rank: int,
    ) -> None:
        self.num_rows = max(num_rows, 2)
        self.num_threads = num_threads
        self.exchange = exchange
        self.is_alone = exchange.degree == 1
        self._rank = rank
        self.used = np.zeros((max_experts + 1, 3), np.int64)
        self._inputs = inputs
        self._input_lead: int | None = None  # of its matmuls. A step's few rows are in the cache already
        self._buffers: dict[tuple[Any, ...], np.ndarray] = {}
        self._token_ids: np.ndarray | None = None
        self.start_over(max_lora_rank)

    def start_over(self, max_lora_rank: int) -> None:
        """Forget all phases. The buffers stay, for the phases that are written next."""
        self._num_sums = 0
        self.num_counts = step.NUM_COUNTS
        self.rows = step.ROWS  # what the next phases count
        self.spans = step.SPANS
        self.sites: list[Site] = []  # only with adapters
        self._max_lora_rank = max_lora_rank
        self._phases: list[_Phase] = []

    def keep_only_outputs(self) -> None:
        """Past the last write to the cache, the rows that need no logits are not needed."""
        self.rows = step.OUTPUT_ROWS
        self.spans = step.OUTPUT_SPANS

    def new_count(self) -> int:
        self.num_counts += 1
        return self.num_counts - 1

    def buffer(self, name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
        """Layers share those of one name and shape."""
        key = name, shape, dtype
        if key not in self._buffers:
            self._buffers[key] = allocate(shape, dtype)
        return self._buffers[key]

    def floats(self, name: str, width: int, per_row: int = 1) -> np.ndarray:
        return self.buffer(name, (self.num_rows * per_row, round_up(width, GROUP)))

    def strips(self, name: str, depth: int, per_row: int = 1) -> np.ndarray:
        """A matmul's inputs. An odd stride spreads the strips over the cache's sets."""
        shape = round_up(depth, STRIP) // STRIP, self.num_rows * per_row | 1, self._inputs.input_width
        return self.buffer(name, shape, self._inputs.input_dtype)

    def token_ids(self) -> np.ndarray:
        """Return the buffer that has each row's token in every step from now on."""
        self._token_ids = self.buffer("token ids", (self.num_rows,), np.int64)
        return self._token_ids

    def fill_token_ids(self, token_ids: list[int]) -> None:
        """Give it a step's tokens, which it takes only if a phase reads them."""
        if self._token_ids is not None:
            self._token_ids[: len(token_ids)] = token_ids

    def add(self, kernel: Any, arguments: tuple[Any, ...], count: int, unit: int = 1, width: int = 1) -> None:
        self._phases.append(_Phase(kernel, arguments, count, unit, width, 0, 0))

    def for_rows(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        self.add(kernel, arguments, self.rows, step.ROWS_PER_TASK)

    def keep_tap(self, rows: np.ndarray, layer: Layer | None) -> None:
        """Write the rows to a cache of taps, if the model has that layer."""
        if layer:
            self.for_rows(drafting.keep_tap, drafting.Tapping(rows, layer))
            self.add(drafting.copy_slots, layer, step.COPIES)

    def tree(self, width: int) -> np.ndarray:
        """Return each thread's scratch for adding slices of so many floats."""
        return self.buffer("tree", (self.num_threads, sums.LEVELS, width))

    def meet(self, count: int = step.ONE) -> None:
        """Wait for the other ranks, in the steps in which `count` is not zero."""
        if not self.is_alone:
            self.add(sums.meet, sums.Meeting(self.exchange.arrivals, self._rank), count, _ALL_AT_ONCE)

    @contextmanager
    def summing(self, num_addends: int, target: np.ndarray, how: matmul.How) -> Iterator[np.ndarray]:
        """Yield the buffers for this rank's addends. After the phases that fill them, all ranks' go to the target.

        Sums take two buffers in turn. A rank writes one again only after the next meeting, when all have read it.
        """
        self._num_sums += 1
        own, addends = self._addends(f"addends {self._num_sums % 2}", num_addends, target.shape[1])
        yield own
        self.meet()
        accumulates = int(how.kind == matmul.ADD)
        self.for_rows(sums.add_up, sums.Adding(addends, self.tree(target.shape[1]), accumulates, how.scale, target))

    def product(
        self, name: str, inputs: np.ndarray, matrix: PackedMatrix | PackedParts, num_heads: int = 1
    ) -> np.ndarray:
        """Write the phases that store a product in the rows of this name, and return those rows."""
        rows = self.floats(name, matrix.num_features)
        self.multiply(inputs, matrix, rows, matmul.How(matmul.STORE, num_heads=num_heads))
        return rows

    def multiply(
        self,
        inputs: np.ndarray,
        matrix: PackedMatrix | PackedParts,
        target: np.ndarray,
        how: matmul.How,
        used_count: int = 0,
    ) -> None:
        """With a `used_count`, the rows are slots, and each takes its own expert's matrix."""
        if isinstance(matrix, PackedParts):
            self._multiply_parts(inputs, matrix, target, how, used_count)
        else:
            self._multiply(inputs, matrix, target, how, self._narrow(inputs, matrix, self._narrowed()), used_count)

    def multiply_sliced(
        self, inputs: np.ndarray, addends: list[PackedMatrix], target: np.ndarray, how: matmul.How
    ) -> None:
        """Multiply by a matrix whose depth the ranks divide. Each rank's target gets the whole product."""
        if self.is_alone:
            self.multiply(inputs, addends[0], target, how)
            return
        parts = np.split(inputs, np.cumsum([matrix.packed.edges[-1] for matrix in addends[:-1]], dtype=int))
        site = self._narrow_together(parts, addends)
        with self.summing(len(addends), target, how) as own:
            for part, matrix, out in zip(parts, addends, own, strict=True):
                self._multiply(part, matrix, out, matmul.How(matmul.STORE), site)
                site = lora.NO_SITE

    def _addends(self, name: str, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return this rank's `count` addends, and those of all ranks."""
        addends = self.exchange.buffer(name, (self.exchange.degree * count, self.num_rows, width))
        return addends[self._rank * count : (self._rank + 1) * count], addends

    def _narrowed(self) -> np.ndarray:
        return self.floats("narrowed by adapters", narrowed_width(self._max_lora_rank))

    def _narrow(self, inputs: np.ndarray, matrix: PackedMatrix, target: np.ndarray) -> int:
        """Narrow the inputs by each row's adapter, if adapters can change the matrix. Return its site."""
        if not (self._max_lora_rank and matrix.site):
            return lora.NO_SITE
        site = len(self.sites)
        self.sites.append(matrix.site)
        adapting = lora.Adapting(site, inputs, matrix.packed.edges, self.tree(GROUP), target)
        self.add(lora.narrow, adapting, step.ADAPTED_ROWS)
        return site

    def _narrow_together(self, parts: list[np.ndarray], addends: list[PackedMatrix]) -> int:
        """Narrow inputs that the ranks divide. Return the site that widens them, which only the first rank has."""
        narrowed = self._narrowed()
        own, of_all = self._addends("narrowed", len(addends), narrowed.shape[1])
        sites = []
        for part, matrix, target in zip(parts, addends, own, strict=True):
            sites.append(self._narrow(part, matrix, target))
        if sites[0] == lora.NO_SITE:
            return lora.NO_SITE
        self.meet(step.ADAPTED_ROWS)
        if self._rank:
            return lora.NO_SITE
        adding = sums.Adding(of_all, self.tree(narrowed.shape[1]), accumulates=0, scale=1.0, target=narrowed)
        self.add(lora.add_narrowed, adding, step.ADAPTED_ROWS)
        return sites[0]

    def _multiply(
        self,
        inputs: np.ndarray,
        matrix: PackedMatrix,
        target: np.ndarray,
        how: matmul.How,
        site: int,
        used_count: int = 0,
    ) -> None:
        packed = matrix.packed
        rows, strips = self._targets(target, how)
        scales = matrix.scales if isinstance(matrix.scales, matmul.Scales) else None
        strip_scales = matrix.scales if isinstance(matrix.scales, matmul.StripScales) else None
        if matrix.orders is not None:
            inputs = self._in_order(inputs, matrix.orders, used_count)
        form = FORMATS[packed.data.dtype.name]
        if form.input_dtype == INT8 and inputs.dtype != INT8:
            inputs = self._rounded(inputs, form.input_width)
        arguments = matmul.Product(
            inputs=inputs,
            totals=self._totals(inputs, scales.edges) if scales else np.zeros((0, 0), np.float32),
            packed=packed,
            scales=scales,
            strip_scales=strip_scales,
            bias=matrix.bias,
            used=self.used if used_count else self.used[:0],
            how=how,
            rows=rows,
            strips=strips,
            products=self.buffer("products", (self.num_threads, 2, matmul.ROW_BLOCK, GROUP)),
            expanded=self.buffer("expanded", (self.num_threads, matmul.EXPANDED_BYTES), np.uint8).view(
                packed.data.dtype
            ),
            tree=self.tree(matmul.ROW_BLOCK * GROUP),
            site=site,
            narrowed=self._narrowed(),
            input_lead=self._input_lead,
        )
        count, unit = (used_count, 1) if used_count else (self.rows, matmul.ROW_BLOCK)
        weights = packed.data.ctypes.data
        self._phases.append(
            _Phase(matmul.multiply, arguments, count, unit, packed.num_groups, weights, packed.group_bytes)
        )

    def _multiply_parts(
        self, inputs: np.ndarray, matrix: PackedParts, target: np.ndarray, how: matmul.How, used_count: int
    ) -> None:
        per_row = inputs.shape[1] // self.num_rows
        *firsts, width = accumulate((part.num_features for part in matrix.parts), initial=0)
        products = self.floats("products of parts", width + 1, per_row)  # nothing writes the last column
        for part, first in zip(matrix.parts, firsts, strict=True):
            self.multiply(inputs, part, products, matmul.How(matmul.STORE, first_column=first), used_count)
        scratch = self.buffer("one group", (self.num_threads, 1, GROUP))
        gathering = matmul.Gathering(products, per_row, matrix.places, scratch, how, *self._targets(target, how))
        self.for_rows(matmul.gather_parts, gathering)

    def _targets(self, target: np.ndarray, how: matmul.How) -> tuple[np.ndarray, np.ndarray]:
        """Return a product's rows and its strips, one of which is empty."""
        if how.kind in matmul.ACTIVATIONS:
            return np.zeros((0, 0), np.float32), target
        return target, np.zeros(_NO_STRIPS, self._inputs.input_dtype)

    def _in_order(self, inputs: np.ndarray, orders: np.ndarray, used_count: int) -> np.ndarray:
        """Return a copy whose columns are in the order of each row's matrix."""
        ordered = self.buffer("ordered", inputs.shape)
        used = self.used if used_count else self.used[:0]
        ordering = Ordering(inputs, inputs.shape[1] // self.num_rows, orders, used, ordered)
        if used_count:
            self.add(put_in_order, ordering, used_count)
        else:
            self.for_rows(put_in_order, ordering)
        return ordered

    def _rounded(self, inputs: np.ndarray, width: int) -> np.ndarray:
        """Return a copy in int8. The floats stay, for adapters and for the matrices that are not quantized."""
        num_strips, num_rows, _ = inputs.shape
        rounded = self.buffer("rounded", (num_strips, num_rows, width), INT8)
        self.for_rows(round_to_int8, Rounding(inputs, num_rows // self.num_rows, rounded))
        return rounded

    def _totals(self, inputs: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Return the sum of the inputs in each run of strips."""
        num_rows = inputs.shape[1]
        totals = self.buffer("totals", (len(edges) - 1, num_rows))
        self.for_rows(sum_runs, Summing(inputs, num_rows // self.num_rows, edges, totals))
        return totals

    def compile(self) -> np.ndarray:
        """The table of phases."""
        self._arguments = [np.frombuffer(step.in_memory(phase.arguments), np.int64).copy() for phase in self._phases]
        table = np.zeros(len(self._phases), step.PHASE)
        for index, (phase, arguments) in enumerate(zip(self._phases, self._arguments, strict=True)):
            table[index] = step.address_of(phase.kernel, phase.arguments), arguments.ctypes.data, *phase[2:], 0
        matmuls = np.flatnonzero(table["weights"])
        if len(matmuls):
            table["next_matmul"] = matmuls[np.searchsorted(matmuls, np.arange(len(table)), "right") % len(matmuls)]
        return table
