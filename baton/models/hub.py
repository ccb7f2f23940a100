"""Describe a model from a hub name or a folder. Only the launcher needs this, and with it transformers."""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from packaging.version import Version

from baton.errors import StartupError, UnsupportedError
from baton.models import families
from baton.models.architecture import Architecture, PixelScale, changed
from baton.models.description import ModelDescription
from baton.models.formats.assigning import with_encodings
from baton.models.formats.kv_scales import with_kv_scales, without_kv_scales
from baton.models.formats.quantization import Quantization, Settings, with_modelopt_file
from baton.models.images.processing import PROCESSOR_FILES, ImageProcessing, pixel_scale_of, read_settings
from baton.models.rope import Rope
from baton.models.source import Source
from baton.models.tensors.checkpoint import Entry, holds_same_values, read_entries
from baton.models.tensors.inventory import EMBEDDING, HEAD, own_name
from baton.models.tensors.weights import Weights
from baton.models.tokenizer.loading import fetch_tokenizer, read_tokenizer
from baton.storage.cache import remembered, source_digest

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CODE = source_digest("models")

MODELOPT_FILE = "hf_quant_config.json"
CONFIG_FILES = ["config.json", MODELOPT_FILE]  # all that `read_config` reads

_OTHER_FORMAT_KEYS = ("quantization", "compression_config")  # of MLX, and of early compressed-tensors
_GGUF_NAME = re.compile(r"[.-]gguf(:\w+)?$", re.IGNORECASE)
_DRAFTING_LAYER = re.compile(r"(.+\.\d+\.)eh_proj\.")  # only such a layer has this module


def describe(
    name: str,
    with_weights: bool = True,
    revision: str | None = None,
    max_model_len: int | None = None,
    check: Callable[[Architecture], None] = lambda _: None,
    reads_kv_scales: bool = True,
    takes_images: bool = True,
) -> ModelDescription:
    """Fetch what is missing, with progress bars, and refuse what Baton would run wrongly.

    `max_model_len` is the operator's own, if any. `check` may refuse the model before its weights are fetched.
    """
    with naming(name):
        refuse_other_formats(name)
        source = Source.pin(name, revision)
        folder = config_file(source).parent
        processing, pixel_scale = _image_processing(source, folder) if takes_images else (None, None)
        architecture, of_config = remember(folder, CONFIG_FILES, _summarize_config, max_model_len, pixel_scale)
        check(architecture)
        tokenizer_json, end_id = remember(folder, fetch_tokenizer(source), read_tokenizer)
        generation_file = source.find("generation_config.json")
        listed = read_json(generation_file).get("eos_token_id") if generation_file else of_config
        files = find_weights(source) if with_weights else ()
        if files:
            architecture = _as_stored(name, folder, max_model_len, pixel_scale, read_entries(files))
        model = ModelDescription(
            name=name,
            architecture=architecture if reads_kv_scales else without_kv_scales(architecture),
            end_ids=end_ids_of(end_id, listed, of_config, architecture.vocab_size),
            tokenizer_json=tokenizer_json,
            weight_files=files,
            commit=source.commit,
            image_processing=processing,
        )
        refuse_unread(name, Weights(model).unread())
        return model


def refuse_unread(name: str, unread: list[str]) -> None:
    """A tensor that nothing reads means that the checkpoint computes something that Baton would leave out."""
    if unread:
        others = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
        raise StartupError(
            f"model {name!r} has the tensor {unread[0]}{others}, which its config.json does not explain. "
            "Baton would compute without that, and so might answer wrongly: correct the config, or remove the tensors"
        )


def remember(folder: Path, files: list[str], read: Callable[..., T], *arguments: Any) -> T:
    """Importing transformers takes longer than all the rest of a start, so what it makes of some files is kept."""
    digests = [xxhash.xxh3_128_hexdigest((folder / file).read_bytes()) for file in files if (folder / file).is_file()]
    code = read.__name__, _CODE, version("transformers"), version("tokenizers")
    return remembered("models", (digests, arguments, code), partial(read, folder, *arguments))


def configured_architecture(folder: Path) -> Architecture:
    """Return the model as a start first knows it, from its config files alone."""
    return remember(folder, CONFIG_FILES, _summarize_config, None, None)[0]


def _image_processing(source: Source, folder: Path) -> tuple[ImageProcessing | None, PixelScale | None]:
    """Return how the model's images are prepared, if it takes any."""
    model_type = read_json(folder / "config.json").get("model_type", "")
    processors = getattr(families.by_model_type().get(model_type), "IMAGE_PROCESSORS", {})
    if model_type not in processors:
        return None, None
    for file in PROCESSOR_FILES:
        source.find(file)
    if (settings := read_settings(folder)) is None:
        return None, None
    processing = replace(processors[model_type], settings_json=json.dumps(settings))
    return processing, remember(folder, [], _pixel_scale, processing)


def _pixel_scale(folder: Path, processing: ImageProcessing) -> PixelScale:
    return pixel_scale_of(processing.build())


def _summarize_config(
    folder: Path, max_model_len: int | None, pixel_scale: PixelScale | None
) -> tuple[Architecture, Any]:
    """The model and its end ids."""
    config = read_config(folder)
    end_ids = getattr(config, "eos_token_id", None) or config.get_text_config().eos_token_id
    return architecture_of(config, max_model_len, pixel_scale=pixel_scale), end_ids


