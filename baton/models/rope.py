"""The angles of rotary position embeddings."""

import numpy as np

from baton.models.description import Architecture, RopeScaling


def rotary_table(model: Architecture, num_positions: int) -> np.ndarray:
    """[positions, (cos, sin), head_dim / 2] in float32.

    Models were trained with angles rounded to float32, so they are rounded here too. The functions
    of them are taken in float64, where math libraries differ by too little to show.
    """
    exponents = np.arange(0, model.head_dim, 2, dtype=np.float32) / np.float32(model.head_dim)
    frequencies = 1 / (model.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if model.rope_scaling:
        frequencies = _stretch(frequencies, model.rope_scaling)
    angles = np.outer(np.arange(num_positions, dtype=np.float32), frequencies).astype(np.float64)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def _stretch(frequencies: np.ndarray, scaling: RopeScaling) -> np.ndarray:
    kept = np.zeros_like(frequencies)
    if scaling.kind == "llama3":
        turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
    stretched: np.ndarray = kept * frequencies + (1 - kept) * frequencies / scaling.factor
    return stretched
