"""The image encoder of a CPU worker: the packed tower, its threads, and the scratch of the latest tile."""

import threading
from functools import partial
from queue import SimpleQueue

import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.kernels import step
from baton.engine.cpu.kernels.tower.tile import run_tile
from baton.engine.cpu.packing import Packer
from baton.engine.cpu.rank import StepCall, help_with_steps, shared_records
from baton.engine.cpu.tower.model import CompiledTile, PackedTower
from baton.engine.cpu.tower.parts import TowerLoader
from baton.engine.cpu.tower.sizes import MOST_KEPT_BYTES, tower_config, tower_scratch_bytes, tower_weight_bytes
from baton.engine.cpu.weight_cache import PackedFile, Record, Writer
from baton.engine.footprint import is_worth_sharing
from baton.engine.runner import Commit, Interrupt
from baton.errors import BatonError
from baton.models.tensors.inventory import names_in
from baton.models.tensors.weights import Weights, fingerprint
from baton.worker import resources
from baton.worker.cores import Cores

_TOWERS_PER_MODEL = 8  # the weight cache keeps a few models' files, and counts a tower's as this part of one


class CpuImageEncoder:
    """An `ImageEncoder` for the tower of `weights`. Its caller is the first of its threads."""

    def __init__(self, weights: Weights, config: EngineConfig, cores: Cores) -> None:
        tower = weights.model.architecture.tower
        assert tower
        self._tower = tower
        self._config = tower_config(tower, config)
        self._cores = cores
        self._identity = self._identity_of(weights)
        self._packed = self._pack(weights, self._identity)
        self._kept: CompiledTile | None = None
        self._helpers: list[SimpleQueue[StepCall | None]] = [SimpleQueue() for _ in range(1, cores.num_cores)]
        for thread, tiles in enumerate(self._helpers, 1):
            threading.Thread(target=help_with_steps, args=(tiles, thread), name="baton-tile", daemon=True).start()

    def encode(self, pixels: np.ndarray, interrupt: Interrupt | None = None) -> np.ndarray:
        self._check(pixels)
        height, width, _ = pixels.shape
        scratch_bytes = tower_scratch_bytes(self._tower, self._config, height * width // self._tower.patches.side**2)
        keeps_scratch = scratch_bytes <= MOST_KEPT_BYTES
        if not keeps_scratch and scratch_bytes > resources.memory().available:  # the system would kill the worker
            raise BatonError(f"the worker has too little free memory for an image of {width} by {height} pixels")
        interrupt = interrupt or Interrupt()
        cores = self._cores
        cores.set_busy(True)
        tile = self._take_compiled(pixels)
        self._packed.fill(tile, pixels, interrupt)
        taken = np.zeros((cores.num_cores, len(tile.phases)), np.int64)
        team = step.Team(taken, np.zeros(1, np.int64), cores.busy, cores.worker, cores.num_cores)
        work = partial(_work, tile, team, interrupt)
        for tiles in self._helpers:
            tiles.put(work)
        work(0)
        interrupt.check()  # a helper may then still write to the scratch, so the next tile must not have it
        if keeps_scratch:
            self._kept = tile
        return tile.features.copy()

    def stage_weights(self, weights: Weights) -> Commit:
        """Training often leaves the tower as it is, and then nothing is packed."""
        identity = self._identity_of(weights)
        packed = self._packed if identity == self._identity else self._pack(weights, identity)

        def commit() -> None:
            if packed is not self._packed:
                self._kept = None
            self._identity = identity
            self._packed = packed

        return commit

    def rest(self) -> None:
        self._cores.set_busy(False)

    def close(self) -> None:
        self._kept = None
        self.rest()
        for tiles in self._helpers:
            tiles.put(None)

    def _check(self, pixels: np.ndarray) -> None:
        """The kernels check no index."""
        side = self._tower.token_side
        is_picture = pixels.dtype == np.uint8 and pixels.ndim == 3 and pixels.shape[2] == 3 and pixels.size > 0
        if not is_picture or len(pixels) % side or pixels.shape[1] % side:
            raise ValueError(f"a tile has RGB bytes in squares of {side} pixels, not {pixels.shape} of {pixels.dtype}")

    def _take_compiled(self, pixels: np.ndarray) -> CompiledTile:
        """Take the phases and the scratch that the last tile has left, if they fit this one. Else compile others."""
        kept, self._kept = self._kept, None
        if kept and kept.shape == pixels.shape:
            return kept
        return self._packed.compile(pixels, self._cores.num_cores)

    def _identity_of(self, weights: Weights) -> tuple[object, ...]:
        """Return what tells the tower's tensors from those of any other checkpoint."""
        names = names_in(self._tower)
        weights.hash_only(names)
        digests = {name: digest for name, digest in weights.digests.items() if name in names}
        assert digests, "the weights are those of the last stage"
        return fingerprint(digests), {name: dtype for name, dtype in weights.dtypes().items() if name in names}

    def _pack(self, weights: Weights, identity: tuple[object, ...]) -> PackedTower:
        """Pack the tower, or map what another worker has packed."""
        config = self._config

        def packed(records: list[Record] | None = None, writer: Writer | None = None) -> PackedTower:
            packer = Packer(config, weights.model.architecture, records)
            if writer:
                packer.write_to(writer)
            tower = PackedTower(self._tower, TowerLoader(weights, packer))
            if writer:
                weights.check_unchanged()
            return tower

        num_bytes = tower_weight_bytes(self._tower, config, weights.float_dtype().name)
        if not is_worth_sharing(config, num_bytes):
            return packed()
        place = "tower", config.compute_dtype, weights.model.architecture.is_quantized
        file = PackedFile(weights.model.updates_folder, _TOWERS_PER_MODEL, place, self._tower, identity)
        return packed(shared_records(file, num_bytes, lambda writer: packed(writer=writer)))


def _work(tile: CompiledTile, team: step.Team, interrupt: Interrupt, thread: int) -> None:
    """`tile` keeps the program's memory for as long as any thread reads its table."""
    run_tile(tile.phases, step.ANY_ROWS, team, interrupt.flag, thread)
