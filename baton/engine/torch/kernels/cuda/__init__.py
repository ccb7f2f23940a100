"""GPU kernels, in Triton.

Every sum has an order that the model's shape and the token's position fix. The batch decides only
how the work is laid over the GPU: the size of a matmul's tiles, and who computes a segment of attention.
"""

from baton.engine.torch.kernels.cuda.attention import attend
from baton.engine.torch.kernels.cuda.matmuls import gated_matmul, matmul
from baton.engine.torch.kernels.cuda.rows import add_and_norm, rotate_and_cache

__all__ = ["add_and_norm", "attend", "gated_matmul", "matmul", "rotate_and_cache"]
