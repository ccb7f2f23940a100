"""What a `quantization_config` or ModelOpt's `hf_quant_config.json` says: which modules have which encoding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from baton.errors import UnsupportedError
from baton.models.formats.encodings import Awq, CompressedTensors, Encoding, Float8, Gptq, Int8, Mxfp4, Mxfp4Rows, Nvfp4

Settings = Mapping[str, Any]

_GPTQ_SPARES = "-:"  # before a pattern in `dynamic`, it says that those modules stay floats
_NVFP4_GROUP = 16
_MXFP4_GROUP = 32
# NVFP4 comes first, since it has all of FP8's tensors and one more.
_MODELOPT_ENCODINGS = {
    "NVFP4": Nvfp4(_NVFP4_GROUP, "weight", "weight_scale_2"),
    "W4A16_NVFP4": Nvfp4(_NVFP4_GROUP, "weight", "weight_scale_2"),  # only its activations differ
    "FP8": Float8((0, 0), "weight_scale"),
}
_MODELOPT_ALIASES = ("modelopt_fp8", "modelopt_fp4", "modelopt_mixed")  # the methods as SGLang and vLLM name them


@dataclass(frozen=True)
class Quantization:
    """A pattern is whole dotted parts of modules' names, perhaps with wildcards, or "re:" and an expression."""

    encoding: Encoding  # of the modules that no pattern matches
    named: Mapping[str, Encoding] = field(default_factory=dict)  # by pattern
    spared: tuple[str, ...] = ()  # the patterns of modules that stay floats, even if they are `named`
    covers_head: bool = False  # the output layer has `encoding` too, unless a pattern matches it
    # A module has the first of these whose tensors the checkpoint has, whatever the patterns say.
    told_by_tensors: tuple[Encoding, ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> "Quantization":
        if not (method := method_of(settings)):  # as MLX writes it
            raise UnsupportedError("quantization_config, without a quant_method,", dict(settings))
        if method not in _METHODS:
            raise UnsupportedError("quant_method", method, _METHODS)
        return _METHODS[method](settings)


def method_of(settings: Settings) -> str:
    method = str(settings.get("quant_method") or (settings.get("producer") or {}).get("name") or "").lower()
    return "modelopt" if method in _MODELOPT_ALIASES else method


def with_modelopt_file(settings: Settings, file: Settings) -> Settings:
    """Merge `hf_quant_config.json` into a config's own settings, which may be empty.

    NVIDIA's DeepSeek V4 keeps `quant_method: fp8` for the modules that ModelOpt has left as they were.
    """
    method = method_of(settings) or "modelopt"
    if method not in ("modelopt", "fp8"):  # the file is left over from an earlier format
        return settings
    if "quantization" not in file and "quant_algo" not in file:
        raise UnsupportedError("modelopt's hf_quant_config.json", dict(file))
    return {**settings, **file.get("quantization", file), "quant_method": method}


def _spared(settings: Settings) -> tuple[str, ...]:
    keys = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
    return tuple(name for key in keys for name in settings.get(key) or ())


def _uniform(encoding: Encoding, settings: Settings) -> Quantization:
    return Quantization(encoding, spared=_spared(settings))


def _require(settings: Settings, key: str, *allowed: Any) -> Any:
    """A missing key counts as the first value."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise UnsupportedError(f"quantization_config's {key}", value, [each for each in allowed if each is not None])
    return value.lower() if isinstance(value, str) else value


def _group_size(settings: Settings) -> int:
    return max(int(settings.get("group_size", settings.get("q_group_size", 128))), 0)


def _fp8(settings: Settings) -> Quantization:
    _require(settings, "fmt", "e4m3", "float8_e4m3fn")
    _require(settings, "scale_fmt", "float", "ue8m0")  # the second only promises that scales are powers of two
    block = settings.get("weight_block_size")
    encoding = Float8(tuple(block), "weight_scale_inv") if block else Float8((0, 0), "weight_scale")
    named: dict[str, Encoding] = {}
    if _require(settings, "expert_dtype", "fp8", "fp4") == "fp4":
        named["experts"] = Mxfp4Rows(_MXFP4_GROUP, "weight", "weight_scale_inv")
    if settings.get("quantized_layers"):  # the modules that ModelOpt has ignored are still FP8
        return Quantization(encoding, named | dict(_modelopt(settings).named))
    return Quantization(encoding, named, _spared(settings))


def _modelopt(settings: Settings) -> Quantization:
    """Some published configs say `NVFP4` of a checkpoint that also has FP8, so the tensors have the last word."""
    settings = {**(settings.get("quantization") or {}), **settings}  # a config may hold a copy of ModelOpt's file
    _check_modelopt_kv(settings)
    common = Quantization(Encoding(), spared=_spared(settings), told_by_tensors=tuple(_MODELOPT_ENCODINGS.values()))
    if layers := settings.get("quantized_layers"):
        _require(settings, "quant_algo", "mixed_precision")
        return replace(common, named={name: _modelopt_of_module(own) for name, own in layers.items()})
    if settings.get("quant_algo") is None and not settings.get("config_groups"):  # only the KV was calibrated
        return Quantization(Encoding())
    return replace(common, encoding=_modelopt_of_module(settings), covers_head=bool(common.spared))


def _check_modelopt_kv(settings: Settings) -> None:
    """Scales that were calibrated for another type have the same names, but would not suit an FP8 cache."""
    _require(settings, "kv_cache_quant_algo", None, "fp8")
    scheme = settings.get("kv_cache_scheme")  # as config.json has it
    if not isinstance(scheme, Mapping):
        _require(settings, "kv_cache_scheme", None, "fp8")
    elif (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
        raise UnsupportedError("quantization_config's kv_cache_scheme", dict(scheme), ["fp8"])


def _modelopt_of_module(settings: Settings) -> Encoding:
    algorithm = settings.get("quant_algo")
    encoding = _MODELOPT_ENCODINGS.get(str(algorithm).upper())
    if encoding is None:
        known = [*_MODELOPT_ENCODINGS, "or MIXED_PRECISION with quantized_layers"]
        raise UnsupportedError("modelopt's quant_algo", algorithm, known)
    if isinstance(encoding, Nvfp4):
        _require(settings, "group_size", _NVFP4_GROUP)
    return encoding


def _awq(settings: Settings) -> Quantization:
    for key, value in {"bits": 4, "w_bit": 4, "version": "gemm", "format": "gemm", "zero_point": True}.items():
        _require(settings, key, value)
    return _uniform(Awq(_group_size(settings)), settings)


def _gptq(settings: Settings) -> Quantization:
    """`dynamic` maps patterns of modules to their own settings. Those must come to the same encoding as the rest."""
    encoding = _gptq_of_module(settings)
    spared = _spared(settings)
    for pattern, overrides in (settings.get("dynamic") or {}).items():
        if pattern.startswith(_GPTQ_SPARES):
            spared += (f"re:{pattern.removeprefix(_GPTQ_SPARES)}",)
        elif _gptq_of_module({**settings, **(overrides or {})}) != encoding:
            raise UnsupportedError("quantization_config's dynamic", {pattern: overrides})
    return Quantization(encoding, spared=spared, covers_head=bool(settings.get("lm_head")))


def _gptq_of_module(settings: Settings) -> Encoding:
    _require(settings, "bits", 4)
    _require(settings, "is_marlin_format", False)
    _require(settings, "rotation", None)
    is_shuffled = bool(_group_size(settings) and settings.get("desc_act") and not settings.get("static_groups"))
    version = _require(
        settings, "checkpoint_format" if "checkpoint_format" in settings else "format", "gptq", "gptq_v2"
    )
    return Gptq(_group_size(settings), zero_offset=int(version == "gptq"), is_shuffled=is_shuffled)


def _compressed_tensors(settings: Settings) -> Quantization:
    _require(settings, "quantization_status", "compressed", "frozen")
    _require(settings, "transform_config", None, {})
    _require(settings.get("sparsity_config") or {}, "format", "dense")
    named: dict[str, Encoding] = {}
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):  # a group may be for activations alone
            encoding = _scheme(group["weights"], _layout(group, settings))
            named |= dict.fromkeys(group.get("targets") or ["Linear"], encoding)
    if "Embedding" in named:
        raise UnsupportedError("quantization_config's targets", "Embedding")
    return replace(_uniform(named.pop("Linear", Encoding()), settings), named=named, covers_head=True)


def _layout(group: Settings, settings: Settings) -> Settings:
    return {"format": group.get("format") or settings.get("format")}


def _scheme(weights: Settings, layout: Settings) -> Encoding:
    is_float = _require(weights, "type", "int", "float") == "float"
    has_four_bits = _require(weights, "num_bits", 8, 4) == 4
    if has_four_bits and not is_float:
        return _int4_scheme(weights, layout)
    _require(weights, "symmetric", True)
    _require(weights, "actorder", None, False, "weight", "static")
    if has_four_bits:
        if _require(layout, "format", "nvfp4-pack-quantized", "mxfp4-pack-quantized") == "mxfp4-pack-quantized":
            return Mxfp4Rows(_require(weights, "group_size", _MXFP4_GROUP), "weight_packed", "weight_scale")
        _require(weights, "strategy", "tensor_group")
        size = _require(weights, "group_size", _NVFP4_GROUP)
        return Nvfp4(size, "weight_packed", "weight_global_scale", divides=True)
    blocks: dict[str, Any] = {"tensor": (0, 0), "channel": (1, 0)}
    if is_float:
        _require(layout, "format", "float-quantized", "naive-quantized")
        blocks["block"] = weights.get("block_structure")
        return Float8(tuple(blocks[_require(weights, "strategy", *blocks)]), "weight_scale")
    is_packed = _require(layout, "format", "int-quantized", "naive-quantized", "pack-quantized") == "pack-quantized"
    strategy = _require(weights, "strategy", *blocks, "group")
    return Int8((1, _group_size(weights)) if strategy == "group" else blocks[strategy], is_packed)


def _int4_scheme(weights: Settings, layout: Settings) -> Encoding:
    _require(layout, "format", "pack-quantized")
    order = _require(weights, "actorder", None, False, "weight", "static", True, "group", "dynamic")
    group_size = _group_size(weights) if _require(weights, "strategy", "group", "channel") == "group" else 0
    is_shuffled = bool(group_size) and order in (True, "group", "dynamic")
    return CompressedTensors(group_size, weights.get("symmetric", True), is_shuffled=is_shuffled)


_METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda settings: _uniform(Float8((1, 0), "weight_scale"), settings),
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda settings: _uniform(Mxfp4(), settings),
}
