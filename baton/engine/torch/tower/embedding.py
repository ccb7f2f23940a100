"""A tower's first step, which embeds each patch's pixels and its place.

It computes on the device what `patch_rows` and `position_rows` of `models/images/patches.py` define. On the host, those
two would probably take longer than a GPU takes for the whole tower.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.torch.gpu.pinned import upload
from baton.engine.torch.kernels.tower import TowerKernels
from baton.engine.torch.share import Share
from baton.engine.torch.tower.parts import bands
from baton.errors import InvalidRequestError
from baton.models.architecture import AxisPositions, Tower
from baton.models.images.gpu_memory import BAND_PATCHES
from baton.models.images.patches import grid_neighbours, matrix_of, scaled_bytes

# The matmul loads whole vectors only at such a depth. Gemma 3's is 588, with which it also spills registers.
_DEPTH_MULTIPLE = 16


class PatchEmbedder:
    def __init__(self, tower: Tower, share: Share) -> None:
        self._tower = tower
        self._padding = 0, -tower.patches.matrix.depth % _DEPTH_MULTIPLE
        matrix = share.weight(matrix_of(tower.patches.matrix, share.weights))
        self._matrix = matrix._replace(values=functional.pad(matrix.values, self._padding))
        self._scaled = share.place(scaled_bytes(tower)).to(share.like.dtype)  # [bytes, channels]
        self._positions = share.place(share.weights.vector(tower.positions.table)).flatten(0, -2)

    def embed(self, kernels: TowerKernels, pixels: np.ndarray, places: np.ndarray, hidden: Tensor) -> None:
        """Fill `hidden` with the embeddings of a tile's patches, whose (row, column) are `places`."""
        device = hidden.device
        side = self._tower.patches.side
        on_device = upload(np.require(pixels, requirements=["C", "W"]), device)  # torch takes no read-only array
        grid = on_device.view(len(pixels) // side, side, -1, side, 3).transpose(1, 2)
        rows, columns = upload(np.ascontiguousarray(places.T), device)
        entries, shares = (upload(each, device) for each in self._position_mix(places))
        for band in bands(len(hidden), BAND_PATCHES):
            inputs = self._patch_rows(grid[rows[band], columns[band]])
            positions = functional.embedding_bag(
                entries[band], self._positions, mode="sum", per_sample_weights=shares[band]
            )
            kernels.tower_matmul(inputs, self._matrix, hidden[band], addend=positions)

    def _patch_rows(self, patches: Tensor) -> Tensor:
        """Turn bytes, [patches, side, side, channels], into the rows that the matrix reads."""
        embedding = self._tower.patches
        values = torch.gather(self._scaled, 0, patches.reshape(-1, 3).long()).view(len(patches), -1, 3)
        if not embedding.channels_last:
            values = values.transpose(1, 2).repeat(1, 1, embedding.num_frames)
        return functional.pad(values.flatten(1), self._padding).contiguous()

    def _position_mix(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which entries of the table each patch adds up, and their shares. Both are [patches, entries]."""
        rows, columns = places.T
        if isinstance(self._tower.positions, AxisPositions):
            num_places = len(self._positions) // 2
            if places.max() >= num_places:  # a GPU would not survive the read
                raise InvalidRequestError(f"the vision tower takes at most {num_places} patches along a side")
            return np.stack([columns, num_places + rows], axis=1), np.ones(places.shape, np.float32)
        side = math.isqrt(len(self._positions))
        upper, lower, down = grid_neighbours(rows, rows.max() + 1, side)
        left, right, across = grid_neighbours(columns, columns.max() + 1, side)
        corners = [row * side + column for row in (upper, lower) for column in (left, right)]
        shares = [of_row * of_column for of_row in (1 - down, down) for of_column in (1 - across, across)]
        return np.stack(corners, axis=1), np.concatenate(shares, axis=1)
