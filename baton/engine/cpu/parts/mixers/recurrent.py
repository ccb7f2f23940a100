"""The mixers with a recurrent state, as the CPU computes them."""

import numpy as np

from baton.engine.cpu.kernels import step
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.matmul import How
from baton.engine.cpu.kernels.mixers import recurrent
from baton.engine.cpu.loader import Loader
from baton.engine.cpu.parts.mixers.base import PackedMixer
from baton.engine.cpu.program import Program
from baton.models.architecture import DeltaNet, Mamba2
from baton.models.tensors.arranging import RecurrentWeights, places


class PackedRecurrent(PackedMixer):
    def __init__(self, part: DeltaNet | Mamba2, loader: Loader) -> None:
        super().__init__(part, loader)
        self._part = part
        weights = RecurrentWeights.of(part, loader.weights, loader.shard)
        self._width = len(weights.features)
        self._projection = loader.pack_joined(weights.projection, weights.features)
        self._controls = loader.pack_joined(weights.controls)
        self._vectors = weights.columns, weights.taps, weights.scalars
        self._gains = weights.gains
        self._out = loader.pack_sliced(part.out, places(part.num_value_heads, part.value_dim, STRIP))

    def write(self, program: Program, inputs: np.ndarray, target: np.ndarray, scale: float) -> None:
        part = self._part
        recurring = self._recurring(program)
        program.multiply(inputs, self._controls, recurring.controls, How(matmul.STORE))
        program.multiply(inputs, self._projection, recurring.projected, How(matmul.STORE))
        program.add(recurrent.recur, recurring, step.CHUNKS, width=self._num_heads)
        self._after_cache_write(program)
        if len(self._gains) % part.heads_per_norm:  # some norm spans several ranks
            program.meet()
        norming = recurrent.GroupNorming(
            gated=recurring.gated,
            squares=recurring.squares,
            first_head=recurring.first_head,
            heads_per_norm=part.heads_per_norm,
            value_dim=part.value_dim,
            gains=self._gains,
            eps=float(part.norm.eps),
            target=program.strips("attended", self._gains.size),
        )
        program.for_rows(recurrent.normalize_groups, norming)
        program.multiply_sliced(norming.target, self._out, target, How(matmul.ADD, scale))

    def _recurring(self, program: Program) -> recurrent.Recurring:
        part = self._part
        columns, taps, scalars = self._vectors
        key_size, value_size = part.padded_sizes
        scratch = {
            name: program.buffer(f"recurrent {name}", (program.num_threads, *shape))
            for name, shape in recurrent.Scratch.shapes(part).items()
        }
        return recurrent.Recurring(
            projected=program.floats("projected", self._width),
            controls=program.floats("controls", 2 * len(scalars)),
            columns=columns,
            taps=taps,
            scalars=scalars,
            is_delta_net=int(isinstance(part, DeltaNet)),
            query_scale=part.key_dim**-0.5,
            key_size=key_size,
            value_size=value_size,
            layout=part.state_layout,
            layer=self._layer,
            span=self._loader.caches[self._layer.table].span,
            no_state=program.buffer("no state", part.kept.shape),
            scratch=recurrent.Scratch(**scratch),
            gated=program.floats("recurrent outputs", self._gains.size),
            squares=program.exchange.buffer("recurrent squares", (program.num_rows, part.num_value_heads)),
            first_head=self._loader.shard.of(part.num_value_heads).start,
        )
