"""Describe a trained drafter that reads its target's hidden states: an EAGLE-3 head, or the model's own MTP layer."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from baton.errors import StartupError, UnsupportedError
from baton.models import configs, hub
from baton.models.architecture import NO_WINDOW, Architecture, Branch, Fusion, Linear, Norm, Tap, changed
from baton.models.description import ModelDescription
from baton.models.families import parts
from baton.models.formats.kv_scales import with_kv_scales, without_kv_scales
from baton.models.formats.pickles import as_safetensors
from baton.models.rope import Rope
from baton.models.source import Source
from baton.models.tensors.checkpoint import Entry, read_entries
from baton.models.tensors.inventory import own_name
from baton.models.tensors.weights import Weights

_LAYER_TYPES = ("llama", "qwen3")
_VARIANTS = ("parallel_drafting", "quantization_config")
_LAYERS = "eagle_aux_hidden_state_layer_ids"
# The maps between the two vocabularies, and the copies of the target's last layers that `speculators` trains against.
_NOT_WEIGHTS = ("d2t", "t2d", "verifier_norm.weight", "verifier_lm_head.weight")


def with_taps(model: ModelDescription, draft: ModelDescription | None) -> ModelDescription:
    """The target, keeping what a head reads of it."""
    if not (draft and draft.architecture.fusion):
        return model
    return replace(model, architecture=replace(model.architecture, taps=draft.architecture.fusion.taps))


def describe_mtp(model: ModelDescription, max_model_len: int | None) -> ModelDescription:
    with hub.naming(model.name):
        folder = hub.config_file(Source(model.name, model.commit)).parent
        stored = sorted(read_entries(model.weight_files))
        head = configs.remember(folder, configs.CONFIG_FILES, _read_mtp, max_model_len, stored)
    if model.architecture.ignores_kv_scales:
        head = without_kv_scales(head)
    draft = replace(model, architecture=replace(head, head=model.architecture.head), image_processing=None)
    try:
        Weights(draft)
    except StartupError as error:
        raise StartupError(f"--speculation mtp needs the layer of multi-token prediction, but {error}") from None
    return draft


def _read_mtp(folder: Path, max_model_len: int | None, stored: list[str]) -> Architecture:
    return configs.architecture_of(configs.read_config(folder), max_model_len, stored, as_mtp=True)


def describe_eagle3(
    name: str, model: ModelDescription, max_model_len: int | None, commit: str | None = None
) -> ModelDescription:
    """Its files come after the target's, from which it takes the embedding and the output layer if it has none."""
    with hub.naming(name):
        source = Source(name, commit) if commit else Source.pin(name)
        settings = configs.read_json(hub.config_file(source))
        files = _find_weights(source) if model.weight_files else ()
        own = read_entries(files)
        head = _eagle3(settings, own, _as_stored(model))
        head = changed(head, Rope, lambda rope: rope.for_length(max_model_len or head.max_positions or 0))
        head = without_kv_scales(head) if model.architecture.ignores_kv_scales else with_kv_scales(head, own)
        all_files = model.weight_files + files
        draft = replace(
            model, name=name, architecture=head, weight_files=all_files, commit=source.commit, image_processing=None
        )
        hub.refuse_unread(name, sorted(set(Weights(draft).unread()) & set(own) - set(_NOT_WEIGHTS)))
        return draft


def _find_weights(source: Source) -> tuple[str, ...]:
    """EAGLE's authors publish their heads as pickles."""
    has_safetensors = source.find("model.safetensors") or source.find("model.safetensors.index.json")
    if not has_safetensors and (pickled := source.find("pytorch_model.bin")):
        return (str(as_safetensors(pickled)),)
    return hub.find_weights(source)


def _as_stored(model: ModelDescription) -> Architecture:
    """The target, with its embedding and output layer under the names that its checkpoint has."""
    target = model.architecture
    stored = {
        own_name(target, name).rpartition(".")[0]: name.rpartition(".")[0] for name in read_entries(model.weight_files)
    }
    embedding, head = (
        replace(each, module=stored.get(each.module, each.module)) for each in (target.embedding, target.head)
    )
    return replace(target, embedding=embedding, head=head)


