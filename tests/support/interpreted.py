"""The Triton kernels, for ranks that run them in Triton's interpreter. A `RunnerSpec` can name this module.

The interpreter multiplies tiles with NumPy, which rounds an output by its place in the tile. A GPU treats all places
alike, and so does `_dot`. The interpreter also has global state, so threads take turns in it.
"""

import threading

import numpy as np
from triton.runtime import interpreter

from baton.engine.torch.kernels import cuda

_TERMS = 16  # that one instruction of the tensor cores takes
_turn = threading.Lock()
_numpy_dot = interpreter.InterpreterBuilder.create_dot


def _dot(self, left, right, sums, *_):
    """Add each 16 terms, and then those sums in order. As on a GPU, the bits depend on where a tile starts."""
    terms = left.data.T.astype(np.float32)[:, :, None] * right.data.astype(np.float32)[:, None, :]
    total = sums.data
    for some in terms.reshape(-1, _TERMS, *total.shape):
        total = total + np.add.reduce(np.ascontiguousarray(some))
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def _in_turn(kernel):
    def launch(*arguments, **named):
        with _turn:
            interpreter.InterpreterBuilder.create_dot = _dot
            try:
                return kernel(*arguments, **named)
            finally:
                interpreter.InterpreterBuilder.create_dot = _numpy_dot

    return launch


globals().update({name: _in_turn(getattr(cuda, name)) for name in cuda.__all__})
