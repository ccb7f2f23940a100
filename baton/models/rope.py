"""Rotary position embeddings: their frequencies under each kind of scaling, and their angles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from baton.errors import UnsupportedError

_POSITIONS_AT_ONCE = 4096
_READ_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "long_factor", "short_factor", "attention_factor", "attn_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
}
_HARMLESS_KEYS = {"finetuned", "mrope_section", "mrope_interleaved"}  # the last two are for images


@dataclass(frozen=True)
class Rope:
    """It turns the first dimensions of a head, two for each frequency, and leaves the others alone."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    # LongRoPE has other frequencies for a server whose sequences all stay this short:
    short_length: int = 0
    short_frequencies: tuple[float, ...] = ()
    interleaved: bool = False  # a frequency turns two neighbours, and not one dimension of each half
    spans_head: bool = False  # the two halves are those of the whole head, and it turns the start of each
    # With images, a position may have three axes: time, row and column. This has the axis of each frequency.
    axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> "Rope":
        """From transformers' `rope_parameters`."""
        size = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
        if size % 2 or head_dim % 2 or not 0 < size <= head_dim:
            raise UnsupportedError(f"partial_rotary_factor, with heads of {head_dim},", size / head_dim)
        # The proportional rope keeps the first frequencies of one that would turn the whole head.
        whole = head_dim if parameters["rope_type"] == "proportional" else size
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(whole)
        periods = (parameters["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
        if (kind := parameters["rope_type"]) not in _KINDS:
            raise UnsupportedError("rope_type", kind)
        for key in sorted(parameters.keys() - _READ_KEYS - _HARMLESS_KEYS):
            if parameters[key] not in (None, 1):
                raise UnsupportedError(f"the rope's {key}", parameters[key])
        trained = parameters.get("original_max_position_embeddings") or max_positions
        return _KINDS[kind](periods, parameters, parameters.get("factor") or max_positions / trained, trained)

    def for_length(self, max_model_len: int) -> "Rope":
        return replace(self, frequencies=self.short_frequencies) if max_model_len <= self.short_length else self

    def with_axes(self, sections: Sequence[int]) -> "Rope":
        """Deal the frequencies out to the three axes in turn. Time takes those past another axis's `sections`."""
        axes = [index % 3 if index // 3 < sections[index % 3] else 0 for index in range(len(self.frequencies))]
        return replace(self, axes=tuple(axes))

    def order(self, head_dim: int) -> np.ndarray:
        """An order of a head's dimensions in which the kernels can turn all of its first half with its second."""
        if self.spans_head and not self.interleaved:
            return np.arange(head_dim)
        turned = np.arange(2 * len(self.frequencies)).reshape((2, -1), order="F" if self.interleaved else "C")
        others = np.arange(turned.size, head_dim).reshape(2, -1)
        return np.concatenate([turned, others], axis=1).ravel()

    def table(self, num_positions: int, half: int) -> np.ndarray:
        """[positions, (cos, sin), half] in float32. Past the frequencies, it turns by nothing.

        Models were trained with angles rounded to float32, so they are rounded here too. The functions
        of them are taken in float64, where math libraries differ by too little to show.
        """
        table = np.zeros((num_positions, 2, half), np.float32)
        table[:, 0] = 1
        frequencies = np.array(self.frequencies, np.float32)
        for start in range(0, num_positions, _POSITIONS_AT_ONCE):
            rows = table[start : start + _POSITIONS_AT_ONCE, :, : len(frequencies)]
            angles = np.outer(np.arange(start, start + len(rows), dtype=np.float32), frequencies).astype(np.float64)
            rows[:, 0] = np.cos(angles) * self.magnitude
            rows[:, 1] = np.sin(angles) * self.magnitude
        return table


NO_ROTATION = Rope(frequencies=(0.0,))  # its angle is 0 at every position, so it changes no value


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _default(periods: np.ndarray, *_: Any) -> Rope:
    return Rope(_floats(1 / periods))


def _linear(periods: np.ndarray, parameters: Mapping[str, Any], factor: float, trained: int) -> Rope:
    return Rope(_floats(1 / periods / factor))


def _proportional(periods: np.ndarray, parameters: Mapping[str, Any], *_: Any) -> Rope:
    return Rope(_floats(1 / periods / (parameters.get("factor") or 1)), spans_head=True)


def _llama3(periods: np.ndarray, parameters: Mapping[str, Any], factor: float, trained: int) -> Rope:
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = trained * (1 / periods) / (2 * np.pi)
    return Rope(_stretch(1 / periods, factor, kept=np.clip((turns - low) / (high - low), 0, 1)))


def _yarn(periods: np.ndarray, parameters: Mapping[str, Any], factor: float, trained: int) -> Rope:
    def pair_that_turns(times: float) -> float:
        """Over the trained length."""
        return len(periods) * math.log(trained / (2 * math.pi * times), parameters["rope_theta"])

    fast = pair_that_turns(parameters.get("beta_fast") or 32)
    slow = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * len(periods) - 1)
    kept = 1 - np.clip((np.arange(len(periods), dtype=np.float32) - fast) / (slow - fast or 0.001), 0, 1)
    magnitude = yarn_magnitude(factor)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        magnitude = yarn_magnitude(factor, parameters["mscale"]) / yarn_magnitude(factor, parameters["mscale_all_dim"])
    magnitude *= parameters.get("attn_factor") or 1  # YaRN's own key, which vLLM reads and transformers does not
    return Rope(_stretch(1 / periods, factor, kept), parameters.get("attention_factor") or magnitude)


def _longrope(periods: np.ndarray, parameters: Mapping[str, Any], factor: float, trained: int) -> Rope:
    long, short = (_floats(1 / (np.float32(parameters[key]) * periods)) for key in ("long_factor", "short_factor"))
    magnitude = math.sqrt(1 + math.log(max(factor, 1), trained))
    return Rope(long, parameters.get("attention_factor") or magnitude, trained, short)


def _stretch(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> tuple[float, ...]:
    """Slow each wave down by `factor`, but for its share that is `kept`."""
    return _floats(kept * frequencies + (1 - kept) * frequencies / factor)


def _floats(array: np.ndarray) -> tuple[float, ...]:
    return tuple(array.tolist())


_KINDS = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
