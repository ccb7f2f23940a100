"""GPU kernels, in Triton.

Every sum has an order that the model's shape and the token's position fix. The batch and the number of ranks decide
only how the work is laid over the GPU: the size of a matmul's tiles, and who computes a slice of a matmul or a segment
of attention.

A kernel that is compiled for a rank's shapes has no fused multiply-adds, since the compiler chooses where to fuse.
"""

from baton.engine.torch.kernels.cuda.drafting import copy_slots, keep_tap
from baton.engine.torch.kernels.cuda.experts import choose, combine
from baton.engine.torch.kernels.cuda.linear.products import gated_matmul, matmul
from baton.engine.torch.kernels.cuda.linear.sliced import sliced_matmul
from baton.engine.torch.kernels.cuda.mixers.attention import attend
from baton.engine.torch.kernels.cuda.mixers.compressed import attend_compressed, keep_keys, pool, turn_heads
from baton.engine.torch.kernels.cuda.mixers.indexer import choose_entries, index_and_cache
from baton.engine.torch.kernels.cuda.mixers.recurrent import norm_groups, recur
from baton.engine.torch.kernels.cuda.rows import (
    add_and_norm,
    cap_logits,
    gate,
    head_squares,
    join_and_cache,
    rotate_and_cache,
)
from baton.engine.torch.kernels.cuda.streams import read_streams, write_streams
from baton.engine.torch.kernels.cuda.sums import add_up
from baton.engine.torch.kernels.cuda.tower.attention import attend_both_ways
from baton.engine.torch.kernels.cuda.tower.linear import tower_matmul
from baton.engine.torch.kernels.cuda.tower.rows import apply_gelu, norm_and_turn, norm_rows, pool_rows

__all__ = [
    "add_and_norm",
    "add_up",
    "apply_gelu",
    "attend",
    "attend_both_ways",
    "attend_compressed",
    "cap_logits",
    "choose",
    "choose_entries",
    "combine",
    "copy_slots",
    "gate",
    "gated_matmul",
    "head_squares",
    "index_and_cache",
    "join_and_cache",
    "keep_keys",
    "keep_tap",
    "matmul",
    "norm_and_turn",
    "norm_groups",
    "norm_rows",
    "pool",
    "pool_rows",
    "read_streams",
    "recur",
    "rotate_and_cache",
    "sliced_matmul",
    "tower_matmul",
    "turn_heads",
    "write_streams",
]
