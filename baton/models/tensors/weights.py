"""A model's numbers for the parts of its description, from safetensors files or from a seed."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import xxhash

from baton.errors import StartupError
from baton.models.adapters import adaptable_modules, origins_of
from baton.models.architecture import Architecture, ExpertTable, KvScale, Linear, Norm, Vector
from baton.models.description import ModelDescription, Progress
from baton.models.formats.dtypes import numpy_dtype
from baton.models.formats.encodings import TensorSpec
from baton.models.formats.matrix import Matrix
from baton.models.stages import Stage
from baton.models.tensors.checkpoint import Entry, read_entries
from baton.models.tensors.inventory import Inventory, TensorPart, names_in, tensors_of
from baton.models.tensors.sharding import Shard

_ALL = slice(None)
_SAMPLED_BYTES = 1024  # at the start, the middle and the end of a tensor
_MAX_RANDOM_VALUES = 2**22 - 3  # a larger tensor repeats them; a prime, so that its rows still differ


class Weights:
    """Checks every name, shape and type at once, and then reads only what is asked for.

    The stages and ranks of a worker also divide the tensors among them to hash, so their fingerprint is that of any
    layout.
    """

    def __init__(
        self,
        model: ModelDescription,
        progress: Progress = lambda *_: None,
        shard: Shard = Shard(),
        stage: Stage = Stage(),
    ) -> None:
        self._progress = progress
        self._inventory = inventory = Inventory.of(model.architecture)
        self.model = model
        self._random = not model.weight_files
        self._stamps = _stamps(model.weight_files)
        self._places: dict[str, tuple[Entry, TensorPart]] = {}
        self._others: dict[str, Entry] = {}
        for name, entry in read_entries(model.weight_files).items():
            if (stored := inventory.find(name, entry.shape)) is None:
                self._others[name] = entry
            elif fault := stored.fault(entry.shape, entry.dtype):
                raise StartupError(f"tensor {name} of model {model.name!r} {fault}")
            else:
                self._places |= {piece.name: (entry, piece) for piece in stored.pieces}
        self._names = inventory.required if self._random else set(self._places)
        if model.starts_random:
            self._names |= inventory.required_by_tower
        if missing := [name for name, spec in inventory.tensors.items() if not (spec.optional or name in self._names)]:
            raise StartupError(f"model {model.name!r} has no tensor {missing[0]}")
        self._of_stage = self._names - _names_of_other_stages(model.architecture, stage)
        self._to_hash = set(sorted(self._of_stage)[shard.rank :: shard.degree])
        self._seen: set[str] = set()
        self.digests: dict[str, bytes] = {}
        self._shard = shard
        self.stage = stage
        self._adaptable = adaptable_modules(model.architecture)
        self._changed = self._names

    def updated(self, model: ModelDescription) -> "Weights":
        """The same model from other files, of which these may be some. What stays is not hashed again."""
        new = Weights(model, shard=self._shard, stage=self.stage)
        if any(new._stamps.get(file, stamp) != stamp for file, stamp in self._stamps.items()):
            raise StartupError(f"the files of model {model.name!r} have changed, so an update needs every tensor")
        new._changed = {name for name in new._names if new._places.get(name) != self._places.get(name)}
        new.digests = {name: self.digests[name] for name in (new._to_hash & self.digests.keys()) - new._changed}
        return new

    def has_changed(self, part: object) -> bool:
        """Whether an update has brought any tensor of this part of the description."""
        return len(self._changed) == len(self._names) or not self._changed.isdisjoint(names_in(part))

    @property
    def changed_names(self) -> list[str] | None:
        """List the tensors that an update has brought, or return None if it has brought all."""
        return None if len(self._changed) == len(self._names) else sorted(self._changed)

    @property
    def changed_bytes(self) -> int:
        return self._bytes_of(self._changed & self._of_stage)

    @property
    def changed_share(self) -> float:
        """Return how much of the stage's bytes an update has brought, from 0 to 1."""
        return self.changed_bytes / whole if (whole := self._bytes_of(self._of_stage)) else 1.0

    def _bytes_of(self, names: set[str]) -> int:
        entries = {self._places[name][0] for name in names if name in self._places}
        return sum(entry.stop - entry.start for entry in entries)

    def unread(self) -> list[str]:
        """List the checkpoint's tensors that nothing reads, apart from those that are known to do no harm."""
        others = self._others.items()
        return [name for name, entry in others if not self._inventory.is_harmless(name, entry.dtype, entry.is_zero)]

    def hash_all(self) -> None:
        self.hash_only(self._to_hash)

    def hash_only(self, names: Iterable[str]) -> None:
        for name in sorted(self._to_hash.intersection(names) - self.digests.keys()):
            self._tensor(name)

    def sample(self) -> str:
        """Digest a few bytes of every tensor, which tells two checkpoints of one model apart without reading them."""
        digest = xxhash.xxh3_128()
        for entry in dict.fromkeys(entry for _, (entry, _) in sorted(self._places.items())):
            stored = entry.view().reshape(-1).view(np.uint8)
            middle = len(stored) // 2
            for part in (stored[:_SAMPLED_BYTES], stored[middle:][:_SAMPLED_BYTES], stored[-_SAMPLED_BYTES:]):
                digest.update(part.data)
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        if _stamps(self.model.weight_files) != self._stamps:
            raise StartupError(f"the files of model {self.model.name!r} changed while they were read")

    def dtypes(self) -> dict[str, str]:
        """The digests cover only the tensors' bytes."""
        return {name: entry.dtype for name, (entry, _) in sorted(self._places.items())}

    def float_dtype(self) -> np.dtype:
        """The embedding's type, which stands for that of all floats."""
        name = f"{self.model.architecture.embedding.module}.weight"
        return numpy_dtype("bfloat16" if self._random else self._places[name][0].dtype)

    def stored(self, vector: Vector) -> np.ndarray:
        """Return a vector in its stored type. It may be a view of the file."""
        return self._tensor(vector.name)

    def vector(self, vector: Vector) -> np.ndarray:
        return self._tensor(vector.name).astype(np.float32)

    def gains(self, norm: Norm) -> np.ndarray:
        gains: np.ndarray = (self.vector(norm.gains) + np.float32(norm.offset)) * np.float32(norm.scale)
        return gains

    def kv_scales(self, scales: tuple[KvScale, KvScale] | None) -> np.ndarray | None:
        """Return a layer's scales as [KV heads, (keys, values)], or None if it has none."""
        if scales is None:
            return None
        vectors = [self.vector(scale) for scale in scales]
        for scale, vector in zip(scales, vectors, strict=True):
            self._check_values(scale.name, vector)
        return np.stack([np.resize(vector, scales[0].size) for vector in vectors], axis=1)

    def expert_table(self, table: ExpertTable) -> np.ndarray:
        """Return each token's experts as int32, in the order of their ids."""
        experts = self._tensor(table.name)
        self._check_values(table.name, experts)
        return np.sort(experts.astype(np.int32), axis=1)

    def _check_values(self, name: str, tensor: np.ndarray) -> None:
        try:
            self._inventory.tensors[name].check_values(tensor)
        except StartupError as error:
            raise StartupError(f"tensor {name} of model {self.model.name!r} {error}") from None

    def matrix(self, linear: Linear, rows: slice = _ALL, columns: slice = _ALL) -> Matrix:
        """Its arrays may be views of the file. Of slices of the columns, the first has the bias."""
        first, stop, _ = rows.indices(linear.features)
        rows = slice(linear.first + first, linear.first + stop)
        columns = slice(*columns.indices(linear.depth)[:2])
        names = [name for name in tensors_of(linear) if name in self._names]
        tensors = {name.removeprefix(f"{linear.module}."): self._tensor(name) for name in names}
        try:
            for name, tensor in zip(names, tensors.values(), strict=True):
                self._inventory.tensors[name].check_order(tensor)
            matrix = linear.encoding.read(tensors, linear.stored_shape, rows, columns)
        except StartupError as error:
            raise StartupError(f"{linear.module} {error}") from None
        if (number := self._adaptable.get(linear.module)) is not None:
            matrix = replace(
                matrix, origins=origins_of(number, rows.start, len(matrix.values)), first_column=columns.start
            )
        if linear.bias and not columns.start:
            return replace(matrix, bias=tensors["bias"][rows].astype(np.float32))
        return matrix

    def _tensor(self, name: str) -> np.ndarray:
        if name not in self._places:
            tensor = _random(name, self._inventory.tensors[name])
        else:
            entry, piece = self._places[name]
            tensor = piece.of(entry.view())
        if name in self._to_hash and name not in self.digests:
            self.digests[name] = xxhash.xxh3_128_digest(np.ascontiguousarray(tensor).view(np.uint8).data)
        self._seen.add(name)
        self._progress("loading weights", len(self._seen), len(self._of_stage))
        return tensor


