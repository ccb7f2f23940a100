"""FP8 blocks that were laid over each rank's fused keys and values, and not over either whole matrix.

In MiMo V2's full layers, a rank had 192 rows of keys and then 128 of values. With blocks of 128 rows, the keys have
two rows of scales for each shard. The second also covers the values' first 64 rows, and the values' own has the rest.
"""

from dataclasses import dataclass, replace

import numpy as np

from baton.models.architecture import Linear
from baton.models.formats.encodings import Float8, Shape, Tensors, TensorSpec
from baton.models.formats.matrix import Matrix


@dataclass(frozen=True)
class ShardedFloat8(Float8):
    """The blocks start anew in each shard, after its `num_borrowing` first rows, which take the keys' last scales."""

    num_shards: int
    num_borrowing: int = 0

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        tensors = super().tensors(shape)
        scales = tensors[self.scale_name]
        num_blocks = self.num_shards * self._blocks_in_a_shard(shape)
        return tensors | {self.scale_name: scales._replace(shape=(num_blocks, scales.shape[1]))}

    def read(self, tensors: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        """The borrowing rows get the wrong scales here, which `with_borrowed_scales` replaces."""
        height, width = self.block
        shards, places = np.divmod(np.arange(shape[0]), shape[0] // self.num_shards)
        blocks = shards * self._blocks_in_a_shard(shape) + np.maximum(places - self.num_borrowing, 0) // height
        by_row = {**tensors, self.scale_name: tensors[self.scale_name][blocks]}
        return Float8((1, width), self.scale_name).read(by_row, shape, rows, columns)

    def with_borrowed_scales(self, values: Matrix, rows: slice, num_rows: int, keys: Matrix) -> Matrix:
        """`values` are these `rows` of a matrix of `num_rows`, and `keys` is the whole matrix before it."""
        assert values.scales is not None and keys.scales is not None
        shards, places = np.divmod(np.arange(num_rows)[rows], num_rows // self.num_shards)
        last_of_keys = keys.scales[(shards + 1) * (len(keys.scales) // self.num_shards) - 1]
        return replace(values, scales=np.where(places[:, None] < self.num_borrowing, last_of_keys, values.scales))

    def _blocks_in_a_shard(self, shape: Shape) -> int:
        return -(-(shape[0] // self.num_shards - self.num_borrowing) // self.block[0])


def in_shards(key: Linear, value: Linear, num_shards: int) -> tuple[Linear, Linear]:
    """Return both with their encodings in shards. If the keys of a shard fill whole blocks, nothing changes."""
    encoding = key.encoding
    assert isinstance(encoding, Float8)
    num_borrowing = -(key.features // num_shards) % encoding.block[0]
    if not num_borrowing or value.encoding != encoding:
        return key, value
    of_keys = ShardedFloat8(encoding.block, encoding.scale_name, num_shards)
    return replace(key, encoding=of_keys), replace(value, encoding=replace(of_keys, num_borrowing=num_borrowing))
