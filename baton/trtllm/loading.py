"""Build a worker's backend around `tensorrt_llm.LLM`, which fetches and loads the weights itself."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.config import EngineConfig, Role
from baton.errors import InvalidRequestError, StartupError
from baton.models.architecture import Architecture
from baton.models.configs import read_json
from baton.models.description import ModelDescription, Progress
from baton.models.hub import end_ids_of, refuse_other_formats
from baton.models.source import Source
from baton.models.stages import Stage
from baton.models.tokenizer.loading import load_tokenizer
from baton.trtllm.arguments import given, llm_arguments
from baton.trtllm.backend import TrtllmBackend
from baton.trtllm.executor import Executor
from baton.trtllm.package import Package
from baton.trtllm.processes import start_watched
from baton.worker.cores import BusyFlag
from baton.worker.stages import StageHosts

logger = logging.getLogger(__name__)

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")  # where multimodal models keep the text model's
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len", "seq_length")


def describe(name: str, with_weights: bool = True, revision: str | None = None) -> ModelDescription:
    """What Baton itself needs to know. Whether the architecture can be served is for TensorRT-LLM to say."""
    refuse_other_formats(name)
    folder = Source(name).folder
    if folder and not (folder / "config.json").is_file():
        raise StartupError(f"model {name!r} is not a folder with a config.json")
    try:
        model = _describe(Source.pin(name, revision))
    except StartupError:
        raise
    except Exception as error:  # the hub and transformers raise many kinds for a bad name or file
        raise StartupError(f"cannot load model {name!r}: {_one_line(error)}") from error
    files = sorted(folder.glob("*.safetensors")) if folder and with_weights else []
    return replace(model, weight_files=tuple(map(str, files)))


def _describe(source: Source) -> ModelDescription:
    from transformers import PreTrainedConfig
    from transformers.utils import cached_file

    name = source.name
    place = str(source.folder or name)
    # As plain values, so transformers need not know the model.
    whole, _ = PreTrainedConfig.get_config_dict(place, revision=source.commit)
    config = whole | next((whole[key] for key in _TEXT_SECTIONS if isinstance(whole.get(key), dict)), {})
    if not isinstance(vocab_size := config.get("vocab_size"), int):
        raise StartupError(f"model {name!r} has no config.json with a vocab_size")
    positions = next((config[key] for key in _POSITION_KEYS if config.get(key)), None)
    # It raises if there is none, where transformers would make an empty tokenizer.
    cached_file(place, "tokenizer.json", revision=source.commit)
    tokenizer = load_tokenizer(place, source.commit)
    generation_file = source.find("generation_config.json")
    listed = (read_json(generation_file) if generation_file else config).get("eos_token_id")
    return ModelDescription(
        name=name,
        architecture=Architecture.opaque(vocab_size, positions),
        end_ids=end_ids_of(tokenizer.eos_token_id, listed, config.get("eos_token_id"), vocab_size),
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        weight_files=(),
        commit=source.commit,
        why_no_images="--backend tensorrt_llm serves only text" if whole.get("vision_config") else None,
    )


def size_pool(
    config: EngineConfig,
    model: ModelDescription,
    draft: ModelDescription | None = None,
    num_workers: int = 1,
    stages: Sequence[Stage] = (),
) -> EngineConfig:
    """Fill in `max_model_len`, and divide a shared GPU. TensorRT-LLM sizes the pool as it loads."""
    cache = llm_arguments(config, "generation")["kv_cache_config"]
    Package.load()
    longest = config.max_model_len or given(config, "max_model_len")
    if not longest and (longest := model.architecture.max_positions) and "max_tokens" in cache:
        longest = min(longest, cache["max_tokens"])
    if not longest:
        raise StartupError(f"model {model.name!r} does not say how many positions it has: set --max-model-len")
    if longest > cache.get("max_tokens", longest):
        raise StartupError(f"a KV pool holds {cache['max_tokens']} tokens: lower --max-model-len or raise --kv-blocks")
    if not config.kv_blocks and given(config, "free_gpu_memory_fraction") is None:
        config = replace(config, free_gpu_memory_fraction=config.free_gpu_memory_fraction / num_workers)
    return replace(config, max_model_len=longest)


def load_backend(
    role: Role,
    model: ModelDescription,
    config: EngineConfig,
    draft: ModelDescription | None = None,
    busy_flag: BusyFlag | None = None,
    progress: Progress = lambda *_: None,
    host: str = "127.0.0.1",
    stages: StageHosts | None = None,
    num_local_stages: int | None = None,
) -> TrtllmBackend:
    if not config.max_model_len:
        config = size_pool(config, model)
    arguments = llm_arguments(config, role)
    package = Package.load()
    progress("starting TensorRT-LLM", 0, 1)
    try:
        nested: dict[str, Any] = {
            "kv_cache_config": package.KvCacheConfig(**arguments["kv_cache_config"]),
            "cache_transceiver_config": package.CacheTransceiverConfig(**arguments["cache_transceiver_config"]),
        }
        checkpoint = _checkpoint(model)
        own = {"model": checkpoint, "tokenizer": load_tokenizer(checkpoint, model.commit)}  # not AutoTokenizer's
        own |= {"revision": model.commit} if model.commit else {}
        llm, ranks = start_watched(lambda: package.LLM(**own | arguments | nested))
    except Exception as error:  # from pydantic, torch, MPI or its bindings
        raise StartupError(f"TensorRT-LLM {package.version} did not start: {_one_line(error)}") from error
    progress("starting TensorRT-LLM", 1, 1)
    if (longest := _longest_sequence(llm, arguments)) < arguments["max_seq_len"]:
        logger.warning("TensorRT-LLM's KV pool holds sequences of %d tokens, not %d", longest, arguments["max_seq_len"])
    return TrtllmBackend(model, Executor(package, llm, arguments, ranks), package, arguments | {"max_seq_len": longest})


def _longest_sequence(llm: Any, arguments: dict[str, Any]) -> int:
    """Its ranks lower `max_seq_len` to what their pool holds, and leave `llm.args` as it was."""
    capacity = llm.get_kv_cache_capacity()
    if not capacity:  # its ranks were slow to answer
        logger.warning("TensorRT-LLM did not say what its KV pool holds, so it may refuse prompts that Baton takes")
        return int(arguments["max_seq_len"])
    width = arguments.get("max_beam_width") or 1
    num_blocks = capacity["maxNumBlocks"] // width - (width > 1)  # beams keep a block to spare
    return int(min(arguments["max_seq_len"], num_blocks * capacity["tokensPerBlock"]))


def check_update() -> None:
    raise InvalidRequestError("--backend tensorrt_llm cannot update weights: serve the new checkpoint instead")


def _checkpoint(model: ModelDescription) -> str:
    """A folder or a hub name. The weights' folder comes first, because a worker may run in another directory."""
    folder = Path(model.weight_files[0]).parent if model.weight_files else Path(model.name).expanduser()
    return str(folder.absolute()) if model.weight_files or folder.is_dir() else model.name


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
