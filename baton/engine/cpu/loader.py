"""What the parts of a compiled model share as they load."""

import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.kernels import norms
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import WIDTH, seen_by_kernels
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.mixers.attention import Layer
from baton.engine.cpu.memory import padded, round_up
from baton.engine.cpu.packing import PackedMatrix, PackedParts, Packer
from baton.engine.cpu.weight_cache import Record
from baton.models.architecture import Keeper, Linear, Norm
from baton.models.caches import Cache, place_of
from baton.models.formats.matrix import Matrix
from baton.models.rope import Rope
from baton.models.tensors.arranging import places
from baton.models.tensors.sharding import Shard
from baton.models.tensors.slices import addends_of, even_edges, num_slices
from baton.models.tensors.weights import Weights


class Loader:
    """Loads one rank of one stage. `caches` and `pools` are that rank's."""

    def __init__(
        self,
        weights: Weights,
        config: EngineConfig,
        shard: Shard,
        caches: tuple[Cache, ...],
        pools: list[np.ndarray],
        records: list[Record] | None = None,
    ) -> None:
        assert config.max_model_len
        self.model = weights.model.architecture
        self.weights = weights
        self.shard = shard
        self.num_slices = num_slices(self.model, shard.degree)
        self.packer = Packer(config, self.model, records)
        self.caches = caches
        self.max_positions = config.max_model_len
        self._pools = pools
        self._angles: dict[Rope, np.ndarray] = {}

    def layer(self, keeper: Keeper) -> Layer:
        """Attention sees a pool as pages, whatever the size of its blocks."""
        table, index = place_of(keeper, self.caches)
        pool = seen_by_kernels(self._pools[table])
        return Layer(pool if keeper.kept.is_state else pool.reshape(-1, *pool.shape[2:]), table, index)

    def angles(self, rope: Rope) -> np.ndarray:
        if rope not in self._angles:
            self._angles[rope] = rope.table(self.max_positions, round_up(len(rope.frequencies), WIDTH))
        return self._angles[rope]

    def residual_columns(self, depth: int) -> np.ndarray:
        """For inputs that are one residual stream, or a drafting head's two."""
        return places(depth // self.model.hidden_size, self.model.hidden_size, STRIP)

    def addends(self, edges: list[int]) -> list[list[int]]:
        """Return the rank's part of the edges of all slices, for each of its addends."""
        return addends_of(edges, self.shard.rank, self.shard.degree)

    def pack_sliced(self, linear: Linear, columns: np.ndarray, edges: list[int] | None = None) -> list[PackedMatrix]:
        """Pack the rank's addends of a matrix whose depth the ranks divide.

        `columns` and the slices' `edges`, in strips, are those of the whole matrix. By default the slices are equal.
        Every rank cuts them from the whole matrix, so all decide alike whether its quantized groups can be kept.
        """
        edges = edges or even_edges(len(columns) // STRIP, self.num_slices)
        features = np.arange(linear.features)
        return [
            self.packer.pack(map(self.weights.matrix, [linear]), features, columns, edges=own)
            for own in self.addends(edges)
        ]

    def pack_joined(
        self, joined: Matrix, features: np.ndarray | None = None, columns: np.ndarray | None = None
    ) -> PackedMatrix | PackedParts:
        """Pack modules that share a matmul, and may differ in format."""
        num_features, depth = joined.values.shape
        features = np.arange(num_features) if features is None else features
        return self.packer.pack_joined([joined], features, whole(depth) if columns is None else columns)

    def pack(
        self, source: Linear | Matrix, features: np.ndarray | None = None, columns: np.ndarray | None = None
    ) -> PackedMatrix:
        """By default, features and columns stay in their order."""
        num_features, depth = (source.features, source.depth) if isinstance(source, Linear) else source.values.shape
        matrices = map(self.weights.matrix, [source]) if isinstance(source, Linear) else [source]
        features = np.arange(num_features) if features is None else features
        return self.packer.pack(matrices, features, whole(depth) if columns is None else columns)


def whole(size: int) -> np.ndarray:
    return places(1, size, STRIP)


class PackedNorm:
    """Without a part, it leaves the values as they are."""

    def __init__(self, part: Norm | None, loader: Loader, scale: float = 1.0) -> None:
        self._size = part.gains.size if part else 1
        self._eps = float(part.eps) if part else 0.0
        gains = loader.weights.gains(part) * np.float32(scale) if part else np.zeros(0, np.float32)
        self._gains = padded(gains, round_up(len(gains), GROUP))

    def arguments(self, source: np.ndarray, target: np.ndarray) -> norms.Norming:
        return norms.Norming(source, self._gains, self._size, self._eps, target)
