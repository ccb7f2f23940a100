"""A few layers of large models at their real widths, with random weights, for the benchmarks of their mixers.

Where the real model has experts, a shape has only those that one token takes, or an MLP of about their size.
"""

from dataclasses import replace
from typing import Any

import transformers

from baton.models.architecture import Architecture, Attention, Linear
from baton.models.configs import architecture_of
from baton.models.description import ModelDescription
from baton.models.rope import Rope

# The sizes that are not named here are transformers' defaults, which are those of the real model.
SHAPES: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": {"model_type": "deepseek_v32", "num_hidden_layers": 1},
    "glm-5": {"model_type": "glm_moe_dsa", "num_hidden_layers": 1},
    "deepseek-v4-flash": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 2,
        "compress_ratios": [4, 128],
        "num_hash_layers": 0,
        "n_routed_experts": 6,
    },
    "nemotron-3-nano": {
        "model_type": "nemotron_h",
        "layers_block_type": ["linear_attention", "mlp"] * 3 + ["full_attention", "mlp"],
        "hidden_size": 2688,
        "intermediate_size": 6 * 1856 + 3712,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
}
_VOCAB_SIZE = 4096  # so that the head counts for as little as it does beside all of a large model's layers
_SMALL_HEADS = 8  # it divides the heads of every shape
_SMALL_HEAD_DIM = 32


def shaped_like(name: str) -> ModelDescription:
    config = transformers.AutoConfig.for_model(**SHAPES[name], vocab_size=_VOCAB_SIZE)
    return ModelDescription(name, _with_small_last_mixer(architecture_of(config)), frozenset(), "", weight_files=())


def _with_small_last_mixer(model: Architecture) -> Architecture:
    """A prompt's tokens are not computed past the last write to a cache. So this keeps the real layers whole."""
    size = _SMALL_HEADS * _SMALL_HEAD_DIM
    query, key, value = (Linear(f"last.{name}", size, model.hidden_size) for name in ("query", "key", "value"))
    out = Linear("last.out", model.hidden_size, size)
    attention = Attention(query, key, value, out, _SMALL_HEAD_DIM, Rope(()), scale=1.0, window=16)
    return replace(model, branches=(*model.branches, replace(model.branches[0], body=attention)))
