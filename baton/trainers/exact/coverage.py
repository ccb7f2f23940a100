"""Describe a trainer's model, and refuse by name all that it would compute otherwise than a cluster."""

from dataclasses import replace
from itertools import accumulate
from types import NoneType
from typing import Any

from torch import Tensor

from baton.engine.torch import private
from baton.errors import InvalidRequestError, StartupError, UnsupportedError
from baton.models import configs, families, hub
from baton.models.adapters import adaptable_modules
from baton.models.architecture import Architecture
from baton.models.source import Source
from baton.models.tensors.checkpoint import read_entries
from baton.models.tensors.inventory import Inventory, own_name
from baton.trainers.exact.sequences import Sequences
from baton.trainers.exact.tensors import active_adapter

# The keys of a config that make a model in training mode compute something else.
_NOISE = ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")
_INSIDE_PEFT = ("base_layer", "original_module")  # what PEFT's modules call the one that they replace
# These change no logit. The outputs never have a cache, and transformers does not read NeMo-RL's flash_attn_kwargs.
_IGNORED_ARGUMENTS = ("use_cache", "cache_position", "max_length_q", "max_length_k", "flash_attn_kwargs")
_EDGES = ("cu_seq_lens_q", "cu_seq_lens_k")  # of packed sequences, for flash attention
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # text is type 0


def describe(model: Any, max_model_len: int | None) -> Architecture:
    """Describe the model as it is in memory, where its config may differ from its checkpoint's."""
    config = model.config
    with hub.naming(model.name_or_path or type(model).__name__):
        if config.model_type not in families.by_model_type():
            raise UnsupportedError("model_type", config.model_type, sorted(families.by_model_type()))
        if getattr(config, "quantization_config", None):
            raise StartupError("the patch does not cover a model with a quantization_config: load one of plain floats")
        if model.get_output_embeddings() is None:
            raise StartupError(f"the patch needs a model with a head of tokens, and {type(model).__name__} has none")
        architecture = configs.architecture_of(config, max_model_len)
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    embedding = architecture.embedding
    architecture = replace(architecture, head=embedding if is_tied else replace(embedding, module="lm_head"))
    check_modules(model, architecture)
    inventory = Inventory.of(architecture)
    for name, _ in model.named_parameters():
        if not (inventory.find(name) or inventory.is_unused(name) or ".lora_" in name):
            raise StartupError(f"the model has the parameter {name}, which a cluster would compute without")
    return architecture


def stored_dtype(model: Any, architecture: Architecture) -> str:
    """Read the type of the floats in the model's checkpoint. Transformers overwrites the config's as it loads."""
    try:
        if not model.name_or_path:
            raise StartupError("the model was not loaded from one")
        entries = read_entries(hub.find_weights(Source.pin(model.name_or_path)))
    except StartupError as error:
        raise StartupError(
            f"compute_dtype auto follows the checkpoint's dtype, but {error}: give the cluster's compute_dtype"
        ) from None
    wanted = f"{architecture.embedding.module}.weight", "lm_head.weight"  # a tied model may store either
    dtypes = {own_name(architecture, name): entry.dtype for name, entry in entries.items()}
    return next(dtypes[name] for name in wanted if name in dtypes)


def check_modules(model: Any, architecture: Architecture) -> None:
    """Look at the model's mode and at PEFT's modules. Both can change between two calls."""
    config = model.config.get_text_config()
    for key in _NOISE if model.training else ():
        if getattr(config, key, 0):
            raise StartupError(f"the model trains with {key} {getattr(config, key)}, which no sampler has: set it to 0")
    inventory = Inventory.of(architecture)
    adaptable = adaptable_modules(architecture)
    for path, module in model.named_modules():
        if any(child in _INSIDE_PEFT for child, _ in module.named_children()) and not inventory.is_unused(path):
            name = own_name(architecture, f"{path}.").removesuffix(".")
            _check_lora(name, module, is_adaptable=name in adaptable)


def _check_lora(name: str, layer: Any, is_adaptable: bool) -> None:
    if not (is_adaptable and hasattr(layer, "lora_A")):
        raise StartupError(
            f"{name} has PEFT's {type(layer).__name__}, but a cluster takes only LoRA, on attention and dense MLPs"
        )
    # PEFT does these two inside its layer's own call, which the patch never makes.
    if any("adapter_names" in getattr(hook, "keywords", ()) for hook in private.forward_pre_hooks(layer)):
        raise InvalidRequestError("a patched model does not take adapter_names: use set_adapter or disable_adapter")
    if layer.merged and layer.disable_adapters:
        raise InvalidRequestError(f"{name} has a merged adapter that is disabled: call unmerge_adapter first")
    if (adapter := active_adapter(layer)) is None:
        return
    if variant := layer.lora_variant.get(adapter):
        raise StartupError(f"{name} has PEFT's {type(variant).__name__}, which a cluster does not implement")
    if layer.lora_bias[adapter]:
        raise StartupError(f"{name} has lora_bias, which a cluster does not implement")
    dropout = layer.lora_dropout[adapter]
    if dropout.training and getattr(dropout, "p", 0):
        raise StartupError(f"{name} trains with lora_dropout {dropout.p}, which no sampler has: set it to 0")


def check_arguments(arguments: dict[str, Any], sequences: Sequences) -> None:
    """Refuse the arguments of transformers' forward pass that would change its result, and that the patch lacks."""
    for name, value in arguments.items():
        if name in _IGNORED_ARGUMENTS or (isinstance(value, NoneType | bool | dict) and not value):
            continue
        if name in _TOKEN_TYPES and isinstance(value, Tensor) and not value.any():
            continue
        if name in _EDGES:
            edges = value.tolist()
        elif name == "seq_idx":
            edges = (value.flatten()[sequences.places].diff().nonzero().flatten() + 1).tolist()
        else:
            raise InvalidRequestError(f"a patched model does not take {name}")
        if not set(edges) <= set(accumulate(sequences.lengths, initial=0)):
            raise InvalidRequestError(f"{name} starts a sequence where position_ids do not return to 0")


def checked_ids(input_ids: Tensor | None, device: str) -> Tensor:
    if input_ids is None:
        raise InvalidRequestError("a patched model needs input_ids, and takes no inputs_embeds")
    if input_ids.device.type != device:
        raise InvalidRequestError(
            f"the model was patched for {device}, but input_ids are on {input_ids.device}: "
            "move the model and its inputs, or give exact.patch another device"
        )
    return input_ids
