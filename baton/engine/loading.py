"""Build a worker's backend: size its pool, load its weights and compile its kernels."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import cast

import numpy as np
from filelock import FileLock

from baton.config import EngineConfig, Role
from baton.config.arithmetic import Arithmetic
from baton.engine.arithmetic import arithmetic_of, with_compute_dtype
from baton.engine.backend import NativeBackend
from baton.engine.children import WorkerLost
from baton.engine.core.engine import Engine
from baton.engine.cpu.kernels.base.jit import CACHE_FOLDER
from baton.engine.cpu.layout import block_bytes
from baton.engine.devices import choose_device
from baton.engine.footprint import (
    check_memory_holds,
    check_options,
    cpu_image_bytes,
    cpu_weight_bytes,
    num_copies,
    or_without_tower,
    pools_of,
    sized_for_pool,
)
from baton.engine.kv.tiers.stores import private_folder
from baton.engine.kv.traffic import Traffic
from baton.engine.parts import DeviceParts
from baton.engine.pipeline.local import ChildStages
from baton.engine.pipeline.runner import PipelineRunner
from baton.engine.runner import Chunk, Runner
from baton.engine.sampling.sampler import Sampler
from baton.engine.speculation.drafters import Drafter, NgramDrafter
from baton.engine.speculation.suffix import SuffixDrafter
from baton.engine.speculation.trained import HeadDrafter, ModelDrafter
from baton.engine.stage_loading import load_stage
from baton.errors import StartupError
from baton.models.architecture import Tower
from baton.models.caches import Cache, blocks_within
from baton.models.description import ModelDescription, Progress
from baton.models.stages import Stage
from baton.models.tensors.weights import Weights
from baton.version import ARITHMETIC_VERSION
from baton.worker import resources
from baton.worker.cores import BusyFlag
from baton.worker.stages import StageHosts


def size_pool(
    config: EngineConfig,
    model: ModelDescription,
    draft: ModelDescription | None = None,
    num_workers: int = 1,
    stages: Sequence[Stage] = (),
) -> EngineConfig:
    """Settle the device, the dtype, `kv_blocks` and `max_model_len`, for one of `num_workers` that share its memory.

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
    stages: StageHosts | None = None,
    num_local_stages: int | None = None,
) -> NativeBackend:
    """Without `stages`, the worker's earlier stages are its children, and so all are local."""
    sized = config.kv_blocks and config.max_model_len
    config = _settle(config, model, draft) if sized else size_pool(config, model, draft)
    count = config.pipeline_parallel_size
    load_last = partial(
        load_stage,
        model,
        config,
        Stage(count - 1, count),
        draft=draft,
        progress=progress,
        offers_kv=role == "context",
        busy_flag=busy_flag,
        num_local_stages=num_local_stages or count,
    )
    with ExitStack() as on_failure:
        earlier: list[Arithmetic] = []
        if count == 1:
            parts = load_last()
            runner, movers, on_loss = cast(Runner, parts.runner), parts.movers, parts.on_loss
        else:
            parts, pipeline, earlier = _load_pipeline(model, config, stages or ChildStages(), load_last)
            runner, movers, on_loss = pipeline, pipeline.movers, pipeline.on_loss
        for each in filter(None, (runner, parts.draft_runner)):
            on_failure.callback(each.close)
        if parts.image_encoder:
            on_failure.callback(parts.image_encoder.close)
        drafter = _drafter(runner, parts, config, draft)  # a context worker has one too, because its role can change
        _compile(runner, parts, drafter, model.architecture.tower, progress)
        engine = Engine(runner, Sampler(parts.routines), drafter, config, parts.burst_hold)
        if on_loss:
            on_loss(engine.crash)
        traffic = Traffic(runner, movers, config, arithmetic_of(model, config, runner, earlier), host)
        backend = NativeBackend(model, config, engine, traffic, earlier, parts.image_encoder)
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
    return with_compute_dtype(config, architecture, lambda: Weights(model).float_dtype().name)


