"""New weights on their way in: checked tensor by tensor, and kept on disk, where they cost no worker any memory."""

import asyncio
import json
import math
import shutil
from collections.abc import AsyncIterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgpack
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from baton.errors import InvalidRequestError, TransferError
from baton.models.description import Architecture
from baton.models.dtypes import bfloat16, numpy_dtype
from baton.models.weights import EMBEDDING, HEAD, shapes
from baton.transport.members import FIRST_VERSION
from baton.transport.tensors import TensorReader
from baton.v1.admin_pb2 import WeightFrame

_DTYPES = "bfloat16", "float16", "float32"


@dataclass(frozen=True)
class WeightSet:
    version: str = FIRST_VERSION
    key: str = ""  # its folder's name; the first weights are the model's own files


def files_in(folder: Path) -> tuple[str, ...]:
    return tuple(str(path) for path in sorted(folder.glob("*.safetensors")))


async def remove_folder(folder: Path) -> None:
    """Gigabytes can take seconds."""
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def read_tensors(files: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
    bfloat16()  # safetensors asks NumPy for it by name
    for file in files:
        try:
            with safe_open(file, "numpy") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    yield name, tensors.get_tensor(name)
        except (SafetensorError, OSError, TypeError, AttributeError) as error:
            raise InvalidRequestError(f"cannot read {file}: {error}") from error


class Staging:
    """Fills `folder` with a file for each tensor. Whoever made it removes the folder if it is not wanted."""

    def __init__(self, folder: Path, architecture: Architecture, largest: float = math.inf) -> None:
        """`largest` is what the workers' dtype holds."""
        self._largest = largest
        self._folder = folder
        self._shapes = shapes(architecture)
        self._same = {HEAD: EMBEDDING} if architecture.tied_embeddings else {}
        self._given: set[str] = set()
        folder.mkdir(parents=True)

    def add_checkpoint(self, path: Path) -> None:
        index = path / "model.safetensors.index.json"
        try:
            if index.is_file():
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
                files = tuple(str(path / shard) for shard in sorted(shards))
            else:
                files = (str(path),) if path.is_file() else files_in(path)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidRequestError(f"cannot read the checkpoint {path}: {error!r}") from error
        if not files:
            raise InvalidRequestError(f"there are no safetensors in {path} on the controller's machine")
        for name, tensor in read_tensors(files):
            self._add(name, tensor)
        self._check_complete()

    async def add_frames(self, frames: AsyncIterable[WeightFrame]) -> None:
        name = ""
        header = b""

        def allocate(shape: list[int]) -> np.ndarray:
            dtype = msgpack.unpackb(header)["dtype"]
            self._check(name, tuple(shape), dtype)
            return np.empty(shape, numpy_dtype(dtype))

        reader = TensorReader(allocate)
        try:
            async for part in frames:
                if part.frame.header:
                    reader.close()
                    name = part.name
                    header = part.frame.header
                if (tensor := reader.add(part.frame)) is not None:
                    await asyncio.to_thread(self._add, name, tensor)
            reader.close()
        except TransferError as error:
            cause = error.__cause__ if isinstance(error.__cause__, InvalidRequestError) else None
            raise cause or InvalidRequestError(f"tensor {name!r:.200}: {error}") from None
        self._check_complete()

    def _check(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        if name.endswith("rotary_emb.inv_freq") and shape < (4096,) and len(shape) == 1 and dtype in _DTYPES:
            return  # older checkpoints store this buffer, which follows from the config
        if (expected := self._shapes.get(self._same.get(name, name))) is None:
            raise InvalidRequestError(f"the model has no tensor {name!r:.200}")
        if name in self._given:
            raise InvalidRequestError(f"tensor {name} is given twice")
        if shape != expected:
            raise InvalidRequestError(f"tensor {name} has shape {shape!r:.100}, but the model's has {expected}")
        if dtype not in _DTYPES:
            raise InvalidRequestError(f"tensor {name} is {dtype!r:.40}, not one of {', '.join(_DTYPES)}")

    def _add(self, name: str, tensor: np.ndarray) -> None:
        self._check(name, tensor.shape, tensor.dtype.name)
        if (stored := self._same.get(name, name)) not in self._shapes:
            return
        if not np.isfinite(tensor).all():
            raise InvalidRequestError(f"tensor {name} has values that are not finite")
        if self._largest < math.inf and tensor.ndim > 1 and float(np.abs(tensor).max()) > self._largest:
            raise InvalidRequestError(
                f"tensor {name} has values past {self._largest:g}, the most that the workers hold"
            )
        self._given.add(name)
        path = self._folder / f"{stored}.safetensors"
        if not path.exists():
            save_file({stored: tensor}, path)
        elif not all(
            np.array_equal(tensor.astype(np.float32), twin.astype(np.float32)) for _, twin in read_tensors((str(path),))
        ):
            raise InvalidRequestError(f"the model ties {HEAD} to {EMBEDDING}, but they differ")

    def _check_complete(self) -> None:
        if missing := sorted(self._shapes.keys() - {self._same.get(name, name) for name in self._given}):
            raise InvalidRequestError(f"the update lacks {len(missing)} of the model's tensors, such as {missing[0]}")