def fingerprint(digests: dict[str, bytes]) -> str:
    """Of a whole model, from the digests of all its ranks."""
    return xxhash.xxh3_64_hexdigest(b"".join(digests[name] for name in sorted(digests)))


def _names_of_other_stages(model: Architecture, stage: Stage) -> set[str]:
    if stage.count == 1:
        return set()
    branches = stage.branches(model)
    own: list[object] = [model.branches[branches.start : branches.stop]]
    own += [model.embedding] if stage.is_first else []
    own += [model.merge, model.norm, model.head, model.tower] if stage.is_last else []
    return names_in(model) - names_in(tuple(own))


def _stamps(files: tuple[str, ...]) -> dict[str, tuple[int, int] | None]:
    return {
        file: (os.path.getsize(file), os.stat(file).st_mtime_ns) if os.path.exists(file) else None for file in files
    }


def _random(name: str, spec: TensorSpec) -> np.ndarray:
    count = min(math.prod(spec.shape), _MAX_RANDOM_VALUES)
    generator = np.random.default_rng(list(name.encode()))
    dtype = numpy_dtype(spec.dtypes[0])
    if spec.is_shuffled:  # matrices that read the same inputs have the same order, as in a real checkpoint
        values = (np.random.default_rng(count).permutation(count) // spec.run_length).astype(dtype)
    elif spec.num_ids:
        values = generator.integers(spec.num_ids, size=count).astype(dtype)
    elif dtype == np.int32:
        values = np.frombuffer(generator.bytes(4 * count), dtype)
    else:
        values = (spec.mean + generator.standard_normal(count, np.float32) * spec.spread).astype(dtype)
    return np.resize(values, spec.shape)
