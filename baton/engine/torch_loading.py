"""Build the parts of a backend that runs the torch-level model: on GPUs, or on several CPU ranks."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.engine.cpu.routines import TensorRoutines
from baton.engine.cpu.runner import CpuRunner
from baton.engine.kv.cpu_ranks import CpuRanksMover
from baton.engine.kv.gpu import KV_LAYOUT, GpuMover
from baton.engine.kv.shared_pool import SharedPool
from baton.engine.parts import Parts
from baton.engine.torch.gpu import sizing
from baton.engine.torch.rank import RunnerSpec
from baton.engine.torch.runner import TorchRunner
from baton.errors import StartupError
from baton.models.description import ModelDescription, Progress

CUDA_KERNELS = "baton.engine.torch.kernels.cuda"
PLAIN_KERNELS = "baton.engine.torch.kernels.plain"


def rank_devices(degree: int) -> tuple[str, ...]:
    """One GPU for each rank, from the current one on."""
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise StartupError(f"torch {torch.__version__} {cause}; --device cpu runs without one")
    first = torch.cuda.current_device()
    count = torch.cuda.device_count()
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
    from baton.engine.torch.routines import CudaRoutines

    with ExitStack() as on_failure:
        runner = TorchRunner(RunnerSpec(model, config, devices, CUDA_KERNELS), KV_LAYOUT, progress)
        on_failure.callback(runner.close)
        routines = CudaRoutines(model.architecture.vocab_size, torch.device(devices[0]))
        mover = GpuMover(runner)
        runner.closing.callback(routines.close)
        runner.closing.callback(mover.close)
        drafting = (
            TorchRunner(RunnerSpec(draft, config, devices[:1], CUDA_KERNELS), KV_LAYOUT, progress) if draft else None
        )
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
        spec = RunnerSpec(model, replace(config, compute_dtype="float32"), ("cpu",) * degree, kernels)
        pool = SharedPool(degree * spec.pool_bytes)
        runner = TorchRunner(replace(spec, pool_file=pool.file), CpuRunner.kv_layout, progress)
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
    return Parts(runner, drafting, routines, CpuRanksMover(runner.spec), runner.on_loss)