def _eagle3(settings: dict[str, Any], own: dict[str, Entry], target: Architecture) -> Architecture:
    """The authors' layout has one flat config and a `midlayer`. That of `speculators` nests the layer's config."""
    if own and "fc.weight" not in own:
        raise StartupError(
            "--draft-model has no fc.weight, so it is no EAGLE-3 head: a whole model needs --speculation draft"
        )
    nested = settings.get("eagle_config") or {}
    layers = settings.get(_LAYERS) or [layer + 1 for layer in nested.get(_LAYERS) or ()]  # those are of outputs
    settings = settings | nested
    config = _layer_config(settings)
    size = config.hidden_size
    layer = "layers.0" if "layers.0.hidden_norm.weight" in own else "midlayer"
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    window = parts.window(config, 0) if slides else NO_WINDOW
    attention = parts.attention(config, layer, head_norms=config.model_type == "qwen3", window=window)
    query, key, value = (replace(each, depth=2 * size) for each in (attention.query, attention.key, attention.value))
    taps = _taps(layers, target)
    num_logits = settings.get("draft_vocab_size") or target.vocab_size
    fusion = Fusion(
        taps=taps,
        lift=Linear("fc", size, len(taps) * target.hidden_size, "fc.bias" in own),
        embedding_norm=parts.norm(config, f"{layer}.input_layernorm"),
        state_norm=parts.norm(config, f"{layer}.hidden_norm"),
        norms_residual=bool(settings.get("norm_before_residual")),
        norms_output=bool(settings.get("norm_output")),
        token_ids=_token_ids(own, num_logits, target.vocab_size),
        tap_norms=_tap_norms(settings, config, taps),
    )
    has_embedding = "embed_tokens.weight" in own or size != target.hidden_size
    has_head = "lm_head.weight" in own or (num_logits, size) != (target.vocab_size, target.hidden_size)
    return Architecture(
        embedding=Linear("embed_tokens", target.vocab_size, size) if has_embedding else target.embedding,
        branches=(
            Branch(None, replace(attention, query=query, key=key, value=value)),
            Branch(parts.norm(config, f"{layer}.post_attention_layernorm"), parts.mlp(config, f"{layer}.mlp")),
        ),
        norm=parts.norm(config, "norm"),
        head=Linear("lm_head", num_logits, size) if has_head else target.head,
        max_positions=target.max_positions,
        fusion=fusion,
    )


def _layer_config(settings: dict[str, Any]) -> Any:
    for key in _VARIANTS:
        if settings.get(key):
            raise UnsupportedError(key, settings[key])
    if (kind := settings.get("speculators_model_type", "eagle3")) != "eagle3":
        raise UnsupportedError("speculators_model_type", kind, ["eagle3"])
    if not settings.get("use_aux_hidden_state", True):
        raise UnsupportedError("use_aux_hidden_state", False)
    layer = settings.get("transformer_layer_config") or settings
    if (model_type := layer.get("model_type", "llama")) not in _LAYER_TYPES:
        raise UnsupportedError("model_type", model_type, list(_LAYER_TYPES))

    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[model_type].from_dict(layer)
    parts.require(config, "num_hidden_layers", 1)
    return config


def _taps(layers: list[int], target: Architecture) -> tuple[Tap, ...]:
    """Each is the input of a layer."""
    if target.merge:
        raise StartupError("an EAGLE-3 head reads one residual stream, and this model has several")
    depth = len(target.branches) // 2
    layers = layers or [2, depth // 2, depth - 3]
    if not all(0 <= layer <= depth for layer in layers) or len(set(layers)) < len(layers):
        raise StartupError(f"the head reads the inputs of layers {layers}, which does not suit a model of {depth}")
    return tuple(Tap(2 * layer, target.hidden_size) for layer in layers)


def _tap_norms(settings: dict[str, Any], config: Any, taps: tuple[Tap, ...]) -> tuple[Norm, ...]:
    """Before `fc`, a head may norm its taps together (`norm_before_fc`) or each alone (`fc_norm`)."""
    if settings.get("norm_before_fc") and settings.get("fc_norm"):
        raise UnsupportedError("fc_norm, beside norm_before_fc,", settings["fc_norm"])
    if settings.get("norm_before_fc"):
        return (parts.norm(config, "input_norm", sum(tap.size for tap in taps)),)
    if settings.get("fc_norm"):
        return tuple(parts.norm(config, f"fc_norm.{index}", tap.size) for index, tap in enumerate(taps))
    return ()


def _token_ids(own: dict[str, Entry], num_logits: int, vocab_size: int) -> bytes:
    """`d2t` says how far each of the head's ids lies below the target's."""
    if "d2t" not in own:
        if own and num_logits != vocab_size:
            raise StartupError(f"the head has {num_logits} tokens and the model {vocab_size}, but no d2t maps them")
        return b""
    offsets = own["d2t"].read().astype(np.int64)
    token_ids = np.arange(offsets.size) + offsets.ravel()
    if offsets.shape != (num_logits,) or token_ids.min() < 0 or token_ids.max() >= vocab_size:
        raise StartupError(f"the head's d2t does not map its {num_logits} tokens into the model's {vocab_size}")
    return token_ids.astype(np.int32).tobytes()
