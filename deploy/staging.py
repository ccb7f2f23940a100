"""New weights on their way in: checked tensor by tensor, and kept in files that the workers map."""

import asyncio
import json
import math
import shutil
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgpack
import numpy as np
import xxhash

from baton.errors import BatonError, InvalidRequestError, StartupError, TransferError
from baton.models.adapters import Factors, as_tensors
from baton.models.architecture import Architecture
from baton.models.formats.dtypes import FLOAT8, FLOATS, POWER_OF_TWO, numpy_dtype
from baton.models.tensors.checkpoint import all_finite, file_pieces, read_entries, views_of
from baton.models.tensors.inventory import EMBEDDING, HEAD, Inventory, Stored
from baton.storage.spares import Spares
from baton.storage.state import storing
from baton.transport.members import FIRST_VERSION, AdapterTemplate
from baton.transport.tensors import TensorReader
from baton.v1.admin_pb2 import WeightFrame

_DTYPES = (*FLOATS, FLOAT8, POWER_OF_TWO, "int8", "int32", "int64", "uint8")


@dataclass(frozen=True)
class WeightSet:
    version: str = FIRST_VERSION
    keys: tuple[str, ...] = ()  # its folders' names; a later one's tensors replace an earlier one's
    has_first_files: bool = True  # the model's own, before those

    @property
    def id(self) -> str:
        return self.keys[-1] if self.keys else FIRST_VERSION

    def files(self, first_files: tuple[str, ...], files_of: Callable[[str], tuple[str, ...]]) -> tuple[str, ...]:
        """Return all its files, oldest first. `files_of` finds those of a key."""
        staged = tuple(file for key in self.keys for file in files_of(key))
        return first_files + staged if self.has_first_files else staged


@dataclass(frozen=True)
class StoredAdapter:
    digest: str  # of its content
    key: str  # its folder's name
    chat_template: AdapterTemplate | None = None  # if it has one of its own
    tower_tensor: str | None = None  # the name of one that changes the vision tower, so that it can serve only text


def new_key() -> str:
    return uuid.uuid4().hex


def overlaid(old: WeightSet, version: str, key: str, store: Path, model: Architecture) -> WeightSet:
    """Return the weights after an update that may lack tensors. Folders that have nothing left to give are left out."""
    inventory = Inventory.of(model)
    required = inventory.required
    covered: set[str] = set()
    keys: list[str] = []
    for each in (key, *reversed(old.keys)):
        if not (files := files_in(store / each)):
            raise BatonError(f"an earlier update is gone from {store}, and no worker has it: send all the weights")
        found = filter(None, map(inventory.find, read_entries(files)))
        if new := {piece.name for stored in found for piece in stored.pieces} - covered:
            keys.insert(0, each)
            covered |= new
        if required <= covered:
            return WeightSet(version, tuple(keys), has_first_files=False)
    return WeightSet(version, tuple(keys), old.has_first_files)


