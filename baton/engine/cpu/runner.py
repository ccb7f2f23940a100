"""The compiled CPU model: its KV pool, its buffers and the threads of a step."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from baton.config import EngineConfig
from baton.engine.cpu import weight_cache
from baton.engine.cpu.adapters import PackedAdapter
from baton.engine.cpu.kernels import step
from baton.engine.cpu.kernels.attention import PAGE, PAGES_AHEAD
from baton.engine.cpu.kernels.base.threads import fair_share
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.layout import block_shape
from baton.engine.cpu.loader import Loader
from baton.engine.cpu.memory import allocate, round_up
from baton.engine.cpu.mixers import span_tokens
from baton.engine.cpu.model import PackedModel
from baton.engine.cpu.packing import rounding_format
from baton.engine.cpu.program import Program
from baton.engine.footprint import shares_weights, weight_bytes
from baton.engine.runner import Chunk, Commit, Fence, slot_copies
from baton.errors import StartupError
from baton.models.adapters import Adapter
from baton.models.architecture import Architecture
from baton.models.caches import NO_BLOCK, Cache
from baton.models.description import ModelDescription
from baton.models.formats.dtypes import numpy_dtype
from baton.models.tensors.sharding import dtype_name
from baton.models.tensors.weights import Weights, fingerprint
from baton.worker import resources
from baton.worker.cores import Cores

logger = logging.getLogger(__name__)

_WARM_BYTES = 256 * 2**20
_ROOM_FOR_OWN_COPY = 16  # times an update's size, in free memory
_NO_ROWS = np.zeros(0, np.int64)
_NO_COPIES = np.zeros((1, 0, 4), np.int64)


class CpuRunner:
    """`pool_files` are open files to keep the caches' pools in, for other processes to read."""

    kv_layout = "cpu-pages"

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        config: EngineConfig,
        cores: Cores,
        caches: tuple[Cache, ...],
        pool_files: Sequence[int] = (),
    ) -> None:
        self.caches = caches
        self.pools = [
            allocate((cache.num_blocks, *block_shape(cache)), numpy_dtype(dtype_name(cache, config)), file)
            for cache, file in zip(caches, pool_files or [-1] * len(caches), strict=True)
        ]
        self._pages_per_block = [1 if cache.layers[0].kept.is_state else cache.span // PAGE for cache in caches]
        self._config = config
        self.weights = weights
        self._model = _packed(model, weights, config, self._loader_of(weights))
        self._adapters: dict[str, PackedAdapter] = {}
        self._vocab_size = model.head.features
        self._cores = cores
        self._span_tokens = span_tokens(model)
        self._least_rows = config.token_budget
        self._compiled: _Compiled | None = None  # the first step compiles it
        self._helpers: list[SimpleQueue[tuple[Any, ...]]] = [SimpleQueue() for _ in range(1, cores.num_cores)]
        for steps in self._helpers:
            threading.Thread(target=_help, args=(steps,), name="baton-step", daemon=True).start()
        self._run_step: Any = None
        self._num_warm = [0] * len(caches)

    @property
    def fingerprint(self) -> str:
        rounding = rounding_format(self._config)
        return f"{fingerprint(self.weights.digests)}/{type(rounding).__name__.lower() if rounding else 'float32'}"

    def forward(self, chunks: list[Chunk], drawn: Sequence[np.ndarray] = ()) -> np.ndarray:
        if drawn:
            ids = np.concatenate(drawn).tolist()
            chunks = [each if each.draw is None else each._replace(token_ids=[ids[each.draw]]) for each in chunks]
        token_ids, batch = self._arrange(chunks)
        self._embed(token_ids)
        return self._run(batch)

    def predict(self, chunks: list[Chunk], states: np.ndarray, are_taps: bool) -> tuple[np.ndarray, np.ndarray]:
        fusion = self._model.fusion
        assert fusion
        token_ids, batch = self._arrange(chunks)
        self._embed(token_ids)
        is_output = np.array([at < each.num_outputs for each in chunks for at in reversed(range(len(each.token_ids)))])
        fusion.fill(np.concatenate([states[is_output], states[~is_output]]), are_taps)
        batch.counts[step.TAPPED_ROWS] = len(token_ids) * are_taps
        logits = self._run(batch)
        return logits, fusion.outputs(len(logits))

    def read_taps(self, cache: int, blocks: list[int], slots: list[int]) -> np.ndarray:
        pool = self.pools[cache]
        size = self.caches[cache].layers[0].kept.shape[1]
        pages, places = np.divmod(slots, PAGE)
        taps: np.ndarray = pool.reshape(*pool.shape[:3], PAGE, -1)[blocks, pages, :, places, :size]
        return taps.astype(np.float32).reshape(len(slots), -1)

    def stage_weights(self, model: ModelDescription) -> Commit | None:
        """Other workers may map the old weights, so the new ones get memory of their own. Large ones are shared too."""
        weights = self.weights.updated(model)
        loader = self._loader_of(weights)
        free = resources.memory().available
        whole = weight_bytes(model.architecture, self._config, weights.float_dtype().name)
        if weights.changed_bytes * _ROOM_FOR_OWN_COPY < free:
            packed = PackedModel(loader(), self._model)
            weights.hash_all()
        elif shares_weights(model.architecture, self._config) and 2 * whole < free:  # as it is packed, and its file
            packed = _packed(model.architecture, weights, self._config, loader)
        else:
            return None
        compiled = self._compile(packed, self._compiled.program.num_rows if self._compiled else self._least_rows)

        def commit() -> None:
            self.weights = weights
            self._model = packed
            self._compiled = compiled

        return commit

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> Commit:
        compiled = self._compiled or self._compile(self._model, self._least_rows)
        packed = PackedAdapter(Adapter(self.weights.model.architecture, files), compiled.program.sites)
        return partial(self._adapters.__setitem__, digest, packed)

    def drop_adapter(self, digest: str) -> None:
        del self._adapters[digest]

    def _loader_of(self, weights: Weights) -> Callable[..., Loader]:
        return partial(Loader, weights.model.architecture, weights, self._config, self.caches, self.pools)

    def _embed(self, token_ids: list[int]) -> None:
        if self._compiled is None or len(token_ids) > self._compiled.program.num_rows:
            self._compiled = self._compile(self._model, max(2 * len(token_ids), self._least_rows))
        rows = self._compiled.embedded[: len(token_ids)]
        size = self._model.embedding.shape[1]
        rows[:, :size] = self._model.embedding[token_ids]
        rows[:, :size] *= self._model.embedding_scale
        rows[:, size:] = 0  # a NaN may have passed through the padding

    def _run(self, batch: step.StepRows) -> np.ndarray:
        assert self._compiled
        program, phases, _, logits = self._compiled
        counts = np.zeros(program.num_counts, np.int64)  # the program's own counts follow the step's
        counts[: len(batch.counts)] = batch.counts
        batch = batch._replace(counts=counts)

        cores = self._cores
        num_threads = cores.num_cores
        if cores.are_shared:
            cores.set_busy(True)
            num_threads = fair_share(cores.busy, cores.worker, cores.num_cores)
        taken = np.zeros((num_threads, len(phases)), np.int64)
        team = step.Team(taken, np.zeros(1, np.int64), cores.busy, cores.worker, cores.num_cores)
        shared = (phases, program.used, batch, team)
        if self._run_step is None:  # the types never change, and looking them up takes longer than the call
            self._run_step = step.run_step.compile(tuple(map(step.run_step.typeof_pyval, (*shared, 0))))
        for thread in range(1, num_threads):
            self._helpers[thread - 1].put((self._run_step, *shared, thread))
        self._run_step(*shared, 0)
        return logits[: batch.counts[step.OUTPUT_ROWS]]

    def fence(self) -> Fence:
        return lambda: None

    def rest(self) -> None:
        if self._cores.are_shared:
            self._cores.set_busy(False)

    def close(self) -> None:
        for steps in self._helpers:
            steps.put(())

    def warm(self, first_unused: list[int]) -> bool:
        """The first write to a page is slow, above all in a virtual machine, and would lengthen a handoff or a step."""
        for index, pool in enumerate(self.pools):
            block_id = max(self._num_warm[index], first_unused[index])
            if block_id < min(first_unused[index] + _WARM_BYTES // pool[0].nbytes, len(pool)):
                pool[block_id] = 0
                self._num_warm[index] = block_id + 1
                return True
        return False

    def copy_block(self, cache: int, source: int, target: int) -> None:
        self.pools[cache][target] = self.pools[cache][source]

    def new_rows(self, num_rows: int) -> np.ndarray:
        return np.empty((num_rows, round_up(self._vocab_size, GROUP)), np.float32)

    def to_host(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, : self._vocab_size].copy()

    def _arrange(self, chunks: list[Chunk]) -> tuple[list[int], step.StepRows]:
        """One row for each token: first all that need logits, then the others."""
        token_ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []  # each row's chunk
        spans: list[tuple[int, int]] = []
        runs = [[chunk.num_drafts] for chunk in chunks]
        counts = []
        for outputs in (True, False):
            for index, (tokens, start, _, num_outputs, *_) in enumerate(chunks):
                split = len(tokens) - num_outputs
                first, stop = (split, len(tokens)) if outputs else (0, split)
                for at in range(first, stop, self._span_tokens):
                    spans.append((len(token_ids) + at - first, min(self._span_tokens, stop - at)))
                runs[index][:0] = len(token_ids), stop - first
                token_ids += tokens[first:stop]
                positions += range(start + first, start + stop)
                owners += [index] * (stop - first)
            counts.append((len(token_ids), len(spans)))
        pages, firsts = self._pages(chunks)
        tables = np.array([[each[owner] for owner in owners] for each in firsts])
        (num_output_rows, num_output_spans), (num_rows, num_spans) = counts
        copies = self._copies(chunks)
        adapters, adapted = self._adapted(chunks, owners)
        sizes = num_rows, num_output_rows, num_spans, num_output_spans, len(chunks), copies.shape[1], 0, len(adapted), 1
        return token_ids, step.StepRows(
            np.array(positions),
            tables,
            pages,
            np.array(spans),
            np.array(runs),
            copies,
            adapters,
            adapted,
            np.array(sizes),
        )

    def _adapted(self, chunks: list[Chunk], owners: list[int]) -> tuple[np.ndarray, np.ndarray]:
        if not any(chunk.adapter for chunk in chunks):
            return _NO_ROWS, _NO_ROWS
        adapters = np.array([self._adapters[chunk.adapter].address if chunk.adapter else 0 for chunk in chunks])[owners]
        return adapters, np.argsort(adapters, kind="stable")[np.count_nonzero(adapters == 0) :]

    def _copies(self, chunks: list[Chunk]) -> np.ndarray:
        """`slot_copies` by pages. Only caches whose blocks have one size have trees, so each has equally many."""
        if all(chunk.parent is None for chunk in chunks):
            return _NO_COPIES
        span = self.caches[0].span
        per_block = span // PAGE
        return np.array(
            [
                [
                    (source * per_block + page, target * per_block + page, max(first - at, 0), min(stop - at, PAGE))
                    for source, target, first, stop in slot_copies(chunks, index, span)
                    for page, at in enumerate(range(0, stop, PAGE))
                    if first < at + PAGE
                ]
                for index in range(len(self.caches))
            ],
            np.int64,
        ).reshape(len(self.caches), -1, 4)

    def _pages(self, chunks: list[Chunk]) -> tuple[np.ndarray, list[list[int]]]:
        """All tables as pages, and by cache and chunk where each starts. A block of state is one page."""
        pages: list[np.ndarray] = []
        firsts = []
        for index, cache in enumerate(self.caches):
            per_block = self._pages_per_block[index]
            tables = [chunk.tables[index] for chunk in chunks]
            firsts.append(list(accumulate((len(table) * per_block for table in tables), initial=sum(map(len, pages)))))
            blocks = np.fromiter(chain(*tables, [0] * PAGES_AHEAD), np.int64)
            if cache.policy.gives_blocks_back:  # attention reads whole panels, and drops what lies before a window
                blocks[blocks == NO_BLOCK] = 0
            pages.append((blocks[:, None] * per_block + np.arange(per_block)).ravel() if per_block > 1 else blocks)
        return np.concatenate(pages), firsts

    def _compile(self, model: PackedModel, num_rows: int) -> "_Compiled":
        max_rank = self._config.max_lora_rank * self._config.enable_lora
        program, embedded, logits = model.program(num_rows, self._cores.num_cores, max_rank)
        return _Compiled(program, program.compile(), embedded, logits)


class _Compiled(NamedTuple):
    program: Program
    phases: np.ndarray
    embedded: np.ndarray
    logits: np.ndarray


def _packed(model: Architecture, weights: Weights, config: EngineConfig, loader: Callable[..., Loader]) -> PackedModel:
    if not shares_weights(model, config):
        return PackedModel(loader())
    weights.hash_all()
    options = config.quantization, config.compute_dtype, config.squeeze_weights
    path = weight_cache.path_of(
        weights.model.scratch_folder, model, fingerprint(weights.digests), weights.dtypes(), options
    )
    if (records := weight_cache.read(path)) is not None:
        return PackedModel(loader(records))
    own = None
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # one worker packs, and the others map what it wrote
            if (records := weight_cache.read(path)) is None:
                own = _own_copy(model, config, loader)
                weights.check_unchanged()
                weight_cache.write(path, own.records)
    except OSError as error:
        logger.warning("cannot keep the packed weights in %s, so this worker has its own: %s", path.parent, error)
        return own or _own_copy(model, config, loader)
    del own
    return PackedModel(loader(records or weight_cache.read(path)))


def _own_copy(model: Architecture, config: EngineConfig, loader: Callable[..., Loader]) -> PackedModel:
    """The pools were sized for one copy on a machine, so there may be no room for another."""
    if (needed := weight_bytes(model, config)) > (free := resources.memory().available):
        raise StartupError(
            f"packing the weights needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free"
        )
    return PackedModel(loader())


def _help(steps: SimpleQueue[tuple[Any, ...]]) -> None:
    for run_step, *arguments in iter(steps.get, ()):
        run_step(*arguments)