def _pool_bytes(cache: Cache, config: EngineConfig) -> int:
    degree = config.tensor_parallel_size if cache.policy.is_divided_by_ranks else 1
    return cache.num_blocks * degree * block_bytes(cache, config, degree)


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
    taken = min(num_workers * weights, num_copies(config, num_workers) * whole)
    taken += num_workers * cpu_image_bytes(architecture, config, stages)
    room = max(memory.total - taken, 0)
    within = partial(blocks_within, architecture, drafting, config, pools_of(architecture, stages, _pool_bytes))
    if config.kv_blocks and config.kv_blocks > within(room / num_workers):
        raise StartupError(
            f"--kv-blocks {config.kv_blocks} needs more than the {room / 1e9:.1f} GB that the weights leave"
            f"{or_without_tower(architecture)}"
        )
    return within(config.kv_memory_fraction * min(memory.available, room) / num_workers)


def _load_pipeline(
    model: ModelDescription, config: EngineConfig, stages: StageHosts, load_last: Callable[[], DeviceParts]
) -> tuple[DeviceParts, PipelineRunner, list[Arithmetic]]:
    """Load all stages at once. Return the last one's parts, the runner of all, and the records of the earlier ones."""
    hosts = stages.start(config)
    with ThreadPoolExecutor(len(hosts)) as threads, ExitStack() as on_failure:
        for host in hosts:
            on_failure.callback(host.close)
        loading = [threads.submit(host.load, model, config, index) for index, host in enumerate(hosts)]
        last = load_last()
        for runner in filter(None, (last.runner, last.draft_runner)):
            on_failure.callback(runner.close)
        if last.image_encoder:
            on_failure.callback(last.image_encoder.close)
        loaded = [each.result() for each in loading]
        if any(each.arithmetic.version != ARITHMETIC_VERSION for each in loaded):
            raise StartupError("the nodes of a worker's stages have versions of Baton that compute differently")
        sample = last.runner.weights.sample()
        if unlike := [each.address for each in loaded if each.sample != sample]:
            raise StartupError(
                f"the stage at {unlike[0]} has other weights in {model.name} than its worker has: "
                "put the same files on every node"
            )
        pipeline = PipelineRunner(config, last, hosts, loaded, stages.trust)
        on_failure.pop_all()
    return last, pipeline, [each.arithmetic for each in loaded]


def _drafter(
    runner: Runner, parts: DeviceParts, config: EngineConfig, draft: ModelDescription | None
) -> Drafter | None:
    if draft and parts.draft_runner and parts.draft_routines:
        sampler = Sampler(parts.draft_routines)
        if fusion := draft.architecture.fusion:
            return HeadDrafter(parts.draft_runner, sampler, config, runner, fusion)
        return ModelDrafter(parts.draft_runner, sampler, config)
    if config.speculation in ("auto", "suffix"):
        return SuffixDrafter(config)
    return NgramDrafter() if config.speculation == "ngram" else None


def _compile(
    runner: Runner, parts: DeviceParts, drafter: Drafter | None, tower: Tower | None, progress: Progress
) -> None:
    """Run every kernel once, so that no request waits for the compiler."""
    logits = runner.new_rows(1)
    logits[:] = 0
    calls: list[Callable[[], object]] = [
        partial(runner.forward, [Chunk([0], 0, [[0]] * len(runner.caches), 1)]),
        *([drafter.compile] if drafter else []),
        partial(Sampler(parts.routines).compile, logits),
    ]
    if tower and parts.image_encoder:
        one_token = np.zeros((tower.token_side, tower.token_side, 3), np.uint8)
        calls.append(partial(parts.image_encoder.encode, one_token))
    CACHE_FOLDER.mkdir(parents=True, exist_ok=True)
    progress("compiling kernels", 0, len(calls))
    with FileLock(CACHE_FOLDER / "lock"):  # one worker compiles, and the others load what it wrote
        for done, call in enumerate(calls, 1):
            try:
                call()
            except WorkerLost as error:
                raise StartupError(str(error)) from error
            progress("compiling kernels", done, len(calls))
    runner.rest()
    if parts.image_encoder:
        parts.image_encoder.rest()
