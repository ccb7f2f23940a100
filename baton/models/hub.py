"""Describe a model from a hub name or a folder. Only the launcher needs this, and with it transformers."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from baton.errors import StartupError
from baton.models.description import Architecture, ModelDescription, RopeScaling
from baton.models.weights import HEAD, has_a_head_of_its_own

logger = logging.getLogger(__name__)

_GGUF_NAME = re.compile(r"[.-]gguf(:\w+)?$", re.IGNORECASE)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_ROPE_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def describe(name: str, with_weights: bool = True) -> ModelDescription:
    """Fetch what is missing, with progress bars, and refuse what Baton would run wrongly."""
    try:
        return _describe(name, with_weights)
    except StartupError:
        raise
    except Exception as error:  # the hub and transformers raise many kinds for a bad name or file
        raise StartupError(f"cannot load model {name!r}: {' '.join(str(error).split())}") from error


def _describe(name: str, with_weights: bool) -> ModelDescription:
    refuse_other_formats(name)
    config_file = _find(name, "config.json")
    if config_file is None:
        if _find(name, "adapter_config.json"):
            raise StartupError(f"model {name!r} is a LoRA adapter: merge it into its base model, and serve that")
        raise StartupError(f"model {name!r} is neither a folder with a config.json nor a model on a reachable hub")
    model_type = _read_json(config_file).get("model_type")
    if model_type not in _FAMILIES:
        raise StartupError(f"model {name!r} has model_type {model_type!r}; Baton supports {', '.join(_FAMILIES)}")

    from transformers import AutoConfig  # slow, so it comes after the quick refusals

    config = AutoConfig.from_pretrained(config_file.parent)
    architecture = _architecture(name, model_type, config)
    tokenizer_files = {file: _find(name, file) for file in _TOKENIZER_FILES}
    if tokenizer_files["tokenizer.json"] is None:
        raise StartupError(f"model {name!r} has no tokenizer.json")
    tokenizer = load_tokenizer(str(config_file.parent))
    generation_file = _find(name, "generation_config.json")
    listed = _read_json(generation_file).get("eos_token_id") if generation_file else config.eos_token_id
    weight_files = _weight_files(name) if with_weights else ()
    if architecture.tied_embeddings and has_a_head_of_its_own(weight_files):
        logger.warning("model %r says that it ties its embeddings, but its %s differs, and so is used", name, HEAD)
        architecture = replace(architecture, tied_embeddings=False)
    return ModelDescription(
        name=name,
        architecture=architecture,
        end_ids=end_ids_of(tokenizer, listed, config.eos_token_id, architecture.vocab_size),
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        weight_files=weight_files,
    )


def load_tokenizer(source: str) -> Any:
    """The one in tokenizer.json. `AutoTokenizer` would rebuild it as the class that the config names."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(source)


def end_ids_of(tokenizer: Any, listed: Any, of_config: Any, vocab_size: int) -> frozenset[int]:
    """The tokenizer's and those `listed`, or else config.json's. A file gives one, several or none."""

    def valid(ids: Any) -> frozenset[int]:
        return frozenset(i for i in (ids if isinstance(ids, list) else [ids]) if i is not None and i < vocab_size)

    return valid(tokenizer.eos_token_id) | valid(listed) or valid(of_config)


def refuse_other_formats(name: str) -> None:
    path = Path(name).expanduser()
    in_folder = path.is_dir() and any(path.glob("*.[gG][gG][uU][fF]")) and not any(path.glob("*.safetensors"))
    if in_folder or (not path.is_dir() and _GGUF_NAME.search(name)):
        raise StartupError(f"model {name!r} is in GGUF, which Baton does not read: serve its original in safetensors")
    if path.is_file():
        raise StartupError(f"model {name!r} is one file: name the folder that has it, with config.json beside it")


def _architecture(name: str, model_type: str, config: Any) -> Architecture:
    rope = config.rope_parameters
    window = None if model_type == "llama" else config.sliding_window
    layer_types = getattr(config, "layer_types", None) or []
    supported: dict[str, tuple[Any, list[Any]]] = {
        "hidden_act": (config.hidden_act, ["silu"]),
        "attention_bias": (getattr(config, "attention_bias", False), [False]),
        "mlp_bias": (getattr(config, "mlp_bias", False), [False]),
        "layer_types": (sorted(set(layer_types) - {"full_attention", "sliding_attention"}), [[]]),
        "dual_chunk_attention_config": (getattr(config, "dual_chunk_attention_config", None), [None]),
        "quantization_config": (getattr(config, "quantization_config", None), [None]),
        "rope_type": (rope["rope_type"], ["default", "linear", "llama3"]),
        "partial_rotary_factor": (rope.get("partial_rotary_factor", 1), [1]),
        "architectures": (config.architectures, [None, [_FAMILIES[model_type]]]),
    }
    for key, (value, allowed) in supported.items():
        if value not in allowed:
            raise StartupError(f"model {name!r} sets {key} to {value!r}, which is not supported")
    if window is not None and window < 1:
        raise StartupError(f"model {name!r} sets sliding_window to {window}, which leaves nothing to attend to")
    scaling = {key: rope[key] for key in _ROPE_SCALING_KEYS if key in rope}
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        norm_eps=config.rms_norm_eps,
        rope_theta=rope["rope_theta"],
        rope_scaling=None if rope["rope_type"] == "default" else RopeScaling(rope["rope_type"], **scaling),
        tied_embeddings=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
        qkv_bias=model_type == "qwen2",
        qk_norm=model_type == "qwen3",
        sliding_window=window,
        full_attention_layers=tuple(i for i, kind in enumerate(layer_types) if window and kind == "full_attention"),
    )


def _weight_files(name: str) -> tuple[str, ...]:
    if single := _find(name, "model.safetensors"):
        return (str(single),)
    index = _find(name, "model.safetensors.index.json")
    if index is None:
        if any(Path(name).expanduser().glob("pytorch_model*.bin")):
            raise StartupError(f"model {name!r} has its weights in pickles, which Baton never loads: save safetensors")
        raise StartupError(f"model {name!r} has no model.safetensors and no index of shards")
    shards = {shard: _find(name, shard) for shard in sorted(set(_read_json(index)["weight_map"].values()))}
    if missing := [shard for shard, path in shards.items() if path is None]:
        raise StartupError(f"model {name!r} lacks the shard {missing[0]}")
    return tuple(str(path) for path in shards.values())


def _find(name: str, file: str) -> Path | None:
    folder = Path(name).expanduser()
    if folder.is_dir() or name.startswith((".", "/", "~")):
        return (folder / file).absolute() if (folder / file).is_file() else None
    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError:
        return None


def _read_json(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_bytes())
    return content