def _read_architecture(
    folder: Path,
    max_model_len: int | None,
    pixel_scale: PixelScale | None,
    stored: list[str],
    is_tied: bool | None = None,
) -> Architecture:
    config = read_config(folder)
    if is_tied is not None:
        config.get_text_config().tie_word_embeddings = is_tied
    return architecture_of(config, max_model_len, stored, pixel_scale=pixel_scale)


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
    config: Any,
    max_model_len: int | None = None,
    stored: Collection[str] = (),
    as_mtp: bool = False,
    pixel_scale: PixelScale | None = None,
) -> Architecture:
    """The names of the `stored` tensors tell which modules are quantized. Without them, the config does.

    The model has its vision tower only if there is a `pixel_scale`.
    """
    refuse_old_transformers(config.model_type)  # a trainer's config has not come through `read_config`
    family = families.by_model_type()[config.model_type]
    # Transformers gives a Mistral that has `layer_types` another type, and leaves its class.
    model_types = [config.model_type, *(["mistral"] if config.model_type == "ministral" else [])]
    if config.architectures not in (None, *([family.ARCHITECTURES[each]] for each in model_types)):
        raise UnsupportedError("architectures", config.architectures)
    text = config.get_text_config()
    if as_mtp and not hasattr(family, "describe_mtp"):
        raise StartupError(f"--speculation mtp needs a family that predicts several tokens, not {config.model_type}")
    model: Architecture = family.describe_mtp(text) if as_mtp else family.describe(text)
    if pixel_scale:
        model = changed(family.with_tower(config, model), PixelScale, lambda _: pixel_scale)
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


def _as_stored(
    name: str, folder: Path, max_model_len: int | None, pixel_scale: PixelScale | None, entries: dict[str, Entry]
) -> Architecture:
    read = partial(remember, folder, CONFIG_FILES, _read_architecture, max_model_len, pixel_scale, sorted(entries))
    model: Architecture = read()
    if model.tied_embeddings and _has_own_head({own_name(model, key): entry for key, entry in entries.items()}):
        logger.warning("model %r says that it ties its embeddings, but its %s differs, and so is used", name, HEAD)
        model = read(False)
    elif not model.tied_embeddings and _is_tied_by_text_config(folder, [own_name(model, key) for key in entries]):
        model = read(True)
    # A fine-tune often keeps the layer of multi-token prediction, although its config no longer counts that layer.
    drafting = [match[1] for key in entries if (match := _DRAFTING_LAYER.match(own_name(model, key)))]
    return replace(model, unused=tuple(dict.fromkeys([*model.unused, *drafting])))


def _is_tied_by_text_config(folder: Path, stored: list[str]) -> bool:
    """Transformers 4 followed the text model's config, and then saved no output layer, whatever the outer one said."""
    text_config = read_json(folder / "config.json").get("text_config") or {}
    return bool(text_config.get("tie_word_embeddings")) and not any(name.startswith("lm_head.") for name in stored)


def _has_own_head(entries: dict[str, Entry]) -> bool:
    """Whether the checkpoint stores an output layer that differs from its embedding."""
    if HEAD not in entries or EMBEDDING not in entries:
        return any(name.startswith("lm_head.") and name != HEAD for name in entries)  # a quantized one
    return not holds_same_values(entries[HEAD].view(), entries[EMBEDDING].view(), np.dtype(np.float32))


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise StartupError(f"model {name!r} {error}") from None
    except StartupError:
        raise
    except Exception as error:  # the hub and transformers raise many kinds for a bad name or file
        raise StartupError(f"cannot load model {name!r}: {' '.join(str(error).split())}") from error


def end_ids_of(of_tokenizer: int | None, listed: Any, of_config: Any, vocab_size: int) -> frozenset[int]:
    """The tokenizer's and those `listed`, or else config.json's. A file gives one, several or none."""

    def valid(ids: Any) -> frozenset[int]:
        return frozenset(i for i in (ids if isinstance(ids, list) else [ids]) if i is not None and i < vocab_size)

    return valid(of_tokenizer) | valid(listed) or valid(of_config)


def refuse_other_formats(name: str) -> None:
    path = Path(name).expanduser()
    in_folder = path.is_dir() and any(path.glob("*.[gG][gG][uU][fF]")) and not any(path.glob("*.safetensors"))
    if in_folder or (not path.is_dir() and _GGUF_NAME.search(name)):
        raise StartupError(f"model {name!r} is in GGUF, which Baton does not read: serve its original in safetensors")
    if path.is_file():
        raise StartupError(f"model {name!r} is one file: name the folder that has it, with config.json beside it")


def config_file(source: Source) -> Path:
    """Fetch config.json, and beside it ModelOpt's file if there is one."""
    if file := source.find("config.json"):
        # Few caches have a record of that file, and the start needs none: without it, ModelOpt's tensors are refused.
        with suppress(StartupError):
            source.find(MODELOPT_FILE)
        return file
    if source.find("adapter_config.json"):
        raise StartupError(f"model {source.name!r} is a LoRA adapter: serve its base model, with it in --lora-modules")
    raise StartupError(f"model {source.name!r} is neither a folder with a config.json nor a model on a reachable hub")


def find_weights(source: Source) -> tuple[str, ...]:
    name = source.name
    if single := source.find("model.safetensors"):
        return (str(single),)
    index = source.find("model.safetensors.index.json")
    if index is None:
        if any(Path(name).expanduser().glob("pytorch_model*.bin")):
            raise StartupError(f"model {name!r} has its weights in pickles, which Baton never loads: save safetensors")
        raise StartupError(f"model {name!r} has no model.safetensors and no index of shards")
    shards = {shard: source.find(shard) for shard in sorted(set(read_json(index)["weight_map"].values()))}
    if missing := [shard for shard, path in shards.items() if path is None]:
        raise StartupError(f"model {name!r} lacks the shard {missing[0]}")
    return tuple(str(path) for path in shards.values())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
