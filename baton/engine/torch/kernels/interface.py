"""What the torch-level model asks of its kernels. `plain` states their meaning, and `cuda` makes them fast.

No row's result may depend on the other rows. A layer's `cache` is [blocks, KV heads, (K, V), block size, head_dim].
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from baton.engine.torch.kernels.batch import Batch


class Heads(NamedTuple):
    """What becomes of a layer's queries, keys and values between their matmul and the cache. All is float32."""

    bias: Tensor | None  # [(heads + 2 * KV heads) * head_dim]
    gains: Tensor | None  # [(queries, keys), head_dim], of a norm over each head
    eps: float
    angles: Tensor  # [positions, (cos, sin), head_dim / 2]


class Kernels(Protocol):
    def add_and_norm(self, hidden: Tensor, parts: Tensor, gains: Tensor, eps: float) -> Tensor:
        """Add `parts` [ranks, rows, size] to the float32 `hidden` in rank order. Returns its norm, in their dtype."""

    def matmul(self, inputs: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        """[rows, depth] by [features, depth], summed in float32."""

    def gated_matmul(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """As `matmul`, with features in pairs: a pair gives the SiLU of its first times its second."""

    def rotate_and_cache(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        """Write the rows' keys and values. Returns their queries [rows, heads, head_dim], in the cache's dtype."""

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, window: int, out: Tensor) -> None:
        """Each row attends to the last `window` positions up to its own. `out` is shaped like `queries`."""
