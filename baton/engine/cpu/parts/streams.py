"""The hyper-connections of a compiled model. Every rank has all of each, and keeps all of the streams."""

import numpy as np

from baton.engine.cpu.kernels import step, streams
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.streams import GATES_AT_ONCE, SEGMENT
from baton.engine.cpu.loader import Loader
from baton.engine.cpu.memory import padded, round_up
from baton.engine.cpu.program import Program
from baton.models.architecture import Architecture, HyperConnection
from baton.models.formats.matrix import take
from baton.models.tensors.arranging import places


def stream_rows(program: Program, model: Architecture) -> np.ndarray:
    """Return the program's buffer for the residual streams. Each stream of a row has its own padding."""
    return program.floats("hidden", model.num_streams * round_up(model.hidden_size, GROUP))


class PackedConnection:
    def __init__(self, part: HyperConnection, loader: Loader) -> None:
        self._part = part
        self._size = loader.model.hidden_size
        weights = loader.weights
        projection = take(weights.vector(part.projection).T, places(part.num_streams, self._size, GROUP)).T
        num_gates = round_up(len(projection), GATES_AT_ONCE)
        projection = padded(projection, num_gates, round_up(projection.shape[1], SEGMENT))
        self._projection = np.ascontiguousarray(projection.reshape(num_gates, -1, SEGMENT).swapaxes(0, 1))
        self._scales = weights.vector(part.scales).repeat(part.run_lengths)
        self._biases = weights.vector(part.biases)

    def write_reading(self, program: Program, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write the phases before a branch. Return the rows that it reads, and the zeros that it adds its output to."""
        part = self._part
        num_segments, num_gates, _ = self._projection.shape
        sums = program.buffer("streams' products", (program.num_rows, num_segments, num_gates + 1))
        projecting = streams.Projecting(hidden, self._projection, sums)
        program.add(streams.project, projecting, program.rows, step.ROWS_PER_TASK, num_segments)
        reading = streams.Reading(
            streams=hidden,
            sums=sums,
            scales=self._scales,
            biases=self._biases,
            num_streams=part.num_streams,
            size=part.num_streams * self._size,
            norm_eps=float(part.norm_eps),
            eps=float(part.eps),
            num_rounds=part.num_rounds,
            gates=self._gates(program),
            target=program.floats("streams' sum", self._size),
            outputs=program.floats("branch's outputs", self._size),
        )
        program.for_rows(streams.read, reading)
        return reading.target, reading.outputs

    def write_writing(self, program: Program, hidden: np.ndarray, outputs: np.ndarray) -> None:
        """Write the phase after the branch."""
        before = program.buffer("streams before", (program.num_threads, self._part.num_streams, SEGMENT))
        program.for_rows(streams.write, streams.Writing(hidden, self._gates(program), outputs, before))

    def _gates(self, program: Program) -> np.ndarray:
        return program.floats("streams' gates", len(self._biases))
