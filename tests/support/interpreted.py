"""The Triton kernels, for ranks that run them in Triton's interpreter. A `RunnerSpec` can name this module.

The interpreter multiplies tiles with NumPy, which rounds an output by its place in the tile. A GPU treats all places
alike, and so does `_dot`. The interpreter also has global state, so threads take turns in it.
"""

import threading
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter

from baton.engine.torch.kernels import cuda

_TERMS = 16  # that one instruction of the tensor cores takes
_turn = threading.Lock()


def _dot(self, left, right, sums, *_):
    """Add each 16 terms, and then those sums in order. As on a GPU, the bits depend on where a tile starts."""
    columns = np.moveaxis(left.data, -1, 0).astype(np.float32)  # both may have a batch before their matrices
    rows = np.moveaxis(right.data, -2, 0).astype(np.float32)
    terms = columns[..., None] * rows[..., None, :]
    total = sums.data
    for some in terms.reshape(-1, _TERMS, *total.shape):
        total = total + np.add.reduce(np.ascontiguousarray(some))
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def _in_turn(kernel):
    """Two things would take half of the time: checks for overflow, and patching `tl` again at every inner call."""

    def launch(*arguments, **named):
        builder = interpreter.interpreter_builder
        call = interpreter.InterpretedFunction.__call__

        def inner_call(function, *given, **keywords):
            if function.fn.__module__.startswith("baton."):  # the launch has patched what these use
                return function.rewrite()(*given, **keywords)
            return call(function, *given, **keywords)

        with (
            _turn,
            patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
            patch.object(interpreter.InterpretedFunction, "__call__", inner_call),
            patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        ):
            return kernel(*arguments, **named)

    return launch


globals().update({name: _in_turn(getattr(cuda, name)) for name in cuda.__all__})
