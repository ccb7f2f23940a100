"""What a `quantization_config` says: the encoding, and which modules it leaves as floats."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from baton.errors import UnsupportedError
from baton.models.formats.encodings import Awq, CompressedTensors, Encoding, Float8, Gptq, Mxfp4

Settings = Mapping[str, Any]

_GPTQ_SPARES = "-:"  # before a pattern in `dynamic`, it says that those modules stay floats


@dataclass(frozen=True)
class Quantization:
    encoding: Encoding
    spared: tuple[str, ...]  # whole dotted parts of modules' names, with wildcards, or "re:" and an expression

    @classmethod
    def of(cls, settings: Settings) -> "Quantization":
        named = settings.get("quant_method") or settings.get("producer", {}).get("name")
        if not named:  # as MLX writes it
            raise UnsupportedError("quantization_config, without a quant_method,", dict(settings))
        if (method := str(named).lower()) not in _METHODS:
            raise UnsupportedError("quant_method", method, _METHODS)
        spared = [
            name for key in ("modules_to_not_convert", "ignored_layers", "ignore") for name in settings.get(key) or ()
        ]
        patterns = settings.get("dynamic") or ()
        spared += [f"re:{each.removeprefix(_GPTQ_SPARES)}" for each in patterns if each.startswith(_GPTQ_SPARES)]
        return cls(_METHODS[method](settings), tuple(spared))

    def spares(self, module: str) -> bool:
        """A close guess, for estimates and random weights. A checkpoint's own tensors tell for certain."""
        return any(
            re.match(name[3:], module) if name.startswith("re:") else _has_part(module, name) for name in self.spared
        )


def _has_part(module: str, name: str) -> bool:
    return fnmatchcase(f".{module}.", f"*.{name}.*") if "*" in name else f".{name}." in f".{module}."


def _require(settings: Settings, key: str, *allowed: Any) -> Any:
    """A missing key counts as the first value."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise UnsupportedError(f"quantization_config's {key}", value, [each for each in allowed if each is not None])
    return value.lower() if isinstance(value, str) else value


def _group_size(settings: Settings) -> int:
    return max(int(settings.get("group_size", settings.get("q_group_size", 128))), 0)


def _fp8(settings: Settings) -> Encoding:
    _require(settings, "fmt", "e4m3")
    if block := settings.get("weight_block_size"):
        return Float8(tuple(block), "weight_scale_inv")
    return Float8((0, 0), "weight_scale")


def _awq(settings: Settings) -> Encoding:
    for key, value in {"bits": 4, "w_bit": 4, "version": "gemm", "format": "gemm", "zero_point": True}.items():
        _require(settings, key, value)
    return Awq(_group_size(settings))


def _gptq(settings: Settings) -> Encoding:
    """`dynamic` maps patterns of modules to their own settings. Those must come to the same encoding as the rest."""
    encoding = _gptq_of_module(settings)
    for pattern, overrides in (settings.get("dynamic") or {}).items():
        if not pattern.startswith(_GPTQ_SPARES) and _gptq_of_module({**settings, **(overrides or {})}) != encoding:
            raise UnsupportedError("quantization_config's dynamic", {pattern: overrides})
    return encoding


def _gptq_of_module(settings: Settings) -> Encoding:
    _require(settings, "bits", 4)
    _require(settings, "is_marlin_format", False)
    _require(settings, "rotation", None)
    if _group_size(settings) and not settings.get("static_groups"):
        _require(settings, "desc_act", False)
    version = _require(
        settings, "checkpoint_format" if "checkpoint_format" in settings else "format", "gptq", "gptq_v2"
    )
    return Gptq(_group_size(settings), zero_offset=int(version == "gptq"))


def _compressed_tensors(settings: Settings) -> Encoding:
    _require(settings, "quantization_status", "compressed", "frozen")
    _require(settings, "transform_config", None, {})
    _require(settings.get("sparsity_config") or {}, "format", "dense")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    encodings = {_scheme(group["weights"], group.get("format") or settings.get("format")) for group in groups}
    if len(encodings) > 1:
        raise UnsupportedError("quantization_config's config_groups", f"{len(encodings)} different formats")
    return encodings.pop() if encodings else Encoding()  # only the KV was calibrated


def _scheme(weights: Settings, layout: str | None) -> Encoding:
    if _require(weights, "type", "int", "float") == "float":
        _require({"format": layout}, "format", "float-quantized", "naive-quantized")
        _require(weights, "num_bits", 8)
        _require(weights, "symmetric", True)
        blocks: dict[str, Any] = {"tensor": (0, 0), "channel": (1, 0), "block": weights.get("block_structure")}
        return Float8(tuple(blocks[_require(weights, "strategy", *blocks)]), "weight_scale")
    _require({"format": layout}, "format", "pack-quantized")
    _require(weights, "num_bits", 4)
    _require(weights, "actorder", None, False, "weight", "static")
    grouped = _require(weights, "strategy", "group", "channel") == "group"
    return CompressedTensors(_group_size(weights) if grouped else 0, weights.get("symmetric", True))


_METHODS: dict[str, Callable[[Settings], Encoding]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: Float8((1, 0), "weight_scale"),
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda _: Mxfp4(),
}
