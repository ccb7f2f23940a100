"""What a part of the torch-level model computes with in one step."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.engine.torch.adapters import AdapterSlots, adapter_choices
from baton.engine.torch.exchange import Exchange, RowShare
from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Choices, Gains, Kernels, Parts, Weight
from baton.engine.torch.parts.images import RowAngles
from baton.models.architecture import Activation, SquaredRelu


class LayerContext(NamedTuple):
    kernels: Kernels
    batches: list[Batch]  # by cache
    pools: list[Tensor]  # by cache: [blocks, heads, layers, ...]
    rows: RowShare
    num_addends: int | None  # that this rank sends of each sum, unless it is alone
    adapters: AdapterSlots | None
    chosen: list[Tensor]  # what the last indexer has chosen, once there is one. Later layers may share it
    row_angles: RowAngles | None = None  # only if the model's rope has axes

    def of_layer(self, cache: int, layer: int) -> tuple[Tensor, Batch]:
        return self.pools[cache][:, :, layer], self.batches[cache]

    def project(self, inputs: Tensor, weight: Weight, choices: Choices | None = None) -> Tensor:
        if weight.parts:
            return self._of_parts(inputs, weight, choices).to(inputs.dtype)
        return self.kernels.matmul(inputs, weight, None, choices, self.adapted(inputs, weight))

    def gated(
        self, inputs: Tensor, weight: Weight, activation: Activation | SquaredRelu, choices: Choices | None = None
    ) -> Tensor:
        """Return the activations of an MLP, or with `choices` those of each slot's expert."""
        if weight.parts:  # the kernel adds nothing to their products, and then applies the activation
            products = self._of_parts(inputs, weight, choices)
            zeros = inputs.new_zeros(len(products), weight.values.shape[1])
            return self.kernels.gated_matmul(zeros, Weight(weight.values), activation, None, products)
        return self.kernels.gated_matmul(inputs, weight, activation, choices, self.adapted(inputs, weight))

    def in_float32(self, inputs: Tensor, weight: Weight) -> Tensor:
        """A product that is too sensitive to be rounded."""
        if weight.parts:
            return self._of_parts(inputs, weight, None)
        out = inputs.new_empty(len(inputs), weight.num_features, dtype=torch.float32)
        return self.kernels.matmul(inputs, weight, out, None, self.adapted(inputs, weight))

    def _of_parts(self, inputs: Tensor, weight: Weight, choices: Choices | None) -> Tensor:
        """Multiply by each part of a mixed matrix, and gather the matrix's own products in float32."""
        assert weight.places is not None
        num_rows = choices.experts.numel() if choices else len(inputs)
        products = [inputs.new_zeros(num_rows, part.num_features, dtype=torch.float32) for part in weight.parts]
        for part, out in zip(weight.parts, products, strict=True):
            self.kernels.matmul(inputs, part, out, choices, self.adapted(inputs, part))
        return torch.cat([*products, products[0].new_zeros(num_rows, 1)], 1).index_select(1, weight.places)

    def adapted(self, inputs: Tensor, weight: Weight) -> Tensor | None:
        """What the rows' adapters add to a product."""
        if self.adapters is None or weight.site is None or not len(self.batches[0].adapted):
            return None
        choices = adapter_choices(self.batches[0])
        down = self.adapters.down(weight)
        if not weight.slices:
            return self.adapters.addend(self.kernels, self.kernels.matmul(inputs, down, None, choices), weight, choices)
        own = inputs.new_empty(self.rows.num_own, down.num_features)
        narrowed = self.rows.whole(self.kernels.add_up(self.finish(inputs, down, choices), own))
        return self.adapters.addend(self.kernels, narrowed, weight, choices) if weight.slices.has_first else None

    def sliced(self, inputs: Tensor, weight: Weight, out: Tensor | None, choices: Choices | None = None) -> Tensor:
        """Return this rank's addends of a product whose depth the ranks divide."""
        return self.kernels.sliced_matmul(inputs, weight, out, choices, self.adapted(inputs, weight))

    def finish(self, inputs: Tensor, weight: Weight, choices: Choices | None = None) -> Parts:
        """Return all ranks' addends of such a product, for this rank's rows. Most branches end with it.

        It is an exchange, so all ranks must call it together.
        """
        exchange = Exchange(self.rows, self.num_addends, inputs, weight.num_features)
        return exchange.of_all_ranks(Parts(self.sliced(inputs, weight, exchange.rooms[0], choices)))

    def keep(self, rows: Tensor, place: tuple[int, int] | None) -> None:
        """Write a tap, if the model has it."""
        if place:
            self.kernels.keep_tap(rows.float(), *self.of_layer(*place))
            self.kernels.copy_slots(*self.of_layer(*place))


def normed(kernels: Kernels, rows: Tensor, norm: Gains | None, dtype: torch.dtype | None = None) -> Tensor:
    """Return the rows normed, in `dtype` or else in their own."""
    zeros = torch.zeros_like(rows, dtype=torch.float32)
    return kernels.add_and_norm(zeros, Parts(rows[None]), norm, dtype or rows.dtype)
