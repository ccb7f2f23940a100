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
    """Llama's decoder, and the few ways in which the other families differ from it."""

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
    qkv_bias: bool = False
    qk_norm: bool = False  # each head of queries and of keys is normalized before it is rotated
    sliding_window: int | None = None  # how many positions a token sees, its own too
    full_attention_layers: tuple[int, ...] = ()  # the window does not apply to these

    def window(self, layer: int) -> int:
        """How many positions a token sees in a layer. Without a window, more than there can be."""
        return 2**30 if self.sliding_window is None or layer in self.full_attention_layers else self.sliding_window


@dataclass(frozen=True)
class ModelDescription:
    name: str
    architecture: Architecture
    end_ids: frozenset[int]
    tokenizer_json: str
    weight_files: tuple[str, ...]  # none for random weights
