"""The forward pass of a patched model, and of its modules.

The model keeps its modules and parameters, so its `state_dict`, its optimizer and its wrappers see no change. The model
still calls its embedding, each layer, its norm and its head as modules, because FSDP gathers a module's parameters when
that module is called. Each of those modules then computes its `Unit`.

All of this is hidden from `torch.compile`, which would replace NumPy's arithmetic with its own.
"""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from baton.config import EngineConfig
from baton.errors import InvalidRequestError
from baton.models.architecture import Architecture, Branch, Experts
from baton.models.tensors.inventory import without_wrappers
from baton.trainers.exact import coverage, operations
from baton.trainers.exact.formulas.branches import Formulas
from baton.trainers.exact.operations import ChosenTokens, Forward, Part
from baton.trainers.exact.sequences import Sequences
from baton.trainers.exact.tensors import Finder

_LOSS_ARGUMENTS = ("num_items_in_batch", "shift_labels", "ignore_index")


@dataclass(frozen=True)
class _Pass:
    """What all modules share in one forward pass."""

    sequences: Sequences
    needs_router_logits: bool
    chosen: ChosenTokens


@dataclass(frozen=True)
class Unit:
    """The parts of the description that one module computes. Its three methods stand in for a module's `forward`."""

    forward: Forward
    path: str
    parts: list[tuple[Part, Finder]]

    @torch.compiler.disable
    def embedding(self, module: Any, input_ids: Tensor) -> Tensor:
        ((_, finder),) = self.parts
        (weight,) = finder.find(module, input_ids.device).values.values()
        return self.forward.embed(functional.embedding(input_ids, weight, module.padding_idx))

    @torch.compiler.disable
    def layer(self, module: nn.Module, rows: Tensor, given: Any = None, **_: Any) -> tuple[Tensor, ...]:
        """Return the next rows, and any routers' logits that are needed. A merge or a last norm is a layer too."""
        sequences = self._own(given).sequences
        rows = _unsealed(rows)
        router_logits = []
        for part, finder in self.parts:
            tensors = finder.find(module, rows.device)
            if given.needs_router_logits and isinstance(part, Branch) and _chooses_by_logits(part):
                router_logits.append(Formulas(tensors, sequences, self.forward.precision).router_logits(part, rows))
            rows = operations.compute(self.forward, part, tensors, rows, sequences, given.chosen)
        return _sealed(rows), *router_logits

    @torch.compiler.disable
    def head(self, module: nn.Module, rows: Tensor, given: Any = None) -> Tensor:
        ((part, finder),) = self.parts
        sequences = self._own(given).sequences
        return operations.compute(
            self.forward, part, finder.find(module, rows.device), _unsealed(rows), sequences, given.chosen
        )

    def _own(self, given: Any) -> _Pass:
        if not isinstance(given, _Pass):
            raise InvalidRequestError(f"{self.path} of a patched model runs only inside the whole model's forward pass")
        return given

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A unit holds no tensor, so a copy of the model, such as a trainer's reference, shares its units."""
        return self


@dataclass(frozen=True)
class Patch:
    architecture: Architecture
    config: EngineConfig  # with its device and its dtype settled
    units: list[Unit]  # the embedding, each layer, any merge of streams, the last norm and the head

    def bind(self, root: nn.Module) -> list[nn.Module]:
        """Have each unit's module compute it, and return those modules.

        Every forward pass does this again, because transformers resets a norm's `forward` when the model changes mode.
        """
        embedding, *layers, head = self.units
        methods: list[Any] = [embedding.embedding, *(each.layer for each in layers), head.head]
        modules = [attrgetter(unit.path)(root) for unit in self.units]
        for method, module in zip(methods, map(_innermost, modules), strict=True):
            module.forward = partial(method, module)
        return modules


@torch.compiler.disable
def patched_forward(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    output_router_logits: bool | None = None,
    return_dict: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Take what transformers' forward pass takes, and return float32 logits. Those of padding are zeros."""
    patch: Patch = self.baton_patch
    model = patch.architecture
    config = self.config.get_text_config()
    for_loss = {name: kwargs.pop(name) for name in _LOSS_ARGUMENTS if name in kwargs}
    input_ids = coverage.checked_ids(input_ids, patch.config.device)
    sequences = Sequences.of(input_ids, attention_mask, position_ids)
    coverage.check_arguments(kwargs, sequences)
    coverage.check_modules(self, model)
    if output_router_logits is None:
        output_router_logits = getattr(config, "output_router_logits", False)
    given = _Pass(sequences, needs_router_logits=bool(output_router_logits), chosen=ChosenTokens())

    embedding, *layers, head = patch.bind(self)
    embedded = embedding(input_ids.flatten()[sequences.places]) * model.embedding_scale
    rows = _sealed(embedded.repeat(1, model.num_streams) if model.merge else embedded)
    router_logits: list[Tensor] = []
    for layer in layers:
        rows, *more = layer(rows, given)
        router_logits += more
    normed = sequences.padded(_unsealed(rows), input_ids.numel()).unflatten(0, input_ids.shape)
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    logits = head(_sealed(normed[:, kept]), given)

    loss = None
    aux_loss = _balancing_loss(model, router_logits)
    if labels is not None:
        loss = self.loss_function(logits=logits, labels=labels, vocab_size=model.vocab_size, **for_loss)
        loss = loss if aux_loss is None else loss + getattr(config, "router_aux_loss_coef", 0) * aux_loss
    by_layer = tuple(sequences.padded(each, input_ids.numel()) for each in router_logits)
    outputs = MoeCausalLMOutputWithPast(loss=loss, aux_loss=aux_loss, logits=logits, router_logits=by_layer or None)
    return outputs.to_tuple() if return_dict is False else outputs


def _chooses_by_logits(branch: Branch) -> bool:
    return isinstance(branch.body, Experts) and not branch.body.routing.table


def _balancing_loss(model: Architecture, router_logits: list[Tensor]) -> Tensor | None:
    """Return the Switch Transformer's loss, over all layers' tokens. As in transformers, sigmoid routers have none."""
    if not router_logits or (routing := next(iter(model.routes)).routing).scoring == "sigmoid":
        return None
    scores = torch.cat(router_logits).softmax(1)
    num_tokens, num_experts = scores.shape
    shares = scores.topk(routing.top_k).indices.flatten().bincount(minlength=num_experts) / num_tokens
    return num_experts * (shares * scores.mean(0)).sum()


def _innermost(module: nn.Module) -> Any:
    """See through the wrappers of FSDP, of activation checkpointing and of torch.compile."""
    wrapped = [child for name, child in module.named_children() if not without_wrappers(f"{name}.")]
    return _innermost(wrapped[0]) if wrapped else module


def _sealed(rows: Tensor) -> Tensor:
    """Disguise float32 rows as complex ones, because FSDP's mixed precision rounds all floats that enter a module."""
    return torch.view_as_complex(rows.contiguous().unflatten(-1, (-1, 2))).clone()  # FSDP warns of a view


def _unsealed(rows: Tensor) -> Tensor:
    return torch.view_as_real(rows).flatten(-2)
