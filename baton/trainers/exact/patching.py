"""Replace the forward pass of a transformers model.

The model keeps its modules and parameters, so its `state_dict`, its optimizer and its wrappers see no change. The model
still calls its embedding, each layer, its norm and its head as modules, because FSDP gathers a module's parameters when
that module is called. Each of those modules then computes its `Unit`.
"""

import importlib
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from baton.config import EngineConfig
from baton.config.engine import ComputeDtype, Device, KvDtype, Quantization
from baton.engine.arithmetic import with_compute_dtype
from baton.engine.devices import choose_device
from baton.engine.footprint import check_options
from baton.errors import InvalidRequestError, StartupError
from baton.models.architecture import Architecture, Branch, Linear
from baton.models.tensors.inventory import own_name, without_wrappers
from baton.trainers.exact import coverage, operations
from baton.trainers.exact.operations import Forward, Part
from baton.trainers.exact.sequences import Sequences
from baton.trainers.exact.tensors import Finder

Model = TypeVar("Model", bound=nn.Module)

_LOSS_ARGUMENTS = ("num_items_in_batch", "shift_labels", "ignore_index")


def patch(
    model: Model,
    *,
    compute_dtype: ComputeDtype = EngineConfig.compute_dtype,
    kv_dtype: KvDtype = EngineConfig.kv_dtype,
    quantization: Quantization = EngineConfig.quantization,
    max_model_len: int | None = EngineConfig.max_model_len,
    device: Device = EngineConfig.device,
) -> Model:
    """Give a transformers model, or PEFT's wrapper of one, the arithmetic of a cluster with these options."""
    root = _transformers_model(model)
    if root is None:
        raise StartupError(f"the patch needs a transformers model, and this is a {type(model).__name__}")
    architecture = coverage.describe(root, max_model_len)
    config = choose_device(
        EngineConfig(compute_dtype=compute_dtype, kv_dtype=kv_dtype, quantization=quantization, device=device)
    )
    check_options(architecture, config)
    config = with_compute_dtype(config, architecture, lambda: coverage.stored_dtype(root, architecture))
    forward = forward_for(architecture, config)
    units = [
        Unit(forward, path, [(part, Finder(architecture, part, attrgetter(path)(root), path)) for part in parts])
        for path, parts in _module_paths(root, architecture)
    ]
    root.baton_patch = Patch(architecture, config, units)
    root.baton_patch.bind(root)
    root.forward = MethodType(_forward, root)
    return model


def forward_for(model: Architecture, config: EngineConfig) -> Forward:
    """Only a GPU needs Triton, and only a CPU needs Numba's kernels, so each is imported when it is needed."""
    if config.device == "cuda":
        from baton.trainers.exact.gpu import GpuForward

        kernels: Any = importlib.import_module("baton.engine.torch.kernels.cuda")
        return GpuForward(model, config, kernels)
    from baton.trainers.exact.cpu import CpuForward

    return CpuForward(model, config)


def is_patched(model: nn.Module) -> bool:
    """Tell whether a model has the patch. It may be wrapped, as by PEFT, DDP or FSDP."""
    return hasattr(_transformers_model(model), "baton_patch")


def patch_of(model: nn.Module) -> "Patch":
    if not is_patched(model):
        raise InvalidRequestError("the model has transformers' own arithmetic: give it to exact.patch first")
    return cast(Patch, _transformers_model(model).baton_patch)


