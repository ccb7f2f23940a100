"""Build the parts of a backend that runs the torch-level model: on GPUs, or on several CPU ranks."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.engine.gpu import sizing
from baton.engine.gpu.mover import KV_LAYOUT, DeviceMover
from baton.engine.models.cpu import CpuRunner
from baton.engine.models.rank import Plan
from baton.engine.models.ranks import TorchRunner
from baton.engine.parallel.mover import RanksMover
from baton.engine.parts import Parts
from baton.engine.sampling.cpu import TensorRoutines
from baton.engine.shared_pool import SharedPool
from baton.errors import StartupError
from baton.model import ModelDescription, Progress

CUDA_KERNELS, PLAIN_KERNELS = "baton.engine.kernels.cuda", "baton.engine.kernels.plain"


def rank_devices(degree: int) -> tuple[str, ...]:
    """One GPU for each rank, from the current one on."""
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise StartupError(f"torch {torch.__version__} {cause}; --device cpu runs without one")
    first, count = torch.cuda.current_device(), torch.cuda.device_count()
    if first + degree > count:
        raise OptionError("tensor_parallel_size", f"is {degree}, but the worker has {count - first} GPUs")
    for gpu in range(first, first + degree):
        if torch.cuda.get_device_capability(gpu) < (8, 0):
            name = torch.cuda.get_device_name(gpu)
            raise StartupError(f"{name} is older than Ampere, which the kernels need; --device cpu runs without it")
    return tuple(f"cuda:{gpu}" for gpu in range(first, first + degree))


def blocks_that_fit(
    config: EngineConfig, model: ModelDescription, draft: ModelDescription | None, num_workers: int
) -> int:
    room_bytes = sizing.free_bytes(rank_devices(config.tensor_parallel_size)) // num_workers
    return sizing.blocks_that_fit(config, model.architecture, draft.architecture if draft else None, room_bytes)


def load_on_gpus(
    model: ModelDescription, config: EngineConfig, draft: ModelDescription | None, progress: Progress
) -> Parts:
    devices = rank_devices(config.tensor_parallel_size)
    from baton.engine.sampling.cuda import CudaRoutines  # only a torch with CUDA brings Triton

    with ExitStack() as on_failure:
        runner = TorchRunner(Plan(model, config, devices, CUDA_KERNELS), KV_LAYOUT, progress)
        on_failure.callback(runner.close)
        routines, mover = CudaRoutines(model.architecture.vocab_size, torch.device(devices[0])), DeviceMover(runner)
        runner.closing.callback(routines.close)
        runner.closing.callback(mover.close)
        drafting = TorchRunner(Plan(draft, config, devices[:1], CUDA_KERNELS), KV_LAYOUT, progress) if draft else None
        on_failure.pop_all()
    return Parts(runner, drafting, routines, mover, runner.on_loss)


def load_on_cpu_ranks(
    model: ModelDescription,
    config: EngineConfig,
    draft: ModelDescription | None,
    progress: Progress,
    kernels: str = PLAIN_KERNELS,
) -> Parts:
    def load(model: ModelDescription, degree: int) -> TorchRunner:
        plan = Plan(model, replace(config, compute_dtype="float32"), ("cpu",) * degree, kernels)
        pool = SharedPool(degree * plan.pool_bytes)
        runner = TorchRunner(replace(plan, pool_file=pool.file), CpuRunner.kv_layout, progress)
        runner.closing.callback(pool.close)
        return runner

    if not SharedPool.available:
        raise OptionError("tensor_parallel_size", "needs Linux")
    with ExitStack() as on_failure:
        runner = load(model, config.tensor_parallel_size)
        on_failure.callback(runner.close)
        drafting = load(draft, 1) if draft else None
        on_failure.pop_all()
    routines = TensorRoutines(model.architecture.vocab_size)
    return Parts(runner, drafting, routines, RanksMover(runner.plan), runner.on_loss)
