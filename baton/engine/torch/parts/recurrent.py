"""The mixers with a recurrent state. A rank holds some of the heads."""

from torch import Tensor

from baton.engine.torch.kernels.interface import Parts, Recurrence
from baton.engine.torch.parts.context import LayerContext
from baton.engine.torch.share import Share
from baton.models.architecture import DeltaNet
from baton.models.caches import place_of
from baton.models.tensors.arranging import DeltaWeights


class RankDeltaNet:
    def __init__(self, part: DeltaNet, share: Share) -> None:
        self._place = place_of(part, share.caches)
        weights = DeltaWeights.of(part, share.weights, share.shard)
        self._projection = share.weight(weights.projection.rows(weights.features))
        self._controls = share.weight(weights.controls)
        self._net = Recurrence(part, *map(share.place, (weights.taps, weights.decays, weights.gains)))
        self._out = share.out_of(part)

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        kernels = step.kernels
        projected = step.project(inputs, self._projection)
        outputs = kernels.recur(
            projected, step.in_float32(inputs, self._controls), self._net, *step.of_layer(*self._place)
        )
        return step.finish(outputs, self._out)
