"""An MLP and a mixture of experts. A rank holds some features of each MLP, and some experts."""

import numpy as np
from torch import Tensor

from baton.engine.torch.exchange import Exchange
from baton.engine.torch.kernels.interface import Choices, Parts
from baton.engine.torch.parts.context import LayerContext
from baton.engine.torch.share import Share
from baton.models.architecture import Experts, Mlp
from baton.models.caches import place_of, taps_in
from baton.models.formats.matrix import Matrix
from baton.models.tensors.slices import even_edges, inner_edges
from baton.models.tensors.weights import Weights


def _gate_and_up(weights: Weights, mlp: Mlp, inner: slice = slice(None)) -> Matrix:
    """Return some inner features of both, in pairs of a gate and an up. Without a gate, return the ups."""
    if mlp.gate is None:
        return weights.matrix(mlp.up, inner)
    both = Matrix.join([weights.matrix(mlp.gate, inner), weights.matrix(mlp.up, inner)])
    return both.rows(np.arange(len(both.values)).reshape(2, -1).T.ravel())


class RankMlp:
    def __init__(self, part: Mlp, share: Share) -> None:
        edges = inner_edges(part.up.features, share.num_slices)
        first, *_, stop = share.own_edges(edges)
        self._activation = part.activation
        self._gate_up = share.weight(_gate_and_up(share.weights, part, slice(first, stop)))
        self.down = share.sliced(part.down, edges)

    def gated(self, inputs: Tensor, step: LayerContext) -> Tensor:
        return step.gated(inputs, self._gate_up, self._activation)

    def forward(self, inputs: Tensor, step: LayerContext) -> Parts:
        return step.finish(self.gated(inputs, step), self.down)


class RankExperts:
    """A rank has whole experts, or none if there are too few. Every rank has the router, and makes the same choices."""

    def __init__(self, part: Experts, share: Share) -> None:
        weights = share.weights
        self._routing = part.routing
        self._router = share.weight(weights.matrix(part.router))
        self._latent = None
        if part.latent:
            self._latent = tuple(share.weight(weights.matrix(each)) for each in (part.latent.narrow, part.latent.widen))
        bias = part.routing.choice_bias
        self._choice_bias = share.place(weights.vector(bias)) if bias else None
        scales = part.routing.expert_scales
        self._expert_scales = share.place(weights.vector(scales)) if scales else None
        table = part.routing.table
        self._table = share.place(weights.expert_table(table)) if table else None
        edges = even_edges(part.count, share.num_slices)
        first, *_, stop = share.own_edges(edges)
        self._own = range(first, stop)
        self._slices = share.slices(edges)
        self._activation = part.template.activation
        if experts := [part.expert(index) for index in self._own]:
            self._gate_up = share.stack((_gate_and_up(weights, each) for each in experts), len(experts))
            self._down = share.stack((weights.matrix(each.down) for each in experts), len(experts))
        self._shared = RankMlp(part.shared, share) if part.shared else None
        self._shared_gate = share.weight(weights.matrix(part.shared_gate)) if part.shared_gate else None
        tap = weights.model.architecture.routes[part]
        self._routes = place_of(tap, share.caches) if tap in taps_in(share.caches) else None

    def forward(self, inputs: Tensor, step: LayerContext, router_inputs: Tensor | None = None) -> Parts:
        choices = self._choose(inputs if router_inputs is None else router_inputs, step)
        if self._latent:
            return self._through_latent(inputs, choices, step)
        exchange = Exchange(step.rows, step.num_addends, inputs, inputs.shape[1], num_sums=2 if self._shared else 1)
        own = Parts(self._routed(inputs, choices, step, exchange.rooms[0]))
        if self._shared:
            shared = step.sliced(self._shared.gated(inputs, step), self._shared.down, exchange.rooms[1])
            gates = step.in_float32(inputs, self._shared_gate) if self._shared_gate else None
            own = own._replace(shared=shared, shared_gates=gates)
        return exchange.of_all_ranks(own)

    def _through_latent(self, inputs: Tensor, choices: Choices, step: LayerContext) -> Parts:
        """The ranks exchange the experts' outputs while those are narrow. Every rank then widens their sum."""
        assert self._latent and not self._shared_gate
        narrow, widen = self._latent
        latents = step.project(inputs, narrow)
        exchange = Exchange(step.rows, step.num_addends, latents, narrow.num_features)
        addends = exchange.of_all_ranks(Parts(self._routed(latents, choices, step, exchange.rooms[0])))
        total = step.kernels.add_up(addends, latents.new_empty(step.rows.num_own, narrow.num_features))
        routed = step.rows.own(step.in_float32(step.rows.whole(total), widen))
        return Parts(routed[None], shared=self._shared.forward(inputs, step).values if self._shared else None)

    def _choose(self, inputs: Tensor, step: LayerContext) -> Choices:
        logits = step.in_float32(inputs, self._router)
        choices = step.kernels.choose(logits, self._routing, self._choice_bias, step.batches[0], self._own, self._table)
        step.keep(choices.experts, self._routes)
        if self._expert_scales is not None:  # nothing reads the weights of a row of padding, whose experts are -1
            choices.weights.mul_(self._expert_scales[choices.experts])
        return choices

    def _routed(self, inputs: Tensor, choices: Choices, step: LayerContext, out: Tensor | None) -> Tensor:
        kernels = step.kernels
        if not self._own:
            assert out is not None
            return out.zero_()
        gated = step.gated(inputs, self._gate_up, self._activation, choices)
        return kernels.combine(kernels.matmul(gated, self._down, None, choices), choices, self._slices, out)
