"""A whole tower as the CPU computes it."""

from typing import NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.tower import rows
from baton.engine.cpu.memory import round_up
from baton.engine.cpu.tower.parts import PackedBranch, PackedProjector, TowerLoader
from baton.engine.cpu.tower.program import TileProgram
from baton.engine.runner import Interrupt
from baton.models.architecture import Tower
from baton.models.images.patches import patch_bytes, patch_channels, patch_places, position_rows, scaled_bytes


class CompiledTile(NamedTuple):
    """The phases and the scratch for tiles of one shape."""

    shape: tuple[int, ...]
    program: TileProgram
    phases: np.ndarray
    patches: np.ndarray  # [patches, depth] of bytes
    hidden: np.ndarray  # [patches, padded size]
    features: np.ndarray  # [tokens, levels, size]: a view of what the phases leave


class PackedTower:
    """It never changes. An update makes another."""

    def __init__(self, tower: Tower, loader: TowerLoader) -> None:
        self._tower = tower
        self._size = loader.weights.model.architecture.hidden_size
        self._inputs = loader.packer.inputs
        self._patch_matrix = loader.pack([tower.patches.matrix])
        self._positions = loader.packer.keep(loader.weights.vector(tower.positions.table))
        self._branches = [PackedBranch(each, tower, loader) for each in tower.branches]
        # Each level of the result has a projector, which reads the residual stream after one of the branches.
        levels = [(len(tower.branches) - 1, tower.projector)]
        levels += [(each.after_tower_branch, each.projector) for each in tower.deep_features]
        self._levels = [(branch, PackedProjector(projector, tower, loader)) for branch, projector in levels]

    def compile(self, pixels: np.ndarray, num_threads: int) -> CompiledTile:
        """Write the phases for tiles of the shape of this one."""
        tower = self._tower
        program = TileProgram(patch_places(tower, pixels), self._inputs, num_threads)
        num_tokens = program.num_patches // tower.group_side**2
        patches = program.buffer("patches", (program.num_patches, tower.patches.matrix.depth), np.uint8)
        hidden = program.buffer("hidden", (program.num_patches, round_up(tower.hidden_size, GROUP)))
        levels = program.buffer("levels", (tower.num_levels, num_tokens, round_up(self._size, GROUP)))
        self._write_embedding(program, patches, hidden)
        for index, branch in enumerate(self._branches):
            branch.write(program, hidden)
            for (after_branch, projector), target in zip(self._levels, levels, strict=True):
                if after_branch == index:
                    projector.write(program, hidden, target)
        features = levels.swapaxes(0, 1)[:, :, : self._size]
        return CompiledTile(pixels.shape, program, program.compile(), patches, hidden, features)

    def fill(self, tile: CompiledTile, pixels: np.ndarray, interrupt: Interrupt) -> None:
        """Give the phases a tile's bytes, and start the residual stream as the embeddings of the patches' places."""
        tower = self._tower
        tile.patches[:] = patch_bytes(tower, pixels)
        for window in tile.program.windows():
            interrupt.check()  # the largest tiles take seconds here
            positions = position_rows(tower, self._positions, tile.program.places, window)
            tile.hidden[window, : tower.hidden_size] = positions
        tile.hidden[:, tower.hidden_size :] = 0  # a NaN may have passed through the padding

    def _write_embedding(self, program: TileProgram, patches: np.ndarray, hidden: np.ndarray) -> None:
        depth = patches.shape[1]
        values = scaled_bytes(self._tower).ravel()
        channels = patch_channels(self._tower).copy()
        scratch = program.buffer("scaled pixels", (program.num_threads, round_up(depth, STRIP)))
        for window in program.windows():
            inputs = program.strips("inputs", depth)
            program.for_rows(rows.scale_pixels, rows.Scaling(patches[window], values, channels, scratch, inputs))
            program.multiply(inputs, self._patch_matrix, hidden[window], matmul.How(matmul.ADD))
