"""How a step's images reach a compiled model: the buffers that its phases read, and what fills them.

The buffers of offsets start as zeros, which stand for plain text. So a step without images need not touch them, and
neither need a trainer.
"""

import numpy as np

from baton.engine.cpu.kernels import images, step
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.mixers.attention import Rotation
from baton.engine.cpu.memory import padded, round_up
from baton.engine.cpu.program import Program
from baton.engine.image_rows import NUM_AXES, ImageRows, Offsets, image_rows_of, offsets_of
from baton.engine.runner import Chunk
from baton.models.architecture import Architecture
from baton.models.rope import Rope
from baton.models.stages import Stage


def offsets_in(program: Program) -> Offsets:
    return Offsets(
        rope=program.buffer("rope offsets", (program.num_rows, NUM_AXES), np.int64),
        num_ahead=program.buffer("tokens ahead", (program.num_rows,), np.int64),
    )


def write_axis_rotation(program: Program, rotation: Rotation, rope: Rope) -> None:
    _, _, width = rotation.angles.shape
    gathered = program.buffer("gathered angles", (program.num_threads, 2, width))
    axes = padded(np.array(rope.axes), width)
    program.for_rows(images.rotate_on_axes, images.AxisRotation(rotation, axes, offsets_in(program).rope, gathered))


def write_deep_feature(program: Program, hidden: np.ndarray, level: int | None) -> None:
    """Write the phase that adds a level of the embeddings, if one is due. It has no tasks in a step without images."""
    if level is not None:
        adding = images.Adding(_features_in(program, level, hidden.shape[1]), _image_rows_in(program), hidden)
        program.add(images.add_features, adding, step.IMAGE_ROWS, step.ROWS_PER_TASK)


class ImageFiller:
    """Fills the buffers of all ranks of a stage before each step."""

    def __init__(self, model: Architecture, stage: Stage) -> None:
        self._model = model
        self._levels = stage.image_levels(model)
        self._num_offset_rows = 0  # that the last step has filled

    def fill(self, chunks: list[Chunk], programs: list[Program], batch: step.StepRows, hidden: np.ndarray) -> None:
        """Level 0 goes into the first rank's `hidden`, and the number of the images' tokens into the batch's counts."""
        self._clear_offsets(programs)
        if offsets := offsets_of(chunks, self._model):
            self._fill_offsets(offsets, programs, _arranged_rows(batch))
        if found := image_rows_of(chunks):
            self._fill_embeddings(found._replace(rows=_arranged_rows(batch)[found.rows]), programs, hidden)
            batch.counts[step.IMAGE_ROWS] = len(found.rows)

    def _clear_offsets(self, programs: list[Program]) -> None:
        if self._num_offset_rows:
            for program in programs:
                for buffer in offsets_in(program):
                    buffer[: self._num_offset_rows] = 0
            self._num_offset_rows = 0

    def _fill_offsets(self, offsets: Offsets, programs: list[Program], rows: np.ndarray) -> None:
        self._num_offset_rows = len(rows)
        for program in programs:
            for buffer, values in zip(offsets_in(program), offsets, strict=True):
                buffer[rows] = values

    def _fill_embeddings(self, found: ImageRows, programs: list[Program], hidden: np.ndarray) -> None:
        size = self._model.hidden_size
        for level, values in zip(self._levels, found.embeddings.swapaxes(0, 1), strict=True):
            if level == 0:
                hidden[found.rows, :size] = values
            else:
                _features_in(programs[0], level, round_up(size, GROUP))[: len(values), :size] = values
        for program in programs:
            _image_rows_in(program)[: len(found.rows)] = found.rows


def _features_in(program: Program, level: int, width: int) -> np.ndarray:
    """All ranks read one copy."""
    return program.exchange.buffer(f"features of level {level}", (program.num_rows, width))


def _image_rows_in(program: Program) -> np.ndarray:
    return program.buffer("image rows", (program.num_rows,), np.int64)


def _arranged_rows(batch: step.StepRows) -> np.ndarray:
    """Return the row of each of the chunks' tokens. A chunk has two runs of rows, since outputs come first."""
    first_rows, lengths = batch.chunks[:, :4].reshape(-1, 2).T
    first_tokens = np.cumsum(lengths) - lengths
    rows: np.ndarray = np.repeat(first_rows - first_tokens, lengths) + np.arange(lengths.sum())
    return rows
