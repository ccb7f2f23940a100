"""Settle and describe the arithmetic of Baton's own engine, in a worker or in a trainer."""

import ast
import dataclasses
import importlib.metadata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from baton.config import EngineConfig
from baton.config.arithmetic import Arithmetic
from baton.config.engine import ComputeDtype
from baton.config.options import OptionError
from baton.engine.cpu.kernels.base import dots
from baton.engine.cpu.kernels.base.jit import FEATURES
from baton.engine.runner import Runner
from baton.models.architecture import Architecture, Attention, changed
from baton.models.caches import caches_of
from baton.models.description import ModelDescription
from baton.models.tensors.slices import num_slices
from baton.storage.cache import remembered
from baton.version import ARITHMETIC_VERSION

# The kernels, and the code that prepares their numbers. What the rest of `models` decides is in a model's description.
_FILES_THAT_COMPUTE = (
    "engine/cpu/**/*.py",
    "engine/images/prompt.py",  # it gives an image's tokens their positions
    "engine/torch/**/*.py",
    "models/architecture/recurrent.py",  # it has the size of a chunk, and the layout of a state
    "models/formats/**/*.py",
    "models/images/patches.py",
    "models/tensors/**/*.py",
    "models/adapters.py",
    "models/peft.py",
    "models/rope.py",
)


def with_compute_dtype(config: EngineConfig, model: Architecture, stored_dtype: Callable[[], str]) -> EngineConfig:
    """Settle `auto` for a checkpoint whose floats have `stored_dtype`. `config` has its device settled.

    The dtype then stays, so that new weights take the same memory and the same arithmetic.
    """
    if config.compute_dtype == "int8" and not dots.HAS_INT8:
        raise OptionError("compute_dtype", "int8 needs a processor with AVX2")
    if config.compute_dtype == "auto":
        return dataclasses.replace(config, compute_dtype=_quickest_dtype(config, model, stored_dtype()))
    return config


def _quickest_dtype(config: EngineConfig, model: Architecture, stored: str) -> ComputeDtype:
    if config.device == "cuda":
        return "float16" if stored == "float16" and not model.overflows_float16 else "bfloat16"
    if config.quantization == "int8" or model.takes_int8:
        return "int8" if dots.HAS_INT8 else "float32"
    return "bfloat16" if stored == "bfloat16" and dots.HAS_BFLOAT16 and not model.is_quantized else "float32"


def arithmetic_of_logits(model: Architecture, config: EngineConfig) -> Arithmetic:
    """Fill in the `LOGITS_FIELDS`, which a trainer can know of itself too. `config` is settled."""
    processor = _digest(sorted(FEATURES))
    compiler = f"Numba {importlib.metadata.version('numba')}"
    if config.device == "cuda":
        import torch

        processor = torch.cuda.get_device_name()
        compiler = f"Triton {importlib.import_module('triton').__version__}"
    branches = changed(model.branches, Attention, _for_text)
    layers = model.embedding, model.embedding_scale, branches, model.norm, model.head
    return Arithmetic(
        backend=config.backend,
        version=ARITHMETIC_VERSION,
        layers=_digest(without_defaults(layers)),
        quantization=config.quantization or "",
        kv_dtype=config.kv_dtype,
        compute_dtype=config.compute_dtype,
        device=config.device,
        num_slices=num_slices(model, config.tensor_parallel_size),
        processor=processor,
        kernels=f"{_KERNELS} by {compiler}",
    )


def _for_text(attention: Attention) -> Attention:
    """Leave out what only images use, since a trainer computes the logits of text and describes no tower."""
    return dataclasses.replace(attention, rope=dataclasses.replace(attention.rope, axes=()), sees_whole_tile=False)


def arithmetic_of(
    model: ModelDescription, config: EngineConfig, runner: Runner, stages: Sequence[Arithmetic] = ()
) -> Arithmetic:
    """`stages` are the records of the worker's earlier stages, whose machines may differ from its own."""
    own = arithmetic_of_logits(model.architecture, config)
    libraries = ["numpy", "torch"] if config.device == "cuda" else ["numpy"]
    versions = [importlib.metadata.version(name) for name in libraries]
    formats = runner.weights.dtypes(), [cache.kind for cache in caches_of(model.architecture, config)]
    build = _digest([own.kernels, versions, formats])
    return dataclasses.replace(
        own,
        model=_digest(without_defaults(model.architecture)),
        weights=runner.fingerprint,
        block_size=config.block_size,
        kv_layout=runner.kv_layout,
        processor=_joined([*(each.processor for each in stages), own.processor]),
        kernels=_joined([*(each.kernels for each in stages), own.kernels]),
        build=_joined([*(each.build for each in stages), build]),
    )


def _joined(names: list[str]) -> str:
    return names[0] if len(set(names)) == 1 else "+".join(names)


def without_defaults(part: Any) -> Any:
    """Spell out a description, but for the fields that have their default.

    A later release adds fields for new kinds of model. The models that do not use those keep their digest.
    """
    if dataclasses.is_dataclass(part):
        given = (each.name for each in dataclasses.fields(part) if getattr(part, each.name) != each.default)
        return type(part).__name__, {name: without_defaults(getattr(part, name)) for name in sorted(given)}
    if isinstance(part, tuple):
        return [without_defaults(each) for each in part]
    return part


def without_prose(source: str) -> str:
    """Spell out a module's code, but for its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.dump(tree)


def digest_of_kernels(package: Path) -> str:
    """Digest the code that decides the bits. Parsing it is slow, so the result is remembered."""
    paths = sorted(path for pattern in _FILES_THAT_COMPUTE for path in package.glob(pattern))
    sources = [path.read_text(encoding="utf-8") for path in paths]
    return remembered("arithmetic", _digest(sources), lambda: _digest([without_prose(each) for each in sources]))


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(value).encode())


# The files are read now, because an upgrade may replace them under this process.
_KERNELS = digest_of_kernels(Path(__file__).parents[1])