def store_adapter(
    factors: dict[str, Factors], store: Path, chat_template: AdapterTemplate | None = None
) -> StoredAdapter:
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in as_tensors(factors).items()}
    digest = xxhash.xxh3_128(repr(chat_template).encode() if chat_template else b"")
    for name, tensor in tensors.items():
        digest.update(f"{name}{tensor.shape}".encode())
        digest.update(tensor.data)
    adapter = StoredAdapter(digest.hexdigest(), new_key(), chat_template)
    with filling(store / adapter.key) as folder:
        Spares(folder).write(folder / "adapter.safetensors", file_pieces(tensors))
    return adapter


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` once it is whole. A failure leaves nothing on the disk."""
    part = folder.with_suffix(".part")
    shutil.rmtree(part, ignore_errors=True)
    try:
        with storing(folder.parent):
            part.mkdir(parents=True)
            yield part
            shutil.rmtree(folder, ignore_errors=True)  # what is left of one whose tensors were deleted
            part.rename(folder)
    finally:
        shutil.rmtree(part, ignore_errors=True)


def files_in(folder: Path) -> tuple[str, ...]:
    return tuple(str(path) for path in sorted(folder.glob("*.safetensors")))


async def remove_folder(folder: Path) -> None:
    """Gigabytes can take seconds."""
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def read_tensors(files: tuple[str, ...], as_views: bool = False) -> Iterator[tuple[str, np.ndarray]]:
    """Views are only for files that nobody changes any more."""
    try:
        entries = [each for file in files for each in read_entries([file]).items()]
    except StartupError as error:
        raise InvalidRequestError(str(error)) from error
    views = views_of(entry for _, entry in entries)
    for name, entry in entries:
        if entry.dtype not in _DTYPES:
            raise InvalidRequestError(f"tensor {name!r:.200} is {entry.dtype!r}, which no model here has")
        yield name, next(views) if as_views else entry.read()


async def read_frames(
    frames: AsyncIterable[WeightFrame], check: Callable[[str, tuple[int, ...], str], object] = lambda *_: None
) -> AsyncIterator[tuple[str, np.ndarray]]:
    """`check` sees each tensor's name, shape and dtype before it takes any memory."""
    name = ""
    header = b""

    def allocate(shape: list[int]) -> np.ndarray:
        dtype = msgpack.unpackb(header)["dtype"]
        check(name, tuple(shape), dtype)
        return np.empty(shape, numpy_dtype(dtype))

    reader = TensorReader(allocate)
    try:
        async for part in frames:
            if part.frame.header:
                reader.close()
                name = part.name
                header = part.frame.header
            if (tensor := reader.add(part.frame)) is not None:
                yield name, tensor
        reader.close()
    except TransferError as error:
        cause = error.__cause__ if isinstance(error.__cause__, InvalidRequestError) else None
        raise cause or InvalidRequestError(f"tensor {name!r:.200}: {error}") from None


class Staging:
    """Fills `folder` with a file for each tensor. Whoever made it removes the folder if it is not wanted."""

    def __init__(
        self, folder: Path, architecture: Architecture, largest: float = math.inf, is_partial: bool = False
    ) -> None:
        """`largest` is what the workers' dtype holds."""
        self._is_partial = is_partial
        self._embedding: np.ndarray | None = None  # which a tied head must equal
        self._largest = largest
        self._folder = folder
        self._spares = Spares(folder)
        self._inventory = Inventory.of(architecture)
        self._given: set[str] = set()
        self._saved: set[str] = set()  # under the model's own names
        with storing(folder.parent):
            folder.mkdir(parents=True, exist_ok=True)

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
        async for name, tensor in read_frames(frames, self._check):
            await asyncio.to_thread(self._add, name, tensor)
        self._check_complete()

    def check_upload(self) -> None:
        """The folder has its files already, and they stay as they are."""
        for name, tensor in read_tensors(files_in(self._folder), as_views=True):
            self._add(name, tensor, is_saved=True)
        self._check_complete()

    def _check(
        self, name: str, shape: tuple[int, ...], dtype: str, is_zero: Callable[[], bool] = lambda: True
    ) -> Stored | None:
        """None for a tensor that is left out."""
        stored = self._inventory.find(name, shape)
        if stored is None and not (self._inventory.is_harmless(name, dtype, is_zero) and dtype in _DTYPES):
            raise InvalidRequestError(f"the model has no tensor {name!r:.200}")
        if stored is None:
            if math.prod(shape) > self._inventory.most_values:
                raise InvalidRequestError(f"tensor {name!r:.200} is larger than any that the model has")
        elif name in self._given:
            raise InvalidRequestError(f"tensor {name} is given twice")
        elif fault := stored.fault(shape, dtype):
            raise InvalidRequestError(f"tensor {name} {fault}")
        return stored

    def _add(self, name: str, tensor: np.ndarray, is_saved: bool = False) -> None:
        if (stored := self._check(name, tensor.shape, tensor.dtype.name, lambda: not tensor.any())) is None:
            return
        try:
            stored.spec.check_values(tensor)
        except StartupError as error:
            raise InvalidRequestError(f"tensor {name} {error}") from None
        if not all_finite(tensor):
            raise InvalidRequestError(f"tensor {name} has values that are not finite")
        is_matrix = tensor.ndim > 1 and tensor.dtype.name in FLOATS
        if self._largest < math.inf and is_matrix and float(np.abs(tensor).max()) > self._largest:
            raise InvalidRequestError(
                f"tensor {name} has values past {self._largest:g}, the most that the workers hold"
            )
        self._given.add(name)
        for piece in stored.pieces:
            if self._is_new(name, piece.name, piece.of(tensor)) and not is_saved:
                path = self._folder / f"{piece.name}.safetensors"
                with storing(self._folder.parent):
                    self._spares.write(path, file_pieces({piece.name: np.ascontiguousarray(piece.of(tensor))}))

    def _is_new(self, given: str, name: str, tensor: np.ndarray) -> bool:
        if name not in self._saved:
            self._saved.add(name)
            self._embedding = tensor if name == EMBEDDING else self._embedding
            return True
        if name != EMBEDDING or self._embedding is None:
            raise InvalidRequestError(f"tensor {name} is given twice, the second time as {given}")
        if not np.array_equal(tensor.astype(np.float32, copy=False), self._embedding.astype(np.float32, copy=False)):
            raise InvalidRequestError(f"the model ties {HEAD} to {EMBEDDING}, but they differ")
        return False

    def _check_complete(self) -> None:
        """No update needs the tower's tensors, because many trainers load only the language model."""
        needed = self._inventory.required - self._inventory.required_by_tower
        if self._is_partial and not self._saved:
            raise InvalidRequestError("the update has none of the model's tensors")
        if not self._is_partial and (missing := sorted(needed - self._saved)):
            raise InvalidRequestError(
                f"the update lacks {len(missing)} of the model's tensors, such as {missing[0]}, and is not partial"
            )
