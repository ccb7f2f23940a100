"""The phases of a step as they are written down, and the buffers that they share."""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.adapters import narrowed_width
from baton.engine.cpu.kernels import step
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import lora, matmul, runs
from baton.engine.cpu.kernels.linear.formats import FORMATS, GROUP, Format
from baton.engine.cpu.memory import allocate, round_up
from baton.engine.cpu.packing import PackedMatrix
from baton.models.adapters import Site

_NO_STRIPS = (0, 0, 0)


class _Phase(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    counted: int
    unit: int
    width: int
    weights: int
    group_bytes: int


class Program:
    """It is for steps of up to `num_rows`, and owns all memory that its table of phases points to."""

    def __init__(self, num_rows: int, num_threads: int, inputs: Format, max_experts: int, max_rank: int = 0) -> None:
        self.num_rows = max(num_rows, 2)
        self.num_threads = num_threads
        self.num_counts = step.NUM_COUNTS
        self.used = np.zeros((max_experts + 1, 3), np.int64)
        self.rows = step.ROWS  # what the next phases count
        self.spans = step.SPANS
        self.sites: list[Site] = []  # with a `max_rank` for adapters
        self._max_rank = max_rank
        self._inputs = inputs
        self._buffers: dict[tuple[Any, ...], np.ndarray] = {}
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

    def add(self, kernel: Any, arguments: tuple[Any, ...], count: int, unit: int = 1, width: int = 1) -> None:
        self._phases.append(_Phase(kernel, arguments, count, unit, width, 0, 0))

    def for_rows(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        self.add(kernel, arguments, self.rows, step.ROWS_PER_TASK)

    def multiply(
        self, inputs: np.ndarray, matrix: PackedMatrix, target: np.ndarray, how: matmul.How, used_count: int = 0
    ) -> None:
        """With a `used_count`, the rows are slots, and each takes its own expert's matrix."""
        packed = matrix.packed
        gating = how.kind == matmul.GATE
        totals = np.zeros(_NO_STRIPS, np.float32)
        site = lora.NO_SITE
        narrowed = self.floats("narrowed by adapters", narrowed_width(self._max_rank))
        if self._max_rank and matrix.site:
            site = len(self.sites)
            self.sites.append(matrix.site)
            self.add(lora.narrow, lora.Adapting(site, inputs, narrowed), step.ADAPTED_ROWS)
        if matrix.scales:
            inputs, totals = self._prepare(inputs, matrix.scales.num_strips, FORMATS[packed.data.dtype.name])
        arguments = matmul.Product(
            inputs=inputs,
            totals=totals,
            packed=packed,
            scales=matrix.scales,
            bias=matrix.bias,
            used=self.used if used_count else self.used[:0],
            how=how,
            rows=np.zeros((0, 0), np.float32) if gating else target,
            strips=target if gating else np.zeros(_NO_STRIPS, self._inputs.input_dtype),
            products=self.buffer("products", (self.num_threads, 2, runs.DIGITS * matmul.ROW_BLOCK, GROUP)),
            expanded=self.buffer("expanded", (self.num_threads, matmul.EXPANDED_BYTES), np.uint8).view(
                packed.data.dtype
            ),
            site=site,
            narrowed=narrowed,
        )
        count, unit = (used_count, 1) if used_count else (self.rows, matmul.ROW_BLOCK)
        weights = packed.data.ctypes.data
        self._phases.append(
            _Phase(matmul.multiply, arguments, count, unit, packed.num_groups, weights, packed.group_bytes)
        )

    def _prepare(self, inputs: np.ndarray, run_strips: int, form: Format) -> tuple[np.ndarray, np.ndarray]:
        """What a quantized matrix multiplies, and the totals of its runs."""
        num_strips, num_rows, _ = inputs.shape
        totals = self.buffer("totals", (-(-num_strips // run_strips), num_rows, 2))
        digits = self.buffer("digits", (num_strips, form.digits * num_rows, STRIP), np.int8)
        taken = digits if form.digits > 1 else digits[:0]
        self.for_rows(runs.prepare, runs.Runs(inputs, num_rows // self.num_rows, run_strips, totals, taken))
        return digits if form.digits > 1 else inputs, totals

    def compile(self) -> np.ndarray:
        """The table of phases."""
        self._arguments = [np.frombuffer(step.in_memory(phase.arguments), np.int64).copy() for phase in self._phases]
        table = np.zeros(len(self._phases), step.PHASE)
        for index, (phase, arguments) in enumerate(zip(self._phases, self._arguments, strict=True)):
            table[index] = step.address_of(phase.kernel, phase.arguments), arguments.ctypes.data, *phase[2:], 0
        matmuls = np.flatnonzero(table["weights"])
        table["next_matmul"] = matmuls[np.searchsorted(matmuls, np.arange(len(table)), "right") % len(matmuls)]
        return table
