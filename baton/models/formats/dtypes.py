"""The types of weights and of KV that NumPy lacks."""

import numpy as np

FLOATS = ("bfloat16", "float16", "float32")
FLOAT8 = "float8_e4m3fn"
POWER_OF_TWO = "float8_e8m0fnu"  # a byte that is all exponent
FLOAT4 = "float4_e2m1fn"  # NumPy keeps each in a byte


def numpy_dtype(name: str) -> np.dtype:
    import ml_dtypes  # noqa: F401  # it teaches NumPy their names, and takes a second, so it waits until it is needed

    return np.dtype(name)


def kv_dtype_name(option: str) -> str:
    """What NumPy and torch call the type that `--kv-dtype` names."""
    return FLOAT8 if option == "fp8" else option
