"""Fill in the `Arithmetic` of a worker that runs Baton's own engine."""

import ast
import dataclasses
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from baton.config import EngineConfig
from baton.config.arithmetic import Arithmetic
from baton.engine.cpu.kernels.base.jit import FEATURES
from baton.engine.runner import Runner
from baton.models.caches import caches_of
from baton.models.description import ModelDescription
from baton.models.tensors.slices import num_slices
from baton.storage.cache import remembered
from baton.version import ARITHMETIC_VERSION

# The kernels, and the code that prepares their numbers. What the rest of `models` decides is in a model's description.
_FILES_THAT_COMPUTE = (
    "engine/cpu/**/*.py",
    "engine/torch/**/*.py",
    "models/formats/**/*.py",
    "models/tensors/**/*.py",
    "models/adapters.py",
    "models/peft.py",
    "models/rope.py",
)


def arithmetic_of(
    model: ModelDescription, config: EngineConfig, runner: Runner, stages: Sequence[Arithmetic] = ()
) -> Arithmetic:
    """`stages` are the records of the worker's earlier stages, whose machines may differ from its own."""
    processor = _digest(sorted(FEATURES))
    libraries = ["numpy", "torch" if config.device == "cuda" else "numba"]
    versions = [importlib.metadata.version(name) for name in libraries]
    if config.device == "cuda":
        import torch

        processor = torch.cuda.get_device_name()
        versions.append(importlib.import_module("triton").__version__)
    formats = runner.weights.dtypes(), [cache.kind for cache in caches_of(model.architecture, config)]
    build = _digest([_KERNELS, versions, formats])
    return Arithmetic(
        backend=config.backend,
        version=ARITHMETIC_VERSION,
        model=_digest(without_defaults(model.architecture)),
        weights=runner.fingerprint,
        quantization=config.quantization or "",
        kv_dtype=config.kv_dtype,
        block_size=config.block_size,
        kv_layout=runner.kv_layout,
        compute_dtype=config.compute_dtype,
        device=config.device,
        num_slices=num_slices(model.architecture, config.tensor_parallel_size),
        processor=_joined([*(each.processor for each in stages), processor]),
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
