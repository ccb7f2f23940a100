"""The inputs of a drafting head, as the CPU computes them."""

import numpy as np

from baton.engine.cpu.kernels import norms, step
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.loader import Loader, PackedNorm, whole
from baton.engine.cpu.packing import PackedMatrix
from baton.engine.cpu.program import Program
from baton.models.architecture import Fusion, Norm
from baton.models.tensors.arranging import places


class PackedFusion:
    """Its buffers are those of the program that it last wrote to."""

    def __init__(self, part: Fusion, loader: Loader) -> None:
        self._part = part
        self._size = loader.model.hidden_size
        # The taps lie in one buffer for each of their norms, since a norm reads a buffer's whole rows.
        self._tap_norms = [PackedNorm(norm, loader) for norm in part.tap_norms or (None,)]
        self._tap_width = sum(tap.size for tap in part.taps) // len(self._tap_norms)
        self._lift: PackedNorm | PackedMatrix
        if isinstance(part.lift, Norm):
            self._lift = PackedNorm(part.lift, loader)
        else:
            self._lift = loader.pack(part.lift, columns=places(len(self._tap_norms), self._tap_width, STRIP))
        self._embedding_norm = PackedNorm(part.embedding_norm, loader)
        self._state_norm = PackedNorm(part.state_norm, loader)
        self._last_norm = PackedNorm(loader.model.norm, loader)
        columns = loader.residual_columns(2 * self._size)
        self._projection = loader.pack(part.projection, columns=columns) if part.projection else None

    def write_inputs(self, program: Program, embedded: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the residual stream, and the first branch's inputs unless it makes them from that."""
        self._taps = [program.floats(f"taps {index}", self._tap_width) for index in range(len(self._tap_norms))]
        self._states = program.floats("states", self._size)
        self._residual = program.floats("residual", self._size)
        self._write_lift(program)
        joined = program.strips("joined", 2 * len(whole(self._size)))
        half = len(whole(self._size)) // STRIP
        program.for_rows(norms.normalize, self._embedding_norm.arguments(embedded, joined[:half]))
        program.for_rows(norms.normalize, self._state_norm.arguments(self._states, joined[half:]))
        if self._projection:
            program.multiply(joined, self._projection, self._residual, How(matmul.STORE))
            return self._residual, None
        if self._part.norms_residual:
            program.for_rows(norms.add_normalized, self._state_norm.arguments(self._states, self._residual))
            return self._residual, joined
        return self._states, joined

    def write_outputs(self, program: Program, hidden: np.ndarray) -> None:
        self._normed = program.floats("normed", self._size)
        self._outputs = self._normed if self._part.norms_output else hidden
        if self._part.norms_output:
            program.for_rows(norms.add_normalized, self._last_norm.arguments(hidden, self._normed))

    def fill(self, states: np.ndarray, are_taps: bool) -> None:
        for buffer in (*self._taps, self._states, self._residual, self._normed):
            buffer[: len(states)] = 0
        buffers = self._taps if are_taps else [self._states]
        for buffer, columns in zip(buffers, np.hsplit(states, len(buffers)), strict=True):
            buffer[: len(states), : columns.shape[1]] = columns

    def outputs(self, num_rows: int) -> np.ndarray:
        return self._outputs[:num_rows, : self._size].copy()

    def _write_lift(self, program: Program) -> None:
        program.rows = step.TAPPED_ROWS
        if isinstance(self._lift, PackedNorm):
            program.for_rows(norms.add_normalized, self._lift.arguments(self._taps[0], self._states))
        else:
            strips = program.strips("taps", len(self._taps) * len(whole(self._tap_width)))
            for norm, taps, target in zip(self._tap_norms, self._taps, np.split(strips, len(self._taps)), strict=True):
                program.for_rows(norms.normalize, norm.arguments(taps, target))
            program.multiply(strips, self._lift, self._states, How(matmul.STORE))
        program.rows = step.ROWS
