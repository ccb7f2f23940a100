"""Which device a worker computes on, and what each cannot do. A machine without GPUs never imports torch for this."""

import ctypes
import importlib.util
import runpy
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.errors import StartupError

_CPU_ONLY = ("quantization", "squeeze_weights", "cache_weights", "kv_memory_fraction", "threads")

# These numbers are from cuda.h.
_NO_GPU_STATUSES = (34, 100)  # the library is only a stub for linking, or it sees no device
_MAJOR_CAPABILITY = 75  # an attribute of a device
_AMPERE = 8
# The first driver for each major version of CUDA, from NVIDIA's release notes. It runs all the minor versions too.
_FIRST_DRIVERS = {12: 525, 13: 580}
_CPU_HINT = "--device cpu runs without one"


def load_driver() -> Any:
    """Return NVIDIA's driver library, or None on a machine that lacks it."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def torch_cuda_version() -> str | None:
    """Return the CUDA version that torch was built with, such as "13.0". Importing torch would take seconds."""
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    version: str | None = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return version


def count_gpus() -> int:
    """Count the NVIDIA GPUs that this process may use. CUDA_VISIBLE_DEVICES is read once, by the first call.

    A driver that fails to start is an error, so that a machine with GPUs never passes for one without.
    """
    driver = load_driver()
    if driver is None:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status and status not in _NO_GPU_STATUSES:
        raise StartupError(
            f"NVIDIA's driver fails to start, with CUDA error {status}: see nvidia-smi, or use --device cpu"
        )
    return count.value


def gpu_memory_bytes() -> int:
    """Return the size of the first GPU's memory. The caller knows that there is a GPU."""
    size = ctypes.c_size_t()
    load_driver().cuDeviceTotalMem_v2(ctypes.byref(size), 0)
    return size.value


def check_gpus(num_ranks: int) -> None:
    """Refuse a machine on whose first `num_ranks` GPUs the installed torch and Baton's kernels cannot run."""
    num_gpus = count_gpus()
    if not num_gpus:
        raise StartupError(f"--device is cuda, but this process sees no NVIDIA GPU; {_CPU_HINT}")
    built_with = torch_cuda_version()
    if built_with is None:
        raise StartupError(f"the installed torch was built without CUDA, so it cannot use the GPU; {_CPU_HINT}")
    driver = load_driver()
    version = ctypes.c_int()  # 12080 stands for CUDA 12.8
    driver.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000
    minor = version.value % 1000 // 10
    needed_major = int(built_with.partition(".")[0])
    if major < needed_major:
        needed = f"driver {_FIRST_DRIVERS[needed_major]}" if needed_major in _FIRST_DRIVERS else "a driver for that"
        raise StartupError(
            f"NVIDIA's driver runs CUDA {major}.{minor} at most, but the installed torch was built with CUDA "
            f"{built_with}: install {needed} or later, or a torch for CUDA {major}, or use --device cpu"
        )
    capability = ctypes.c_int()
    for gpu in range(min(num_ranks, num_gpus)):
        driver.cuDeviceGetAttribute(ctypes.byref(capability), _MAJOR_CAPABILITY, gpu)
        if capability.value < _AMPERE:
            raise StartupError(f"GPU {gpu} is older than Ampere, which the kernels need; {_CPU_HINT}")


def choose_device(config: EngineConfig) -> EngineConfig:
    """Settle `auto`. Refuse a GPU that cannot be used, and each option that the device does not implement."""
    if config.device == "auto":
        config = replace(config, device="cuda" if count_gpus() else "cpu")
    if config.device == "cuda":
        _refuse(config, _CPU_ONLY, "is not implemented on a GPU; it needs --device cpu")
        if config.compute_dtype == "int8":
            raise OptionError("compute_dtype", "int8 is not implemented on a GPU")
        check_gpus(config.num_ranks)
        return config
    _refuse(config, ("free_gpu_memory_fraction",), "has no effect on a CPU; see --kv-memory-fraction")
    if config.compute_dtype in ("float16", "fp8"):
        raise OptionError("compute_dtype", f"{config.compute_dtype} is not implemented on a CPU")
    return config


def _refuse(config: EngineConfig, names: tuple[str, ...], problem: str) -> None:
    for name in names:
        if getattr(config, name) != getattr(EngineConfig, name):
            raise OptionError(name, problem)
