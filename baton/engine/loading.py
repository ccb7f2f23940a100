"""Build a worker's backend: size its pool, load its weights and compile its kernels.

A CPU worker with one rank runs the compiled model, and never imports torch. Every other runs the torch-level model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from filelock import FileLock

from baton.config import EngineConfig, Role
from baton.engine.arithmetic import arithmetic_of
from baton.engine.backend import NativeBackend
from baton.engine.core.engine import Engine
from baton.engine.cpu.kernels.base.jit import CACHE_FOLDER
from baton.engine.cpu.layout import block_bytes
from baton.engine.cpu.routines import CpuRoutines
from baton.engine.cpu.runner import CpuRunner
from baton.engine.devices import choose_device
from baton.engine.footprint import (
    check_memory_holds,
    check_options,
    cpu_weight_bytes,
    is_compiled,
    num_copies,
    pools_of,
    sized_for_pool,
)
from baton.engine.kv.cpu import CpuMover, SharedPool
from baton.engine.kv.tiers.stores import private_folder
from baton.engine.kv.traffic import Traffic
from baton.engine.kv.transfer import KvMover
from baton.engine.parts import DeviceParts
from baton.engine.runner import Chunk
from baton.engine.sampling.sampler import Sampler
from baton.engine.speculation.drafters import Drafter, NgramDrafter
from baton.engine.speculation.suffix import SuffixDrafter
from baton.engine.speculation.trained import HeadDrafter, ModelDrafter
from baton.errors import StartupError
from baton.models.caches import Cache, blocks_within, caches_of
from baton.models.description import ModelDescription, Progress
from baton.models.stages import Stage
from baton.models.tensors.sharding import rank_block_bytes
from baton.models.tensors.weights import Weights
from baton.worker import resources
from baton.worker.cores import BusyFlag, Cores


def size_pool(
    config: EngineConfig,
    model: ModelDescription,
    draft: ModelDescription | None = None,
    num_workers: int = 1,
    stages: Sequence[Stage] = (),
) -> EngineConfig:
    """Settle the device, `kv_blocks` and `max_model_len`, for one of `num_workers` that share its memory.

    `stages` are those of the worker that take this memory. By default, all do.
    """
    config = _settle(config, model, draft)
    positions = model.architecture.max_positions
    if config.max_model_len and positions and config.max_model_len > positions:
        raise StartupError(f"--max-model-len is {config.max_model_len}, but the model has {positions} positions")
    if config.kv_cache_dir:
        private_folder(config.kv_cache_dir)
    if config.device == "cuda":
        from baton.engine import torch_loading

        affordable = torch_loading.blocks_that_fit(config, model, draft, num_workers, stages)
    else:
        affordable = _blocks_that_fit(config, model, draft, num_workers, stages)
    return sized_for_pool(config, model.architecture, affordable, has_draft=draft is not None)


def check_update() -> None:
    """This backend's weights can be replaced."""


def load_backend(
    role: Role,
    model: ModelDescription,
    config: EngineConfig,
    draft: ModelDescription | None = None,
    busy_flag: BusyFlag | None = None,
    progress: Progress = lambda *_: None,
    host: str = "127.0.0.1",
) -> NativeBackend:
    sized = config.kv_blocks and config.max_model_len
    config = _settle(config, model, draft) if sized else size_pool(config, model, draft)
    if is_compiled(config):
        parts = _load_compiled(role, model, config, draft, busy_flag, progress)
    else:
        from baton.engine import torch_loading

        load = torch_loading.load_on_gpus if config.device == "cuda" else torch_loading.load_on_cpu_ranks
        parts = load(model, config, draft, progress)

    with ExitStack() as on_failure:
        for runner in filter(None, (parts.runner, parts.draft_runner)):
            on_failure.callback(runner.close)
        drafter = _drafter(parts, config, draft)  # a context worker has one too, because its role can change
        _compile(parts, drafter, progress)
        engine = Engine(parts.runner, Sampler(parts.routines), drafter, config)
        if parts.on_loss:
            parts.on_loss(engine.crash)
        traffic = Traffic(parts.runner, parts.movers, config, arithmetic_of(model, config, parts.runner), host)
        backend = NativeBackend(model, config, engine, traffic)
        on_failure.pop_all()
    return backend


def tune(describe: Callable[[], ModelDescription], config: EngineConfig) -> Iterator[str]:
    """The model is fetched only if there is a GPU."""
    if choose_device(config).device != "cuda":
        raise StartupError("there is nothing to tune on a CPU: `baton tune` needs a GPU")
    from baton.engine import torch_loading

    model = describe()
    return torch_loading.tune(model, _settle(config, model, None))


