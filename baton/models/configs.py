"""From a model's config files to the description of its language model, by way of transformers' config."""

import json
from collections.abc import Callable, Collection
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from packaging.version import Version

from baton.errors import StartupError, UnsupportedError
from baton.models import families
from baton.models.architecture import Architecture, changed
from baton.models.formats.assigning import with_encodings
from baton.models.formats.kv_scales import with_kv_scales
from baton.models.formats.quantization import Quantization, Settings, with_modelopt_file
from baton.models.rope import Rope
from baton.models.tensors.inventory import own_name
from baton.storage.cache import remembered, source_digest

T = TypeVar("T")

_CODE = source_digest("models")

MODELOPT_FILE = "hf_quant_config.json"
CONFIG_FILES = ["config.json", MODELOPT_FILE]  # all that `read_config` reads

_OTHER_FORMAT_KEYS = ("quantization", "compression_config")  # of MLX, and of early compressed-tensors


def remember(folder: Path, files: list[str], read: Callable[..., T], *arguments: Any) -> T:
    """Importing transformers takes longer than all the rest of a start, so what it makes of some files is kept."""
    digests = [xxhash.xxh3_128_hexdigest((folder / file).read_bytes()) for file in files if (folder / file).is_file()]
    code = read.__name__, _CODE, version("transformers"), version("tokenizers")
    return remembered("models", (digests, arguments, code), partial(read, folder, *arguments))


def read_config(folder: Path) -> Any:
    """Transformers' config, which knows each family's defaults and older spellings."""
    settings = read_json(folder / "config.json")
    model_type = settings.get("model_type")
    if model_type not in families.by_model_type():
        raise UnsupportedError("model_type", model_type, sorted(families.by_model_type()))
    if json.detect_encoding((folder / "config.json").read_bytes()) != "utf-8":  # the tokenizer's loader reads it too
        raise StartupError(
            f"transformers cannot read {folder / 'config.json'}: save it as UTF-8 with no byte-order mark"
        )
    refuse_old_transformers(model_type)

    from transformers import CONFIG_MAPPING, AutoConfig  # slow, so it comes after the quick refusals

    family = families.by_model_type()[model_type]
    if known_as := getattr(family, "KNOWN_AS", {}).get(model_type):
        settings = family.completed(settings) if hasattr(family, "completed") else settings
        config = CONFIG_MAPPING[known_as].from_dict(settings | {"model_type": known_as})
        config.model_type = model_type
    elif model_type in CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    else:
        raise StartupError(f"transformers {version('transformers')} does not know {model_type}: upgrade transformers")
    if settings.get("tie_word_embeddings") is not None:  # beside a vision tower, the head belongs to the outer model
        config.get_text_config().tie_word_embeddings = settings["tie_word_embeddings"]
    if (file := folder / MODELOPT_FILE).is_file():
        config.quantization_config = with_modelopt_file(quantization_settings(config), read_json(file))
    return config


def refuse_old_transformers(model_type: str) -> None:
    needed = getattr(families.by_model_type()[model_type], "MIN_TRANSFORMERS", None)
    installed = version("transformers")
    if needed and Version(installed) < Version(needed):
        raise StartupError(f"{model_type} needs transformers {needed} or later, not {installed}: upgrade transformers")


def architecture_of(
    config: Any, max_model_len: int | None = None, stored: Collection[str] = (), as_mtp: bool = False
) -> Architecture:
    """The names of the `stored` tensors tell which modules are quantized. Without them, the config does."""
    refuse_old_transformers(config.model_type)  # a trainer's config has not come through `read_config`
    family = families.by_model_type()[config.model_type]
    # Transformers gives a Mistral that has `layer_types` another type, and leaves its class.
    model_types = [config.model_type, *(["mistral"] if config.model_type == "ministral" else [])]
    if config.architectures not in (None, *([family.ARCHITECTURES[each]] for each in model_types)):
        raise UnsupportedError("architectures", config.architectures)
    text = config.get_text_config()
    if as_mtp and not hasattr(family, "describe_mtp"):
        raise StartupError(f"--speculation mtp needs a family that predicts several tokens, not {config.model_type}")
    if text.hidden_size < 1:
        raise StartupError(f"the model's hidden_size is {text.hidden_size}")
    model: Architecture = family.describe_mtp(text) if as_mtp else family.describe(text)
    longest = max_model_len or model.max_positions or 0
    model = changed(model, Rope, lambda rope: rope.for_length(longest))
    model = with_kv_scales(model, {own_name(model, name) for name in stored})
    settings = quantization_settings(config)
    if not settings:
        for key in _OTHER_FORMAT_KEYS:
            if getattr(config, key, None):
                raise UnsupportedError(f"{key}, without a quantization_config,", getattr(config, key))
        return model
    model = with_encodings(model, Quantization.of(settings), stored)
    return family.as_quantized(model) if hasattr(family, "as_quantized") else model


def quantization_settings(config: Any) -> Settings:
    """Return the `quantization_config`, which is empty for a checkpoint of floats."""
    text = config.get_text_config()
    settings = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None) or {}
    expert_dtype = getattr(text, "expert_dtype", None)  # DeepSeek V4 has it outside
    return {"expert_dtype": expert_dtype, **settings} if settings and expert_dtype else settings


def stored_quantization(folder: Path) -> Settings:
    """Return the format's settings as the files have them, whatever the family, and without importing transformers."""
    config = read_json(folder / "config.json")
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    file = folder / MODELOPT_FILE
    return with_modelopt_file(settings, read_json(file)) if file.is_file() else settings


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
