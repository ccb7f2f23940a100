"""The mixers with a recurrent state, as the CPU computes them."""

import numpy as np

from baton.engine.cpu.kernels import step
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.kernels.mixers import delta
from baton.engine.cpu.loader import Loader
from baton.engine.cpu.parts.mixers.base import (
    PackedMixer,
)
from baton.engine.cpu.program import Program
from baton.models.architecture import DeltaNet
from baton.models.tensors.arranging import DeltaWeights, places


class PackedDeltaNet(PackedMixer):
    def __init__(self, part: DeltaNet, loader: Loader) -> None:
        super().__init__(part, loader)
        self._part = part
        weights = DeltaWeights.of(part, loader.weights, loader.shard)
        self._width = len(weights.features)
        self._projection = loader.pack(weights.projection, weights.features)
        self._controls = loader.pack(weights.controls)
        self._vectors = weights.taps, weights.decays, weights.gains
        self._out = loader.pack_sliced(part.out, places(part.beta.features, part.value_dim, STRIP))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        part = self._part
        taps, decays, gains = self._vectors
        recurring = delta.Recurring(
            projected=program.floats("projected", self._width),
            controls=program.floats("controls", 2 * len(decays)),
            taps=taps,
            decays=decays,
            gains=gains,
            eps=float(part.norm.eps),
            value_dim=part.value_dim,
            padded_keys=part.padded_sizes[0],
            query_scale=part.key_dim**-0.5,
            layer=self._layer,
            span=self._loader.caches[self._layer.table].span,
            no_state=program.buffer("no state", part.kept.shape),
            drafted=program.buffer("drafted", (program.num_threads, *part.kept.shape)),
            mixed=program.buffer("mixed", (program.num_threads, taps.shape[2])),
            target=program.strips("attended", len(decays) * len(gains)),
        )
        program.multiply(inputs, self._controls, recurring.controls, How(matmul.STORE))
        program.multiply(inputs, self._projection, recurring.projected, How(matmul.STORE))
        program.add(delta.recur, recurring, step.CHUNKS, width=self._num_heads)
        self._after_cache_write(program)
        program.multiply_sliced(recurring.target, self._out, target, How(matmul.ADD, scale))
