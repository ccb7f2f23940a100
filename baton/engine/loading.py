"""Build a worker's backend: size its pool, load its weights and compile its kernels.

A CPU worker with one rank runs the compiled model, and never imports torch. Every other runs the torch-level model.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
from filelock import FileLock

from baton.config import EngineConfig, Role
from baton.engine.backend import NativeBackend
from baton.engine.core.engine import Engine
from baton.engine.cpu.kernels.jit import CACHE_FOLDER
from baton.engine.cpu.routines import CpuRoutines
from baton.engine.cpu.runner import CpuRunner, block_bytes
from baton.engine.devices import choose_device
from baton.engine.kv.cpu import CpuMover
from baton.engine.kv.shared_pool import SharedPool
from baton.engine.parts import Parts
from baton.engine.runner import Chunk, Runner
from baton.engine.sampling.routines import Edits, Routines, Strategy
from baton.engine.sampling.sampler import Sampler
from baton.engine.speculation.drafters import Drafter, ModelDrafter, NgramDrafter
from baton.errors import StartupError
from baton.models.description import ModelDescription, Progress
from baton.models.sharding import check_degree, rank_block_bytes
from baton.models.weights import Weights
from baton.worker import resources
from baton.worker.cores import BusyFlag, Cores


def size_pool(
    config: EngineConfig, model: ModelDescription, draft: ModelDescription | None = None, num_workers: int = 1
) -> EngineConfig:
    """Settle the device, `kv_blocks` and `max_model_len`, for one of `num_workers` that share its memory."""
    config = _settle(config, model, draft)
    positions = model.architecture.max_positions
    if config.max_model_len and positions and config.max_model_len > positions:
        raise StartupError(f"--max-model-len is {config.max_model_len}, but the model has {positions} positions")
    if config.device == "cuda":
        from baton.engine import torch_loading

        affordable = torch_loading.blocks_that_fit(config, model, draft, num_workers)
        share = "free-gpu-memory"
    else:
        affordable = _blocks_that_fit(config, model, draft, num_workers)
        share = "kv-memory"
    longest = config.max_model_len or positions
    if longest:  # more than a full batch can use would only be cache
        affordable = min(affordable, config.max_batch_size * config.blocks_for(longest))
    kv_blocks = config.kv_blocks or affordable
    fits = kv_blocks * config.block_size
    if fits < (config.max_model_len or 2):
        raise StartupError(
            f"a KV pool holds {fits} tokens, which is too few: "
            f"lower --max-model-len, or raise --kv-blocks or --{share}-fraction"
        )
    return replace(
        config,
        kv_blocks=kv_blocks,
        max_model_len=min(longest or fits, fits),
        kv_memory_fraction=EngineConfig.kv_memory_fraction,  # they have done their work
        free_gpu_memory_fraction=EngineConfig.free_gpu_memory_fraction,
    )


def check_update() -> None:
    """This backend's weights can be replaced."""


def load_backend(
    role: Role,
    model: ModelDescription,
    config: EngineConfig,
    draft: ModelDescription | None = None,
    busy_flag: BusyFlag | None = None,
    progress: Progress = lambda *_: None,
) -> NativeBackend:
    sized = config.kv_blocks and config.max_model_len
    config = _settle(config, model, draft) if sized else size_pool(config, model, draft)
    if _is_compiled(config):
        parts = _load_compiled(role, model, config, draft, busy_flag, progress)
    else:
        from baton.engine import torch_loading

        load = torch_loading.load_on_gpus if config.device == "cuda" else torch_loading.load_on_cpu_ranks
        parts = load(model, config, draft, progress)

    with ExitStack() as on_failure:
        runners = [runner for runner in (parts.runner, parts.draft_runner) if runner]
        for runner in runners:
            on_failure.callback(runner.close)
        _compile(runners, parts.routines, progress)
        drafter: Drafter | None = None  # a context worker has one too, because its role can change
        if config.speculation == "ngram":
            drafter = NgramDrafter()
        elif parts.draft_runner:
            drafter = ModelDrafter(parts.draft_runner, Sampler(parts.routines), config.draft_acceptance == "rejection")
        engine = Engine(parts.runner, Sampler(parts.routines), drafter, config)
        if parts.on_loss:
            parts.on_loss(engine.crash)
        backend = NativeBackend(model, config, engine, parts.mover)
        on_failure.pop_all()
    return backend


def _settle(config: EngineConfig, model: ModelDescription, draft: ModelDescription | None) -> EngineConfig:
    config = choose_device(config)
    architecture = model.architecture
    check_degree(architecture, config.tensor_parallel_size)
    if draft and (size := draft.architecture.vocab_size) != architecture.vocab_size:
        raise StartupError(f"the draft model has {size} tokens, but the model has {architecture.vocab_size}")
    if config.device == "cuda" and config.compute_dtype == "auto":  # it stays, so new weights take the same memory
        return replace(config, compute_dtype="float16" if Weights(model, lambda *_: None).is_float16() else "bfloat16")
    return config


def _is_compiled(config: EngineConfig) -> bool:
    return config.device != "cuda" and config.tensor_parallel_size == 1


def _block_bytes(config: EngineConfig, model: ModelDescription) -> int:
    if _is_compiled(config):
        return block_bytes(model.architecture, config)
    return config.tensor_parallel_size * rank_block_bytes(model.architecture, config, config.tensor_parallel_size)


def _blocks_that_fit(
    config: EngineConfig, model: ModelDescription, draft: ModelDescription | None, num_workers: int
) -> int:
    all_bytes = num_workers * sum(_block_bytes(config, each) for each in (model, draft) if each)
    memory = resources.memory()
    if config.kv_blocks and config.kv_blocks * all_bytes > memory.total:
        raise StartupError(
            f"--kv-blocks {config.kv_blocks} needs more than the {memory.total / 1e9:.1f} GB that there are"
        )
    return int(config.kv_memory_fraction * memory.available / all_bytes)


def _load_compiled(
    role: Role,
    model: ModelDescription,
    config: EngineConfig,
    draft: ModelDescription | None,
    busy_flag: BusyFlag | None,
    progress: Progress,
) -> Parts:
    cores = Cores(config.threads) if config.threads else Cores(resources.available_cores(), busy_flag)
    pool = None
    # A memory file seldom gets huge pages, which decoding gains from.
    if role == "context" and config.kv_transport == "auto" and SharedPool.available:
        assert config.kv_blocks
        pool = SharedPool(config.kv_blocks * _block_bytes(config, model))
    runner = CpuRunner(model.architecture, Weights(model, progress), config, cores, pool.file if pool else -1)
    drafting = CpuRunner(draft.architecture, Weights(draft, progress), config, cores) if draft else None
    return Parts(runner, drafting, CpuRoutines(model.architecture.vocab_size), CpuMover(runner, config, pool))


def _compile(runners: list[Runner], routines: Routines, progress: Progress) -> None:
    """Run every kernel once, so that no request waits for the compiler."""
    logits = runners[0].new_rows(1)
    logits[:] = 0
    routines.reserve(1)
    bias = np.zeros(1, np.int64), np.zeros(1, np.float32)
    calls: list[Callable[[], object]] = [
        *(partial(runner.forward, [Chunk([0], 0, [0], 1)]) for runner in runners),
        partial(routines.load, logits, [0], [0]),
        partial(routines.edit, 0, Edits(bias, (1.0, 0.0, 0.0), (bias[0], bias[0]), [bias[0]], b"\xff")),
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
