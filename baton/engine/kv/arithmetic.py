"""A name for all that decides a block's bits, besides its tokens and their salt."""

import hashlib
import importlib.metadata

from baton.config import EngineConfig
from baton.engine.cpu.kernels.base.jit import FEATURES
from baton.engine.footprint import is_compiled
from baton.engine.runner import Runner
from baton.models.description import ModelDescription
from baton.storage.cache import source_digest
from baton.version import ARITHMETIC_VERSION

_CODE = source_digest("engine/cpu", "engine/torch", "models")  # now, since an upgrade may replace the files


def arithmetic_of(model: ModelDescription, config: EngineConfig, runner: Runner) -> str:
    """The weights count by their content. Any change of Baton's kernels or of their compiler gives another name."""
    processor: object = sorted(FEATURES)
    libraries = ["numpy", "numba" if is_compiled(config) else "torch"]
    if config.device == "cuda":
        import torch

        processor = torch.cuda.get_device_name(), importlib.import_module("triton").__version__
    facts = (
        (ARITHMETIC_VERSION, _CODE, [importlib.metadata.version(name) for name in libraries], processor),
        (model.architecture, runner.fingerprint, runner.weights.dtypes()),
        (config.compute_dtype, config.quantization, config.kv_dtype, config.tensor_parallel_size),
        (config.block_size, runner.kv_layout, [cache.kind for cache in runner.caches]),
    )
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()
