"""Patch a transformers model: settle its arithmetic as a worker would, and divide its description among its modules."""

import importlib
from operator import attrgetter
from types import MethodType
from typing import Any, TypeVar, cast

from torch import nn
from transformers import PreTrainedModel

from baton.config import EngineConfig
from baton.config.engine import ComputeDtype, Device, KvDtype, Quantization
from baton.engine.arithmetic import with_compute_dtype
from baton.engine.devices import choose_device
from baton.engine.footprint import check_options
from baton.errors import InvalidRequestError, StartupError
from baton.models.architecture import Architecture, Branch
from baton.models.tensors.inventory import own_name, without_wrappers
from baton.trainers.exact import coverage
from baton.trainers.exact.cpu import CpuForward
from baton.trainers.exact.gpu import GpuForward
from baton.trainers.exact.modules import Patch, Unit, patched_forward
from baton.trainers.exact.operations import Forward, Part
from baton.trainers.exact.tensors import Finder

Model = TypeVar("Model", bound=nn.Module)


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
    root.forward = MethodType(patched_forward, root)
    return model


def forward_for(model: Architecture, config: EngineConfig) -> Forward:
    if config.device == "cuda":
        kernels: Any = importlib.import_module("baton.engine.torch.kernels.cuda")  # only a GPU's machine has Triton
        return GpuForward(model, config, kernels)
    return CpuForward(model, config)


def is_patched(model: nn.Module) -> bool:
    """Tell whether a model has the patch. It may be wrapped, as by PEFT, DDP or FSDP."""
    return hasattr(_transformers_model(model), "baton_patch")


def patch_of(model: nn.Module) -> Patch:
    if not is_patched(model):
        raise InvalidRequestError("the model has transformers' own arithmetic: give it to exact.patch first")
    return cast(Patch, _transformers_model(model).baton_patch)


def _transformers_model(model: nn.Module) -> Any:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def _module_paths(root: nn.Module, model: Architecture) -> list[tuple[str, list[Part]]]:
    """Return the path and the parts of the embedding, each layer, any merge, the last norm and the head."""
    paths = {own_name(model, f"{path}."): without_wrappers(f"{path}.")[:-1] for path, _ in root.named_modules()}
    layers: dict[str, list[Part]] = {}
    for branch in model.branches:
        layers.setdefault(_layer_of(branch), []).append(branch)
    merges: list[tuple[str, list[Part]]] = []
    if model.merge:
        merges.append((model.merge.projection.name.rpartition(".")[0], [model.merge]))
    modules: list[tuple[str, list[Part]]] = [
        (model.embedding.module, [model.embedding]),
        *layers.items(),
        *merges,
        (model.norm.gains.name.removesuffix(".weight"), [model.norm]),
        ("lm_head", [model.head]),
    ]
    return [(paths[f"{name}."], parts) for name, parts in modules]


def _layer_of(branch: Branch) -> str:
    """Every branch has a norm, which lies directly in its layer: model.layers.3.input_layernorm.weight."""
    norm = branch.before or branch.after
    assert norm
    return norm.gains.name.rsplit(".", 2)[0]