@dataclass(frozen=True)
class Unit:
    """The parts of the description that one module computes. The methods stand in for that module's `forward`."""

    forward: Forward
    path: str
    parts: list[tuple[Part, Finder]]

    def embed(self, module: Any, input_ids: Tensor) -> Tensor:
        ((_, finder),) = self.parts
        (weight,) = finder.find(module, input_ids.device).values.values()
        return self.forward.embed(functional.embedding(input_ids, weight, module.padding_idx))

    def compute(self, module: nn.Module, rows: Tensor, sequences: Any = None, **_: Any) -> Tensor:
        if not isinstance(sequences, Sequences):
            raise InvalidRequestError(f"{self.path} of a patched model runs only inside the whole model's forward pass")
        rows = _unsealed(rows)
        for part, finder in self.parts:
            rows = operations.compute(self.forward, part, finder.find(module, rows.device), rows, sequences)
        return rows if isinstance(part, Linear) else _sealed(rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A unit holds no tensor, so a copy of the model, such as a trainer's reference, shares its units."""
        return self


@dataclass(frozen=True)
class Patch:
    architecture: Architecture
    config: EngineConfig  # with its device and its dtype settled
    units: list[Unit]  # the embedding, each layer, the last norm and the head

    def bind(self, root: nn.Module) -> list[nn.Module]:
        """Have each unit's module compute it, and return those modules.

        Every forward pass does this again, because transformers resets a norm's `forward` when the model's mode changes.
        """
        modules = [attrgetter(unit.path)(root) for unit in self.units]
        for unit, module in zip(self.units, map(_innermost, modules), strict=True):
            module.forward = partial(unit.embed if unit is self.units[0] else unit.compute, module)
        return modules


def _transformers_model(model: nn.Module) -> Any:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def _innermost(module: nn.Module) -> Any:
    """See through the wrappers of FSDP, of activation checkpointing and of torch.compile."""
    wrapped = [child for name, child in module.named_children() if not without_wrappers(f"{name}.")]
    return _innermost(wrapped[0]) if wrapped else module


def _module_paths(root: nn.Module, model: Architecture) -> list[tuple[str, list[Part]]]:
    """Return the path and the parts of the embedding, each layer, the last norm and the head."""
    paths = {own_name(model, f"{path}."): without_wrappers(f"{path}.")[:-1] for path, _ in root.named_modules()}
    layers: dict[str, list[Part]] = {}
    for branch in model.branches:
        layers.setdefault(_layer_of(branch), []).append(branch)
    modules: list[tuple[str, list[Part]]] = [
        (model.embedding.module, [model.embedding]),
        *layers.items(),
        (model.norm.gains.name.removesuffix(".weight"), [model.norm]),
        ("lm_head", [model.head]),
    ]
    return [(paths[f"{name}."], parts) for name, parts in modules]


def _layer_of(branch: Branch) -> str:
    """Every branch has a norm, which lies directly in its layer: model.layers.3.input_layernorm.weight."""
    norm = branch.before or branch.after
    assert norm
    return norm.gains.name.rsplit(".", 2)[0]


def _forward(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    return_dict: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Take what transformers' forward pass takes, and return float32 logits. Those of padding are zeros."""
    patch: Patch = self.baton_patch
    for_loss = {name: kwargs.pop(name) for name in _LOSS_ARGUMENTS if name in kwargs}
    coverage.check_arguments(kwargs, has_position_ids=position_ids is not None)
    coverage.check_modules(self, patch.architecture)
    if input_ids is None:
        raise InvalidRequestError("a patched model needs input_ids")
    if input_ids.device.type != patch.config.device:
        raise InvalidRequestError(
            f"the model was patched for {patch.config.device}, but input_ids are on {input_ids.device}: "
            "move the model and its inputs, or give exact.patch another device"
        )
    sequences = Sequences.of(input_ids, attention_mask, position_ids)
    embedding, *modules, head = patch.bind(self)
    rows = _sealed(embedding(input_ids.flatten()[sequences.places]) * patch.architecture.embedding_scale)
    for module in modules:
        rows = module(rows, sequences)
    normed = _unsealed(rows)
    padded = normed.new_zeros(input_ids.numel(), normed.shape[1]).index_copy(0, sequences.places, normed)
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    inputs = padded.unflatten(0, input_ids.shape)[:, kept]
    logits = head(_sealed(inputs.flatten(0, 1)), sequences).unflatten(0, inputs.shape[:2])
    loss = None
    if labels is not None:
        loss = self.loss_function(logits=logits, labels=labels, vocab_size=patch.architecture.vocab_size, **for_loss)
    outputs = CausalLMOutputWithPast(loss=loss, logits=logits)
    return outputs.to_tuple() if return_dict is False else outputs


def _sealed(rows: Tensor) -> Tensor:
    """View float32 rows as complex numbers, because FSDP's mixed precision rounds all floats that enter a module."""
    return torch.view_as_complex(rows.contiguous().unflatten(1, (-1, 2)))


def _unsealed(rows: Tensor) -> Tensor:
    return torch.view_as_real(rows).flatten(1)
