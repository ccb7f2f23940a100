"""One frozen description of a model, which the router and every worker read."""

from collections.abc import Callable
from dataclasses import dataclass

Progress = Callable[[str, int, int], None]  # of loading: what is being done, parts done, parts in all


@dataclass(frozen=True)
class RopeScaling:
    """Slow waves are stretched by `factor`. With `llama3`, the fast ones are left alone."""

    kind: str  # "linear" or "llama3"
    factor: float
    low_freq_factor: float = 0
    high_freq_factor: float = 0
    original_max_position_embeddings: int = 0


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tied_embeddings: bool = False
    max_positions: int | None = None


@dataclass(frozen=True)
class ModelDescription:
    name: str
    architecture: Architecture
    end_ids: frozenset[int]
    tokenizer_json: str
    weight_files: tuple[str, ...]  # none for random weights
