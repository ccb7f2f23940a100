"""An MLP beside a layer's experts, as the CPU computes the two."""

import numpy as np

from baton.engine.cpu.kernels import norms
from baton.engine.cpu.loader import Loader, PackedNorm
from baton.engine.cpu.parts.mlps import PackedExperts, PackedMlp
from baton.engine.cpu.program import Program
from baton.models.architecture import Beside


class PackedBeside:
    def __init__(self, part: Beside, loader: Loader) -> None:
        self._size = loader.model.hidden_size
        self._mlp = PackedMlp(part.mlp, loader)
        self._before_mlp = PackedNorm(part.before_mlp, loader)
        self._after_mlp = PackedNorm(part.after_mlp, loader)
        self._before_router = PackedNorm(part.before_router, loader)
        self._after_experts = PackedNorm(part.after_experts, loader)

    def write(
        self, program: Program, experts: PackedExperts, inputs: np.ndarray, hidden: np.ndarray, target: np.ndarray
    ) -> None:
        """Write the phases that add both normed outputs to the target. `inputs` are those of the experts."""
        normed = program.strips("inputs beside", self._size)
        output = program.floats("output beside", self._size)
        program.for_rows(norms.normalize, self._before_mlp.arguments(hidden, normed))
        self._mlp.write(program, normed, output, 1.0)
        program.for_rows(norms.add_normalized, self._after_mlp.arguments(output, target))
        program.for_rows(norms.normalize, self._before_router.arguments(hidden, normed))
        experts.write(program, inputs, output, 1.0, router_inputs=normed)
        program.for_rows(norms.add_normalized, self._after_experts.arguments(output, target))
