"""Build a worker's backend: size its pool, load its weights and compile its kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
from filelock import FileLock

from baton.config import EngineConfig, Role
from baton.engine.cores import Cores, Seat, available_cores
from baton.engine.engine import Engine
from baton.engine.kernels.cpu.jit import CACHE_FOLDER
from baton.engine.models.cpu import CpuRunner, block_bytes
from baton.engine.models.runner import Chunk
from baton.engine.models.weights import Weights
from baton.engine.native import NativeBackend
from baton.engine.sampling.cpu import CpuRoutines
from baton.engine.sampling.routines import Edits, Strategy
from baton.engine.sampling.sampler import Sampler
from baton.engine.shared_pool import SharedPool
from baton.engine.speculation.drafters import Drafter, ModelDrafter, NgramDrafter
from baton.engine.transfer import HostMover
from baton.errors import StartupError
from baton.hub import describe as describe
from baton.model import ModelDescription, Progress


def size_pool(
    config: EngineConfig, model: ModelDescription, draft: ModelDescription | None = None, num_workers: int = 1
) -> EngineConfig:
    """Fill in `kv_blocks` and `max_model_len`, for one of `num_workers` that share this machine's memory."""
    positions = model.architecture.max_positions
    if config.max_model_len and positions and config.max_model_len > positions:
        raise StartupError(f"--max-model-len is {config.max_model_len}, but the model has {positions} positions")
    longest, kv_blocks = config.max_model_len or positions, config.kv_blocks
    each_bytes = sum(block_bytes(each.architecture, config) for each in (model, draft) if each)
    memory = psutil.virtual_memory()
    if kv_blocks is None:
        kv_blocks = int(config.kv_memory_fraction * memory.available / num_workers / each_bytes)
        if longest:  # more than a full batch can use would only be cache
            kv_blocks = min(kv_blocks, config.max_batch_size * config.blocks_for(longest))
    elif kv_blocks * each_bytes * num_workers > memory.total:
        raise StartupError(f"--kv-blocks {kv_blocks} needs more than this machine's {memory.total / 1e9:.1f} GB")
    fits = kv_blocks * config.block_size
    if fits < (config.max_model_len or 2):
        raise StartupError(
            f"a KV pool holds {fits} tokens, which is too few: "
            "lower --max-model-len, or raise --kv-blocks or --kv-memory-fraction"
        )
    sized = replace(config, kv_memory_fraction=EngineConfig.kv_memory_fraction)  # it has done its work
    return replace(sized, kv_blocks=kv_blocks, max_model_len=min(longest or fits, fits))


def load_backend(
    role: Role,
    model: ModelDescription,
    config: EngineConfig,
    draft: ModelDescription | None = None,
    seat: Seat | None = None,
    progress: Progress = lambda *_: None,
) -> NativeBackend:
    if not (config.kv_blocks and config.max_model_len):
        config = size_pool(config, model, draft)
    assert config.kv_blocks
    architecture = model.architecture
    cores = Cores(config.threads) if config.threads else Cores(available_cores(), seat)
    pool = None
    if role == "context" and config.kv_transport == "auto" and SharedPool.available:
        pool = SharedPool(config.kv_blocks * block_bytes(architecture, config))
    runner = CpuRunner(architecture, Weights(model, progress), config, cores, pool.file if pool else -1)
    runners, routines = [runner], CpuRoutines(architecture.vocab_size)

    drafter: Drafter | None = None  # a context worker has one too, because its role can change
    if config.speculation == "ngram":
        drafter = NgramDrafter()
    elif draft:
        if (size := draft.architecture.vocab_size) != architecture.vocab_size:
            raise StartupError(f"the draft model has {size} tokens, but the model has {architecture.vocab_size}")
        runners.append(CpuRunner(draft.architecture, Weights(draft, progress), config, cores))
        drafter = ModelDrafter(runners[-1], Sampler(routines), config.draft_acceptance == "rejection")
    _compile(runners, routines, progress)
    return NativeBackend(
        model, config, Engine(runner, Sampler(routines), drafter, config), HostMover(runner, config, pool)
    )


def _compile(runners: list[CpuRunner], routines: CpuRoutines, progress: Progress) -> None:
    """Run every kernel once, so that no request waits for the compiler."""
    logits = np.zeros_like(runners[0].new_rows(1))
    calls: list[Callable[[], object]] = [
        *(partial(runner.forward, [Chunk([0], 0, [0], 1)]) for runner in runners),
        partial(routines.load, logits, [0], [0]),
        partial(routines.edit, 0, Edits(None, (1.0, 0.0, 0.0), [0], 0, [], b"\xff")),
        partial(routines.draw, Strategy.GREEDY, [0], []),
        partial(routines.draw, Strategy.TEMPERATURE, [0], [(1, 0, 0, 1, 0)]),
        partial(routines.log_softmax, [0]),
        partial(routines.top, [0], 1),
    ]
    CACHE_FOLDER.mkdir(parents=True, exist_ok=True)
    progress("compiling kernels", 0, len(calls))
    with FileLock(CACHE_FOLDER / "lock"):  # one worker compiles, and the others load what it wrote
        for done, call in enumerate(calls, 1):
            call()
            progress("compiling kernels", done, len(calls))
    runners[0].rest()
