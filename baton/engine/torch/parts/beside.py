"""An MLP beside a layer's experts. Each of the two ends in an exchange of its own, since each sum is normed alone."""

import torch
from torch import Tensor

from baton.engine.torch.kernels.interface import Gains, Parts
from baton.engine.torch.parts.context import LayerContext, normed
from baton.engine.torch.parts.mlps import RankExperts, RankMlp
from baton.engine.torch.share import Share
from baton.models.architecture import Beside


class RankBeside:
    def __init__(self, part: Beside, share: Share) -> None:
        self._mlp = RankMlp(part.mlp, share)
        self._before_mlp = share.gains(part.before_mlp)
        self._after_mlp = share.gains(part.after_mlp)
        self._before_router = share.gains(part.before_router)
        self._after_experts = share.gains(part.after_experts)

    def forward(self, experts: RankExperts, inputs: Tensor, hidden: Tensor, step: LayerContext) -> Parts:
        """Return the sum of both normed outputs. `inputs` are the experts', and `hidden` has this rank's rows."""

        def inputs_by(norm: Gains | None) -> Tensor:
            return step.rows.whole(normed(step.kernels, hidden, norm, inputs.dtype))

        total = torch.zeros_like(hidden)
        of_mlp = self._mlp.forward(inputs_by(self._before_mlp), step)
        step.kernels.add_and_norm(total, of_mlp._replace(norm=self._after_mlp), None, inputs.dtype)
        of_experts = experts.forward(inputs, step, router_inputs=inputs_by(self._before_router))
        step.kernels.add_and_norm(total, of_experts._replace(norm=self._after_experts), None, inputs.dtype)
        return Parts(total[None])
