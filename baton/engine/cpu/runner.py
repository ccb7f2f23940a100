"""The runner of the compiled CPU model. It gives each step to the threads of all its ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.adapters import PackedAdapter
from baton.engine.cpu.kernels import step
from baton.engine.cpu.kernels.base.threads import fair_share
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.mixers.attention import PAGE
from baton.engine.cpu.memory import round_up
from baton.engine.cpu.model import Compiled, PackedModel
from baton.engine.cpu.packing import rounding_format
from baton.engine.cpu.parts.images import ImageFiller
from baton.engine.cpu.parts.mixers.base import span_tokens
from baton.engine.cpu.program import Exchange
from baton.engine.cpu.rank import CpuRank, StepCall
from baton.engine.cpu.rows import RowArranger
from baton.engine.footprint import cpu_weight_bytes, shares_weights
from baton.engine.runner import Chunk, Commit, Fence
from baton.models.adapters import Adapter
from baton.models.caches import Cache
from baton.models.description import ModelDescription
from baton.models.tensors.sharding import Shard
from baton.models.tensors.weights import Weights, fingerprint
from baton.worker import resources
from baton.worker.cores import Cores

_WARM_BYTES = 256 * 2**20
_ROOM_FOR_OWN_COPY = 16  # times an update's size, in free memory


class CpuRunner:
    """Runs the stage of `weights`, whose `caches` these are. Each of its `degree` ranks has `cores`.

    `pool_files` are open files to keep a lone rank's pools in, for other processes to read.
    """

    kv_layout = "cpu-pages"

    def __init__(
        self,
        weights: Weights,
        config: EngineConfig,
        cores: Cores,
        caches: tuple[Cache, ...],
        degree: int = 1,
        pool_files: Sequence[int] = (),
    ) -> None:
        self.caches = caches
        self.weights = weights
        self._config = config
        self._cores = cores
        self._architecture = weights.model.architecture
        self._arranger = RowArranger(caches, span_tokens(self._architecture))
        self._images = ImageFiller(self._architecture, weights.stage) if self._architecture.tower else None
        self.ranks = [
            CpuRank(Shard(rank, degree), config, caches, cores.num_cores, pool_files) for rank in range(degree)
        ]
        self.num_ranks = len(self.ranks)
        # The next three have an entry for each rank.
        self._models = [rank.pack(weights) for rank in self.ranks]
        self._compiled: list[Compiled] = []  # the first step compiles them
        self._adapters: list[dict[str, PackedAdapter]] = [{} for _ in self.ranks]
        self._dropped: Sequence[PackedAdapter | None] = []  # each rank's latest, for the next adapter to overwrite
        self._run_step: Any = None
        self._num_warm = [0] * len(caches)
        for rank in self.ranks:
            rank.start_threads()

    @property
    def digests(self) -> dict[str, bytes]:
        return self.weights.digests

    @property
    def fingerprint(self) -> str:
        rounding = rounding_format(self._config, self._architecture)
        arithmetic = type(rounding).__name__.lower() if rounding else self._config.compute_dtype
        return f"{fingerprint(self.digests)}/{arithmetic}"

    def forward(self, chunks: list[Chunk], drawn: Sequence[np.ndarray] = ()) -> np.ndarray:
        if drawn:
            ids = np.concatenate(drawn).tolist()
            chunks = [each if each.draw is None else each._replace(token_ids=[ids[each.draw]]) for each in chunks]
        return self.forward_stage(chunks, None)

    def forward_stage(self, chunks: list[Chunk], hidden: np.ndarray | None) -> np.ndarray:
        return self._run(self._prepare(chunks, hidden))

    def predict(self, chunks: list[Chunk], states: np.ndarray, are_taps: bool) -> tuple[np.ndarray, np.ndarray]:
        fusion = self._models[0].fusion
        assert fusion
        (batch,) = self._prepare(chunks, None)
        is_output = np.array([at < each.num_outputs for each in chunks for at in reversed(range(len(each.token_ids)))])
        fusion.fill(np.concatenate([states[is_output], states[~is_output]]), are_taps)
        batch.counts[step.TAPPED_ROWS] = len(states) * are_taps
        logits = self._run([batch])
        return logits, fusion.outputs(len(logits))

    def read_taps(self, cache: int, blocks: list[int], slots: list[int]) -> np.ndarray:
        pool = self.ranks[0].pools[cache]
        size = self.caches[cache].layers[0].kept.shape[1]
        pages, places = np.divmod(slots, PAGE)
        taps: np.ndarray = pool.reshape(*pool.shape[:3], PAGE, -1)[blocks, pages, :, places, :size]
        return taps.astype(np.float32).reshape(len(slots), -1)

    taps_on_host = read_taps

    def stage_weights(self, model: ModelDescription) -> Commit | None:
        """Pack the new weights beside the old ones, which steps and other workers still read.

        The image encoder packs its tower next, so there must be room for that too.
        """
        weights = self.weights.updated(model)
        free = resources.memory().available
        whole = cpu_weight_bytes(model.architecture, self._config, None, [weights.stage], [weights.float_dtype().name])
        has_room_for_own = weights.changed_bytes * _ROOM_FOR_OWN_COPY < free
        has_room_for_shared = shares_weights(model.architecture, self._config) and 2 * whole < free
        if not (has_room_for_own or has_room_for_shared):
            return None
        models = [rank.pack(weights, earlier) for rank, earlier in zip(self.ranks, self._models, strict=True)]
        weights.hash_all()
        compiled = self._compile(models, self._compiled[0].program.num_rows if self._compiled else 0)

        def commit() -> None:
            self.weights = weights
            self._models = models
            self._compiled = compiled

        return commit

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> Commit:
        adapter = Adapter.read(self._architecture, files)
        compiled = self._compiled or self._compile(self._models, 0)
        dropped = self._dropped or [None] * len(compiled)
        self._dropped = []
        packed = [PackedAdapter(adapter, each.program.sites, old) for each, old in zip(compiled, dropped, strict=True)]

        def commit() -> None:
            for adapters, own in zip(self._adapters, packed, strict=True):
                adapters[digest] = own

        return commit

    def drop_adapter(self, digest: str) -> None:
        self._dropped = [adapters.pop(digest) for adapters in self._adapters]

    def fence(self) -> Fence:
        return lambda: None

    def rest(self) -> None:
        if self._cores.are_shared:
            self._cores.set_busy(False)

    def close(self) -> None:
        for rank in self.ranks:
            rank.close()

    def warm(self, first_unused: list[int]) -> bool:
        """The first write to a page is slow, above all in a virtual machine, and would lengthen a handoff or a step."""
        for index, pool in enumerate(self.ranks[0].pools):
            block_id = max(self._num_warm[index], first_unused[index])
            if block_id < min(first_unused[index] + _WARM_BYTES // pool[0].nbytes, len(pool)):
                for rank in self.ranks:
                    with rank.on_own_socket():
                        rank.pools[index][block_id] = 0
                self._num_warm[index] = block_id + 1
                return True
        return False

    def copy_block(self, cache: int, source: int, target: int) -> None:
        for rank in self.ranks:
            rank.pools[cache][target] = rank.pools[cache][source]

    def new_rows(self, num_rows: int) -> np.ndarray:
        return np.empty((num_rows, round_up(self._architecture.head.features, GROUP)), np.float32)

    def to_host(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, : self._architecture.head.features].copy()

    def to_device(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def _compile(self, models: list[PackedModel], num_rows: int) -> list[Compiled]:
        config = self._config
        num_rows = max(num_rows, config.token_budget)
        max_lora_rank = config.max_lora_rank * config.enable_lora
        exchange = Exchange(len(models))
        return [model.compile(num_rows, self._cores.num_cores, max_lora_rank, exchange) for model in models]

    def _prepare(self, chunks: list[Chunk], hidden: np.ndarray | None) -> list[step.StepRows]:
        """Fill in every rank's residual stream, and return each one's rows."""
        token_ids, batch = self._arranger.arrange(chunks, self._adapters[0])
        if not self._compiled or len(token_ids) > self._compiled[0].program.num_rows:
            self._compiled = self._compile(self._models, 2 * len(token_ids))
        rows = self._compiled[0].hidden[: len(token_ids)]
        if hidden is None:
            for model in self._models:
                model.embed(token_ids, rows)
            size = self._architecture.hidden_size
            rows[:, :size] *= self._architecture.embedding_scale
            rows[:, size:] = 0  # a NaN may have passed through the padding
            if self._architecture.merge:
                streams = rows.reshape(len(rows), self._architecture.num_streams, -1)
                streams[:, 1:] = streams[:, :1]
        else:
            rows[:] = hidden
        for compiled in self._compiled:
            compiled.program.fill_token_ids(token_ids)
        if self._images:
            self._images.fill(chunks, [compiled.program for compiled in self._compiled], batch, rows)
        batches = [batch]
        for compiled, adapters in zip(self._compiled[1:], self._adapters[1:], strict=True):
            compiled.hidden[: len(rows)] = rows
            own = self._arranger.arrange(chunks, adapters)[1] if len(batch.adapted) else batch
            own.counts[step.IMAGE_ROWS] = batch.counts[step.IMAGE_ROWS]
            batches.append(own)
        return batches

    def _run(self, batches: list[step.StepRows]) -> np.ndarray:
        cores = self._cores
        num_threads = cores.num_cores
        if cores.are_shared:
            cores.set_busy(True)
            num_threads = fair_share(cores.busy, cores.worker, cores.num_cores)
        # No rank starts before all can, since one that had started would wait for the others for ever.
        calls = [self._call(*each, num_threads) for each in zip(self._compiled, batches, strict=True)]
        for rank, call in zip(self.ranks, calls, strict=True):
            rank.begin(call, num_threads)
        with self.ranks[0].on_own_socket():
            calls[0](0)
        _, _, hidden, logits = self._compiled[0]
        counts = batches[0].counts
        return hidden[: counts[step.ROWS]] if logits is None else logits[: counts[step.OUTPUT_ROWS]]

    def _call(self, compiled: Compiled, batch: step.StepRows, num_threads: int) -> StepCall:
        program, phases, _, _ = compiled
        counts = np.zeros(program.num_counts, np.int64)  # the program's own counts follow the step's
        counts[: len(batch.counts)] = batch.counts
        cores = self._cores
        taken = np.zeros((num_threads, len(phases)), np.int64)
        team = step.Team(taken, np.zeros(1, np.int64), cores.busy, cores.worker, cores.num_cores)
        shared = (phases, program.used, batch._replace(counts=counts), team)
        if self._run_step is None:  # the types never change, and looking them up takes longer than the call
            self._run_step = step.run_step.compile(tuple(map(step.run_step.typeof_pyval, (*shared, 0))))
        return partial(_work, self._run_step, compiled, shared)


def _work(run_step: Any, compiled: Compiled, shared: tuple[Any, ...], thread: int) -> None:
    """`compiled` keeps the program's memory for a thread that leaves the step's last meeting late."""
    run_step(*shared, thread)
