"""What a part of the torch-level model computes with in one step."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.engine.torch.adapters import AdapterSlots, adapter_choices
from baton.engine.torch.exchange import Exchange, RowShare
from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Choices, Gains, Kernels, Parts, Weight


class LayerContext(NamedTuple):
    kernels: Kernels
    batches: list[Batch]  # by cache
    pools: list[Tensor]  # by cache: [blocks, heads, layers, ...]
    rows: RowShare
    num_addends: int | None  # that this rank sends of each sum, unless it is alone
    adapters: AdapterSlots | None
    chosen: list[Tensor]  # what the last indexer has chosen, once there is one. Later layers may share it

    def of_layer(self, cache: int, layer: int) -> tuple[Tensor, Batch]:
        return self.pools[cache][:, :, layer], self.batches[cache]

    def project(self, inputs: Tensor, weight: Weight, choices: Choices | None = None) -> Tensor:
        return self.kernels.matmul(inputs, weight, None, choices, self.adapted(inputs, weight))

    def in_float32(self, inputs: Tensor, weight: Weight) -> Tensor:
        """A product that is too sensitive to be rounded."""
        out = inputs.new_empty(len(inputs), weight.num_features, dtype=torch.float32)
        return self.kernels.matmul(inputs, weight, out, None, self.adapted(inputs, weight))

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


def normed(kernels: Kernels, rows: Tensor, norm: Gains | None) -> Tensor:
    return kernels.add_and_norm(torch.zeros_like(rows, dtype=torch.float32), Parts(rows[None]), norm, rows.dtype)
