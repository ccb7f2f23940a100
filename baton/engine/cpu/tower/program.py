"""The phases of one size of tile as they are written down."""

from collections.abc import Iterator

import numpy as np

from baton.engine.cpu.kernels.base.vector import WIDTH
from baton.engine.cpu.kernels.linear.formats import BFloat16Dot, Format
from baton.engine.cpu.memory import round_up
from baton.engine.cpu.program import Exchange, Program
from baton.engine.cpu.tower.sizes import WINDOW
from baton.models.architecture import GridRope
from baton.models.images.patches import rope_rows

_INPUT_LEAD = 2  # strips. A window's inputs do not fit the second-level cache


class TileProgram(Program):
    """The phases for tiles whose patches have these `places`.

    Phases take the patches in *windows*. Only the residual stream and attention's heads have a row for every patch, and
    all other buffers have the rows of one window.
    """

    def __init__(self, places: np.ndarray, inputs: Format, num_threads: int) -> None:
        super().__init__(
            num_rows=WINDOW,
            num_threads=num_threads,
            inputs=inputs,
            max_experts=0,
            max_lora_rank=0,
            exchange=Exchange(1),
            rank=0,
        )
        self.places = places
        self.num_patches = len(places)
        self.input_dtype = inputs.input_dtype
        if isinstance(inputs, BFloat16Dot):  # other formats would compile a second, equal kernel
            self._input_lead = _INPUT_LEAD
        self._angles: dict[tuple[GridRope, int], np.ndarray] = {}

    def windows(self, group_size: int = 1) -> Iterator[slice]:
        """Yield each window's patches, or its groups of so many patches. The phases written meanwhile take those."""
        total = self.num_patches // group_size
        size = min(max(WINDOW // group_size, 1), total)
        self.num_rows = max(size, 2)
        for start in range(0, total, size):
            self.rows = min(size, total - start)
            yield slice(start, start + self.rows)

    def angles(self, rope: GridRope | None, head_dim: int) -> np.ndarray:
        """Return `Arranging.angles`."""
        width = round_up(head_dim, WIDTH)
        if rope is None:
            return np.zeros((0, 2, width), np.float32)
        if (rope, head_dim) not in self._angles:
            angles = np.zeros((self.num_patches, 2, width), np.float32)
            angles[:, :, :head_dim] = rope_rows(rope, head_dim, self.places).repeat(2, axis=2)
            angles[:, 1, ::2] *= -1
            self._angles[rope, head_dim] = angles
        return self._angles[rope, head_dim]
