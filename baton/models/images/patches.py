"""A tile as the rows that a tower reads: each patch's pixels, the embedding of its place, and its rotary angles.

The patches come group by group, and row by row within a group. Attention does not depend on their order, and this one
lets a projector take consecutive rows. With groups of 2 by 2, a grid of 2 by 4 patches is numbered:

    0 1 4 5
    2 3 6 7
"""

import math

import numpy as np

from baton.models.architecture import AxisPositions, GridRope, Linear, PlainMatrix, Tower
from baton.models.formats.matrix import Matrix
from baton.models.tensors.weights import Weights


def matrix_of(part: Linear | PlainMatrix, weights: Weights) -> Matrix:
    """Read any of a tower's matrices as [features, depth], in its stored type."""
    if isinstance(part, Linear):
        return weights.matrix(part)
    values = weights.stored(part.weights).reshape(part.weights.size, -1)
    bias = weights.vector(part.bias) if part.bias else None
    return Matrix(values.T if part.transposed else values, bias=bias)


def patch_rows(tower: Tower, pixels: np.ndarray) -> np.ndarray:
    """Turn a tile's bytes, [height, width, 3], into [patches, depth] of float32."""
    rows: np.ndarray = scaled_bytes(tower)[patch_bytes(tower, pixels), patch_channels(tower)]
    return rows


def patch_bytes(tower: Tower, pixels: np.ndarray) -> np.ndarray:
    """Put a tile's bytes in the order in which the patches' matrix reads them, as [patches, depth]."""
    patches = tower.patches
    group = tower.group_side
    side = patches.side
    grid = pixels.reshape(len(pixels) // tower.token_side, group, side, -1, group, side, 3)
    by_patch = grid.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, side * side, 3)
    if not patches.channels_last:
        by_patch = np.tile(by_patch.transpose(0, 2, 1), patches.num_frames)
    return by_patch.reshape(len(by_patch), -1)


def patch_channels(tower: Tower) -> np.ndarray:
    """Return the channel of each of a patch's bytes."""
    channels: np.ndarray = patch_bytes(tower, np.indices((tower.token_side, tower.token_side, 3))[2])[0]
    return channels


def scaled_bytes(tower: Tower) -> np.ndarray:
    """Return the value of each byte in each channel, as [256, 3]. It is rounded where transformers rounds it."""
    scale = tower.pixel_scale
    rescaled = (np.arange(256)[:, None] * scale.factor).astype(np.float32)
    values: np.ndarray = (rescaled - np.array(scale.mean, np.float32)) / np.array(scale.std, np.float32)
    return 2 * (values - np.float32(0.5)) if tower.patches.centers else values


def patch_places(tower: Tower, pixels: np.ndarray) -> np.ndarray:
    """Return the (row, column) of each of a tile's patches."""
    group = tower.group_side
    height, width, _ = pixels.shape
    side = tower.patches.side
    grid = np.indices((height // side, width // side)).transpose(1, 2, 0)
    return grid.reshape(len(grid) // group, group, -1, group, 2).swapaxes(1, 2).reshape(-1, 2)


def position_rows(tower: Tower, table: np.ndarray, places: np.ndarray, chosen: slice = slice(None)) -> np.ndarray:
    """Return the embeddings of the `chosen` patches' places, as [patches, size].

    `table` is that of `tower.positions`, and `places` are those of the whole tile.
    """
    rows, columns = places[chosen].T
    if isinstance(tower.positions, AxisPositions):
        summed: np.ndarray = table[0, columns] + table[1, rows]
        return summed
    side = math.isqrt(len(table))
    grid = table.reshape(side, side, -1)
    num_rows, num_columns = places.max(axis=0) + 1
    if num_rows == num_columns == side:
        unstretched: np.ndarray = grid[rows, columns]
        return unstretched
    upper, lower, down = grid_neighbours(rows, num_rows, side)
    left, right, across = grid_neighbours(columns, num_columns, side)
    on_left = grid[upper, left] * (1 - down) + grid[lower, left] * down
    on_right = grid[upper, right] * (1 - down) + grid[lower, right] * down
    stretched: np.ndarray = on_left * (1 - across) + on_right * across
    return stretched


def grid_neighbours(places: np.ndarray, length: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stretch `side` entries over `length` places, so that the first and the last entry stay at the ends.

    Return the entry before each place, the one after it, and the share that the second has in the place.
    """
    stretched = np.linspace(0, side - 1, length)[places]
    before = stretched.astype(int)
    return before, np.minimum(before + 1, side - 1), (stretched - before).astype(np.float32)[:, None]


def rope_order(rope: GridRope, head_dim: int) -> np.ndarray:
    """Return an order of a head's dimensions in which dimension i turns with dimension i + half."""
    quarters = np.arange(head_dim).reshape(4, -1)
    return (quarters[[0, 2, 1, 3]] if rope.splits_head else quarters).ravel()


def rope_rows(rope: GridRope, head_dim: int, places: np.ndarray) -> np.ndarray:
    """Return [patches, (cos, sin), half] of float32, for heads in `rope_order`. It rounds as `Rope.table` does."""
    half = head_dim // 2
    exponents = np.arange(0, half, 2, dtype=np.float32) / np.float32(half)
    frequencies = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    axes = places[:, ::-1] if rope.splits_head else places
    angles = (axes[:, :, None].astype(np.float32) * frequencies).reshape(len(places), half).astype(np.float64)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
