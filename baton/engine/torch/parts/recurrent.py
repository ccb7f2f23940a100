"""The mixers with a recurrent state. A rank holds some of the heads."""

from torch import Tensor

from baton.engine.torch.group import Alone
from baton.engine.torch.kernels.interface import Parts, Recurrence
from baton.engine.torch.parts.context import LayerContext
from baton.engine.torch.share import Share
from baton.models.architecture import DeltaNet, Mamba2
from baton.models.caches import place_of
from baton.models.tensors.arranging import RecurrentWeights


class RankRecurrent:
    def __init__(self, part: DeltaNet | Mamba2, share: Share) -> None:
        self._place = place_of(part, share.caches)
        weights = RecurrentWeights.of(part, share.weights, share.shard)
        self._projection = share.weight(weights.projection.rows(weights.features))
        self._controls = share.weight(weights.controls)
        self._net = Recurrence(part, *map(share.place, (weights.columns, weights.taps, weights.scalars, weights.gains)))
        self._norm_spans_ranks = len(weights.gains) % part.heads_per_norm > 0
        self._out = share.out_of(part)

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        kernels = step.kernels
        projected = step.project(inputs, self._projection)
        controls = step.in_float32(inputs, self._controls)
        gated, squares = kernels.recur(projected, controls, self._net, *step.of_layer(*self._place))
        group = step.rows.group if self._norm_spans_ranks else Alone()
        outputs = kernels.norm_groups(gated, group.gather(squares), group.rank, self._net, inputs.dtype)
        return step.finish(outputs, self._out)
