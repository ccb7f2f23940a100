"""The operations of a patched model. Each is an `autograd.Function` over one part of the model's description.

The forward pass keeps only the operation's input rows, and the experts that each row chose. The backward pass computes
what lies inside the part again from those, as gradient checkpointing does, and so always takes the sampler's experts.
Sparse attention keeps its chosen tokens in the same way.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.models.architecture import Branch, HyperConnection, LatentAttention, Linear, Norm
from baton.trainers.exact.formulas.branches import Formulas, Precision
from baton.trainers.exact.sequences import Sequences
from baton.trainers.exact.tensors import Tensors

Part = Branch | HyperConnection | Norm | Linear  # the last three are the model's `merge`, its last norm and its head


class Forward(Protocol):
    """Computes a part as a worker on this device does. All rows are float32."""

    precision: Precision  # of the backward pass
    logit_cap: float | None  # the model's, which belongs to the operation of its head

    def embed(self, embeddings: Tensor) -> Tensor:
        """Return the embeddings as the worker holds them. Any rounding must pass the gradient through."""

    def branch(
        self, part: Branch, tensors: Tensors, hidden: Tensor, sequences: Sequences, chosen: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the residual stream after the branch, and any experts or tokens that the rows chose, as [rows, top k].

        A branch that shares an earlier one's choice of tokens is given that as `chosen`.
        """

    def merge(self, part: HyperConnection, tensors: Tensors, hidden: Tensor) -> Tensor: ...

    def norm(self, part: Norm, tensors: Tensors, hidden: Tensor) -> Tensor: ...

    def head(self, part: Linear, tensors: Tensors, inputs: Tensor, logits: Tensor) -> None:
        """Fill the logits."""


class ChosenTokens:
    """Takes an indexer's choice to the later layers that share it, within one forward pass.

    It is no dataclass, because FSDP copies those on their way into a layer.
    """

    def __init__(self) -> None:
        self._latest: Tensor | None = None
        self._shared: dict[LatentAttention, Tensor | None] = {}

    def shared_with(self, part: Branch) -> Tensor | None:
        """Checkpointing runs a layer again after all the later ones, so each layer remembers its first answer."""
        if isinstance(part.body, LatentAttention) and part.body.shares_choice:
            return self._shared.setdefault(part.body, self._latest)
        return None

    def record(self, part: Branch, chosen: Tensor | None) -> None:
        if isinstance(part.body, LatentAttention):
            self._latest = chosen


@dataclass(frozen=True)
class _Call:
    forward: Forward
    part: Part
    tensors: Tensors
    sequences: Sequences
    chosen: ChosenTokens


def compute(
    forward: Forward, part: Part, tensors: Tensors, rows: Tensor, sequences: Sequences, chosen: ChosenTokens
) -> Tensor:
    # The call outlives the forward pass, so it must not hold tensors that FSDP wants to free.
    without_values = Tensors(tensors.places, dict.fromkeys(tensors.values, torch.empty(0)), tensors.lora_scales)
    call = _Call(forward, part, without_values, sequences, chosen)
    outputs: Tensor = _Operation.apply(call, rows, *tensors.values.values())
    return outputs


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, rows: Tensor, *values: Tensor) -> Tensor:
        tensors = call.tensors.with_values(values)
        choices = None
        # Triton launches on the thread's current GPU.
        with torch.accelerator.device_index(rows.device.index), torch.autocast(rows.device.type, enabled=False):
            match call.part:
                case Branch():
                    shared = call.chosen.shared_with(call.part)
                    outputs, choices = call.forward.branch(call.part, tensors, rows, call.sequences, shared)
                    call.chosen.record(call.part, choices)
                case HyperConnection():
                    outputs = call.forward.merge(call.part, tensors, rows)
                case Norm():
                    outputs = call.forward.norm(call.part, tensors, rows)
                case Linear():
                    # The head's rows are [batch, length, size]. Trainers change logits in place, so those are no view.
                    outputs = rows.new_empty(*rows.shape[:2], call.part.features)
                    call.forward.head(call.part, tensors, rows.flatten(0, 1), outputs.flatten(0, 1))
        ctx.call = call
        ctx.save_for_backward(choices, rows, *values)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        choices, *saved = ctx.saved_tensors
        needs = ctx.needs_input_grad[1:]
        inputs = [each.detach().requires_grad_(is_needed) for each, is_needed in zip(saved, needs, strict=True)]
        rows, *values = inputs
        formulas = Formulas(call.tensors.with_values(tuple(values)), call.sequences, call.forward.precision)
        with torch.enable_grad(), torch.autocast(rows.device.type, enabled=False):
            match call.part:
                case Branch():
                    outputs = formulas.branch(call.part, rows, choices)
                case HyperConnection():
                    outputs = formulas.merge(call.part, rows)
                case Norm():
                    outputs = formulas.norm(call.part, rows)
                case Linear():
                    outputs = formulas.head(call.part, rows.flatten(0, 1), call.forward.logit_cap).view_as(gradient)
            wanted = [each for each in inputs if each.requires_grad]
            found = iter(torch.autograd.grad(outputs, wanted, gradient, materialize_grads=True))
        return None, *(next(found) if is_needed else None for is_needed in needs)
