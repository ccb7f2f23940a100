"""Describe a model from a hub name or a folder. Only the launcher needs this, and with it transformers."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from baton.errors import StartupError, UnsupportedError
from baton.models.architecture import Architecture
from baton.models.configs import CONFIG_FILES, MODELOPT_FILE, architecture_of, read_config, read_json, remember
from baton.models.description import ModelDescription
from baton.models.formats.kv_scales import without_kv_scales
from baton.models.images.vision import Vision
from baton.models.source import Source
from baton.models.tensors.checkpoint import Entry, holds_same_values, read_entries
from baton.models.tensors.inventory import EMBEDDING, HEAD, own_name
from baton.models.tensors.weights import Weights
from baton.models.tokenizer.loading import fetch_tokenizer, read_tokenizer

logger = logging.getLogger(__name__)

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
    A model whose vision tower cannot be used is described without it, and so is any model unless it `takes_images`.
    """
    with naming(name):
        refuse_other_formats(name)
        source = Source.pin(name, revision)
        folder = config_file(source).parent
        architecture, of_config = remember(folder, CONFIG_FILES, _summarize_config, max_model_len)
        vision = Vision.of(source, folder, takes_images)
        check(vision.added_to(architecture).architecture)
        tokenizer_json, end_id = remember(folder, fetch_tokenizer(source), read_tokenizer)
        generation_file = source.find("generation_config.json")
        listed = read_json(generation_file).get("eos_token_id") if generation_file else of_config
        files = find_weights(source) if with_weights else ()
        entries = read_entries(files)
        if files:
            architecture = _as_stored(name, folder, max_model_len, entries)
        of_text = ModelDescription(
            name=name,
            architecture=architecture if reads_kv_scales else without_kv_scales(architecture),
            end_ids=end_ids_of(end_id, listed, of_config, architecture.vocab_size),
            tokenizer_json=tokenizer_json,
            weight_files=files,
            commit=source.commit,
            starts_random=not with_weights,
        )
        model = _with_usable_tower(of_text, vision, sorted(entries))
        if not model.architecture.tower:
            refuse_unread(name, Weights(model).unread())
        if takes_images and model.why_no_images:
            logger.warning("model %r takes no images, because %s", name, model.why_no_images)
        return model


def _with_usable_tower(of_text: ModelDescription, vision: Vision, stored: list[str]) -> ModelDescription:
    """Add the tower if the checkpoint's tensors are then exactly the model's. Otherwise add the reason why not.

    The language model may be the one at fault, so the caller has to check a model that comes back without a tower.
    """
    architecture, why_no_images = vision.added_to(of_text.architecture, stored)
    if not architecture.tower:
        return replace(of_text, why_no_images=why_no_images)
    model = replace(of_text, architecture=architecture, image_processing=vision.processing)
    try:
        unread = Weights(model).unread()
    except StartupError as error:
        return replace(of_text, why_no_images=str(error).replace(f"model {model.name!r}", "its checkpoint"))
    if unread:
        return replace(of_text, why_no_images=f"it has the tensor {unread[0]}, which its config.json does not explain")
    return model


def refuse_unread(name: str, unread: list[str]) -> None:
    """A tensor that nothing reads means that the checkpoint computes something that Baton would leave out."""
    if unread:
        others = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
        raise StartupError(
            f"model {name!r} has the tensor {unread[0]}{others}, which its config.json does not explain. "
            "Baton would compute without that, and so might answer wrongly: correct the config, or remove the tensors"
        )


def configured_architecture(folder: Path) -> Architecture:
    """Return the language model as a start first knows it, from its config files alone."""
    return remember(folder, CONFIG_FILES, _summarize_config, None)[0]


def _summarize_config(folder: Path, max_model_len: int | None) -> tuple[Architecture, Any]:
    """The model and its end ids."""
    config = read_config(folder)
    end_ids = getattr(config, "eos_token_id", None) or config.get_text_config().eos_token_id
    return architecture_of(config, max_model_len), end_ids


def _read_architecture(
    folder: Path, max_model_len: int | None, stored: list[str], is_tied: bool | None = None
) -> Architecture:
    config = read_config(folder)
    if is_tied is not None:
        config.get_text_config().tie_word_embeddings = is_tied
    return architecture_of(config, max_model_len, stored)


def _as_stored(name: str, folder: Path, max_model_len: int | None, entries: dict[str, Entry]) -> Architecture:
    read = partial(remember, folder, CONFIG_FILES, _read_architecture, max_model_len, sorted(entries))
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
