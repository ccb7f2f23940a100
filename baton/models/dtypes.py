"""The types of weights that NumPy lacks."""

from typing import Any

import numpy as np


def bfloat16() -> Any:
    """After this call NumPy knows the type by name too. Importing it takes a second, so it waits until it is needed."""
    import ml_dtypes

    return ml_dtypes.bfloat16


def numpy_dtype(name: str) -> np.dtype:
    dtype: np.dtype = np.dtype(bfloat16() if name == "bfloat16" else name)
    return dtype
