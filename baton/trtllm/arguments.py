"""From an engine's options to the arguments of `tensorrt_llm.LLM`."""

from dataclasses import fields
from typing import Any

from baton.config import EngineConfig, Role
from baton.config.options import OptionError

KV_TRANSFER_TIMEOUT_MS = 60_000

# Each option's argument, as a path into `backend_args`.
_PLACES = {
    "max_model_len": ("max_seq_len",),
    "max_batch_size": ("max_batch_size",),
    "max_num_tokens": ("max_num_tokens",),
    "load_format": ("load_format",),
    "block_size": ("kv_cache_config", "tokens_per_block"),
    "kv_blocks": ("kv_cache_config", "max_tokens"),
    "enable_prefix_caching": ("kv_cache_config", "enable_block_reuse"),
    "free_gpu_memory_fraction": ("kv_cache_config", "free_gpu_memory_fraction"),
}
_OWN_DEFAULTS = ("max_num_tokens", "load_format", "kv_blocks")  # left alone, these are TensorRT-LLM's to choose
_UNDERSTOOD = {*_PLACES, "backend", "backend_args", "device", "tensor_parallel_size", "language_model_only"}
_INSTEAD = {
    "kv_dtype": "set kv_cache_config.dtype in backend_args",
    "compute_dtype": "set dtype in backend_args",
    "quantization": "serve a quantized checkpoint",
    "speculation": "set speculative_config in backend_args",
    "async_scheduling": "set disable_overlap_scheduler in backend_args",
    "kv_memory_fraction": "use --free-gpu-memory-fraction",
    "gpu_memory_utilization": "use --free-gpu-memory-fraction",
    "kv_offloading_size": "set kv_cache_config.host_cache_size in backend_args",
    "kv_transport": "set cache_transceiver_config.backend in backend_args",
}
# An argument that Baton depends on: the values that it may have, and why.
_RESERVED: dict[str, tuple[tuple[Any, ...], str]] = {
    "model": ((), "name the model as for any backend"),
    "tensor_parallel_size": ((), "set it beside backend_args, so that its GPUs are reserved"),
    "pipeline_parallel_size": ((1,), "a worker has only the GPUs of tensor_parallel_size"),
    "context_parallel_size": ((1,), "a worker has only the GPUs of tensor_parallel_size"),
    "backend": (("pytorch",), "Baton drives only the PyTorch backend"),
    "num_postprocess_workers": ((0,), "Baton needs the token ids, and makes the text itself"),
}


def given(config: EngineConfig, option: str) -> Any:
    """What `backend_args` has in this option's place, if anything."""
    *sections, key = _PLACES[option]
    return _section(config.backend_args or {}, *sections).get(key)


def llm_arguments(config: EngineConfig, role: Role) -> dict[str, Any]:
    """All but the model, with the nested configs as dicts. It refuses whatever would be ignored."""
    _check(config)
    arguments: dict[str, Any] = {
        "tensor_parallel_size": config.tensor_parallel_size,
        "enable_chunked_prefill": True,  # or a prompt longer than one step would be refused
        "guided_decoding_backend": "llguidance",
        "disable_overlap_scheduler": role == "context",  # as in TensorRT-LLM's own disaggregated configs
        **_section(config.backend_args or {}),
    }
    arguments["kv_cache_config"] = _section(arguments, "kv_cache_config")
    # Nothing else frees a handoff that no generation engine comes for.
    transceiver = {"backend": "DEFAULT", "kv_transfer_timeout_ms": KV_TRANSFER_TIMEOUT_MS}
    arguments["cache_transceiver_config"] = transceiver | _section(arguments, "cache_transceiver_config")
    for option, (*sections, key) in _PLACES.items():
        value = getattr(config, option)
        untouched = getattr(config, option) == getattr(EngineConfig, option)
        if value is None or (untouched and option in _OWN_DEFAULTS):
            continue
        if option == "kv_blocks":
            value *= arguments["kv_cache_config"]["tokens_per_block"]
        place = arguments[sections[0]] if sections else arguments
        if place.get(key) is None:
            place[key] = value
        elif place[key] != value and not untouched:
            raise OptionError(option, f"conflicts with {'.'.join(_PLACES[option])} in backend_args: set only one")
    return arguments


def _section(arguments: dict[str, Any], name: str | None = None) -> dict[str, Any]:
    """A copy of the whole, or of a nested config without its nulls."""
    section = arguments if name is None else arguments.get(name)
    if not isinstance(section, dict | None):
        raise OptionError("backend_args", f"needs keys and values under {name}, not {section!r}")
    return {key: value for key, value in (section or {}).items() if value is not None or not name}


def _check(config: EngineConfig) -> None:
    if config.device == "cpu":
        raise OptionError("device", "cannot be cpu with --backend tensorrt_llm")
    if config.pipeline_parallel_size > 1:
        raise OptionError(
            "pipeline_parallel_size", "is not implemented with --backend tensorrt_llm: use --tensor-parallel-size"
        )
    for each in fields(config):
        if each.name not in _UNDERSTOOD and config.sets(each.name):
            advice = f": {_INSTEAD[each.name]}" if each.name in _INSTEAD else ""
            raise OptionError(each.name, f"has no effect with --backend tensorrt_llm{advice}")
    for key, value in (config.backend_args or {}).items():
        if key in _RESERVED and value not in _RESERVED[key][0]:
            raise OptionError("backend_args", f"cannot set {key} to {value!r}: {_RESERVED[key][1]}")
    for option in ("max_model_len", "block_size", "kv_blocks"):  # Baton computes with these before `LLM` checks them
        if (value := given(config, option)) is not None and not (type(value) is int and value > 0):
            raise OptionError("backend_args", f"needs a positive integer as {'.'.join(_PLACES[option])}, not {value!r}")
    if (block_size := given(config, "block_size") or config.block_size).bit_count() != 1:
        raise OptionError("block_size", f"must be a power of two with --backend tensorrt_llm, not {block_size}")
