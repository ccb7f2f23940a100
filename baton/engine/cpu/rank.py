"""One rank of the compiled model: its share of the KV pools, its threads and its socket.

The ranks of a stage are teams of threads in one process, so they exchange their sums through plain memory. On a machine
with several sockets, the ranks divide them. Linux then gives it that socket's memory for all that it writes.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

from baton.config import EngineConfig
from baton.engine.cpu.layout import block_shape
from baton.engine.cpu.loader import Loader
from baton.engine.cpu.memory import allocate
from baton.engine.cpu.model import PackedModel
from baton.engine.cpu.weight_cache import PackedFile, Record, Writer
from baton.engine.footprint import shares_weights, weight_bytes
from baton.errors import StartupError
from baton.models.caches import Cache
from baton.models.formats.dtypes import numpy_dtype
from baton.models.tensors.sharding import Shard, dtype_name
from baton.models.tensors.weights import Weights, fingerprint
from baton.worker import resources

logger = logging.getLogger(__name__)

StepCall = Callable[[int], None]  # works on a step as the thread with that number


class CpuRank:
    """Only its runner calls it. `pool_files` are open files to keep the pools in, for other processes to read."""

    def __init__(
        self,
        shard: Shard,
        config: EngineConfig,
        caches: tuple[Cache, ...],
        num_threads: int,
        pool_files: Sequence[int] = (),
    ) -> None:
        self.shard = shard
        self._config = config
        self._caches = caches
        self.pools = [
            allocate(
                (cache.num_blocks, *block_shape(cache, shard.degree)), numpy_dtype(dtype_name(cache, config)), file
            )
            for cache, file in zip(caches, pool_files or [-1] * len(caches), strict=True)
        ]
        sockets = resources.cores_by_socket() if shard.degree > 1 else []
        self._cores = set().union(*sockets[shard.of(len(sockets))]) if len(sockets) > 1 else None
        first = 0 if shard.rank else 1  # the runner's caller is the first thread of the first rank
        self._helpers: dict[int, SimpleQueue[StepCall | None]] = {
            thread: SimpleQueue() for thread in range(first, num_threads)
        }

    def start_threads(self) -> None:
        with self.on_own_socket():  # a thread inherits its cores
            for thread, steps in self._helpers.items():
                threading.Thread(target=help_with_steps, args=(steps, thread), name="baton-step", daemon=True).start()

    def begin(self, step: StepCall, num_threads: int) -> None:
        """Set its threads to work on a step."""
        for thread, steps in self._helpers.items():
            if thread < num_threads:
                steps.put(step)

    def close(self) -> None:
        for steps in self._helpers.values():
            steps.put(None)

    @contextmanager
    def on_own_socket(self) -> Iterator[None]:
        """Keep the calling thread on the rank's cores."""
        if self._cores is None:
            yield
            return
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self._cores)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)

    def pack(self, weights: Weights, earlier: PackedModel | None = None) -> PackedModel:
        """Pack the rank's share of the weights, or map what another worker has packed.

        The parts that an update has not changed stay those of the `earlier` model.
        """
        share = weights.changed_share if earlier else 1.0
        with self.on_own_socket():
            if shares_weights(weights.model.architecture, self._config, share):
                return self._shared(weights, earlier, share)
            return PackedModel(self._loader(weights), earlier)

    def _loader(self, weights: Weights, records: list[Record] | None = None) -> Loader:
        return Loader(weights, self._config, self.shard, self._caches, self.pools, records)

    def _shared(self, weights: Weights, earlier: PackedModel | None, share: float) -> PackedModel:
        def write(writer: Writer) -> None:
            loader = self._loader(weights)
            loader.packer.write_to(writer)
            PackedModel(loader, earlier)
            weights.check_unchanged()

        file = self._file_of(weights, weights.changed_names if earlier else None)
        whole = weight_bytes(weights.model.architecture, self._config, weights.float_dtype().name, weights.stage)
        num_bytes = int(whole * share) // self.shard.degree
        return PackedModel(self._loader(weights, shared_records(file, num_bytes, write)), earlier)

    def _file_of(self, weights: Weights, only_names: list[str] | None) -> PackedFile:
        """A partial update's file has only the parts that hold one of `only_names`."""
        config = self._config
        weights.hash_all()
        model = weights.model.architecture, fingerprint(weights.digests), weights.dtypes(), only_names
        options = config.quantization, config.compute_dtype, config.squeeze_weights
        num_ranks = self.shard.degree * weights.stage.count
        return PackedFile(weights.model.updates_folder, num_ranks, (weights.stage, self.shard, options), model)


def shared_records(file: PackedFile, num_bytes: int, write: Callable[[Writer], object]) -> list[Record] | None:
    """Map the file, and `write` it first if no worker has. Return None if this worker must pack a copy of its own."""
    try:
        return file.read_or_write(num_bytes, write)
    except OSError as error:
        logger.warning("cannot keep the packed weights in %s, so this worker has its own: %s", file.path.parent, error)
    # The pools were sized for one copy on a machine, so there may be no room for another.
    if num_bytes > (free := resources.memory().available):
        raise StartupError(
            f"packing the weights needs {num_bytes / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free"
        )
    return None


def help_with_steps(steps: SimpleQueue[StepCall | None], thread: int) -> None:
    while step := steps.get():
        step(thread)
        del step  # or a waiting thread would keep the weights that an update has replaced