def _settle(config: EngineConfig, model: ModelDescription, draft: ModelDescription | None) -> EngineConfig:
    config = choose_device(config)
    architecture = model.architecture
    check_options(architecture, config)
    if draft:
        check_options(draft.architecture, config, is_draft=True)
    if draft and (size := draft.architecture.vocab_size) != architecture.vocab_size:
        raise StartupError(f"the draft model has {size} tokens, but the model has {architecture.vocab_size}")
    if config.device == "cuda" and config.compute_dtype == "auto":  # it stays, so new weights take the same memory
        takes_float16 = Weights(model).float_dtype() == "float16" and not architecture.overflows_float16
        return replace(config, compute_dtype="float16" if takes_float16 else "bfloat16")
    return config


def _pool_bytes(cache: Cache, config: EngineConfig) -> int:
    degree = config.tensor_parallel_size if cache.policy.is_divided_by_ranks else 1
    each = block_bytes(cache, config) if is_compiled(config) else degree * rank_block_bytes(cache, config, degree)
    return cache.num_blocks * each


def _blocks_that_fit(
    config: EngineConfig,
    model: ModelDescription,
    draft: ModelDescription | None,
    num_workers: int,
    stages: Sequence[Stage],
) -> int:
    every_stage = Stage.all(config.pipeline_parallel_size)
    stages = stages or every_stage
    architecture = model.architecture
    drafting = draft.architecture if draft else None
    stored = [Weights(model).float_dtype().name, "bfloat16"]
    if draft and any(stage.is_last for stage in stages):  # the other stages' nodes lack its files
        stored[1] = Weights(draft).float_dtype().name
    weights = cpu_weight_bytes(architecture, config, drafting, stages, stored)
    check_memory_holds(weights, config, num_workers)
    # Workers map one copy of a stage, but the other workers may have other stages on this machine.
    whole = cpu_weight_bytes(architecture, config, drafting, every_stage, stored)
    memory = resources.memory()
    room = max(memory.total - min(num_workers * weights, num_copies(config, num_workers) * whole), 0)
    within = partial(blocks_within, architecture, drafting, config, pools_of(architecture, stages, _pool_bytes))
    if config.kv_blocks and config.kv_blocks > within(room / num_workers):
        raise StartupError(
            f"--kv-blocks {config.kv_blocks} needs more than the {room / 1e9:.1f} GB that the weights leave"
        )
    return within(config.kv_memory_fraction * min(memory.available, room) / num_workers)


def _load_compiled(
    role: Role,
    model: ModelDescription,
    config: EngineConfig,
    draft: ModelDescription | None,
    busy_flag: BusyFlag | None,
    progress: Progress,
) -> DeviceParts:
    cores = Cores(config.threads) if config.threads else Cores(resources.available_cores(), busy_flag)
    caches = caches_of(model.architecture, config)
    # A memory file seldom gets huge pages, which decoding gains from.
    is_shared = role == "context" and config.kv_transport == "auto" and SharedPool.available
    shared = [SharedPool(_pool_bytes(cache, config)) if is_shared else None for cache in caches]
    files = [pool.file for pool in shared if pool]
    runner = CpuRunner(model.architecture, Weights(model, progress), config, cores, caches, files)
    drafting = None
    if draft:
        caches = caches_of(draft.architecture, config, is_draft=True)
        drafting = CpuRunner(draft.architecture, Weights(draft, progress), config, cores, caches)
    movers: list[KvMover] = [CpuMover(blocks, config, pool) for blocks, pool in zip(runner.pools, shared, strict=True)]
    draft_routines = CpuRoutines(draft.architecture.head.features) if draft else None
    return DeviceParts(
        runner, drafting, CpuRoutines(model.architecture.vocab_size), movers, draft_routines=draft_routines
    )


def _drafter(parts: DeviceParts, config: EngineConfig, draft: ModelDescription | None) -> Drafter | None:
    if draft and parts.draft_runner and parts.draft_routines:
        sampler = Sampler(parts.draft_routines)
        if fusion := draft.architecture.fusion:
            return HeadDrafter(parts.draft_runner, sampler, config, parts.runner, fusion)
        return ModelDrafter(parts.draft_runner, sampler, config)
    if config.speculation in ("auto", "suffix"):
        return SuffixDrafter(config)
    return NgramDrafter() if config.speculation == "ngram" else None


def _compile(parts: DeviceParts, drafter: Drafter | None, progress: Progress) -> None:
    """Run every kernel once, so that no request waits for the compiler."""
    runner = parts.runner
    logits = runner.new_rows(1)
    logits[:] = 0
    calls: list[Callable[[], object]] = [
        partial(runner.forward, [Chunk([0], 0, [[0]] * len(runner.caches), 1)]),
        *([drafter.compile] if drafter else []),
        partial(Sampler(parts.routines).compile, logits),
    ]
    CACHE_FOLDER.mkdir(parents=True, exist_ok=True)
    progress("compiling kernels", 0, len(calls))
    with FileLock(CACHE_FOLDER / "lock"):  # one worker compiles, and the others load what it wrote
        for done, call in enumerate(calls, 1):
            call()
            progress("compiling kernels", done, len(calls))
    runner.rest()
