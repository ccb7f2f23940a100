"""Build the parts of a backend that runs the torch-level model on GPUs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.engine.footprint import gpu_blocks_that_fit
from baton.engine.kv.gpu import KV_LAYOUT, GpuMover
from baton.engine.kv.transfer import KvMover
from baton.engine.parts import DeviceParts
from baton.engine.torch.rank import RunnerSpec
from baton.engine.torch.runner import TorchRunner
from baton.engine.torch.tower.encoder import TorchImageEncoder
from baton.errors import StartupError
from baton.models.description import ModelDescription, Progress
from baton.models.stages import Stage

CUDA_KERNELS = "baton.engine.torch.kernels.cuda"


def rank_devices(degree: int) -> tuple[str, ...]:
    """One GPU for each rank, from the current one on."""
    if not torch.cuda.is_available():
        raise StartupError(f"torch {torch.__version__} finds no GPU; --device cpu runs without one")
    first = torch.cuda.current_device()
    count = torch.cuda.device_count()
    if first + degree > count:
        raise OptionError("tensor_parallel_size", f"is {degree}, but the worker has {count - first} GPUs")
    return tuple(f"cuda:{gpu}" for gpu in range(first, first + degree))


def _devices_taken(config: EngineConfig) -> tuple[str, ...]:
    """Return the GPUs of this process's stage, and then those of its child stages.

    Under Ray a process sees only the GPUs of its own stage, and the other stages measure theirs.
    """
    own = rank_devices(config.tensor_parallel_size)
    num_visible = torch.cuda.device_count() - torch.cuda.current_device()
    return rank_devices(min(config.num_ranks, num_visible)) if num_visible > len(own) else own


def blocks_that_fit(
    config: EngineConfig,
    model: ModelDescription,
    draft: ModelDescription | None,
    num_workers: int,
    stages: Sequence[Stage] = (),
) -> int:
    free_bytes = min(torch.cuda.mem_get_info(device)[0] for device in _devices_taken(config))
    draft_architecture = draft.architecture if draft else None
    return gpu_blocks_that_fit(config, model.architecture, draft_architecture, free_bytes // num_workers, stages)


def load_on_gpus(
    model: ModelDescription,
    config: EngineConfig,
    draft: ModelDescription | None,
    progress: Progress,
    *,
    stage: Stage = Stage(),
) -> DeviceParts:
    devices = rank_devices(config.tensor_parallel_size)
    from baton.engine.torch.routines import CudaRoutines

    with ExitStack() as on_failure:
        runner = TorchRunner(RunnerSpec(model, config, devices, CUDA_KERNELS, stage=stage), KV_LAYOUT, progress)
        on_failure.callback(runner.close)
        routines = CudaRoutines(model.architecture.vocab_size, torch.device(devices[0]))
        runner.closing.callback(routines.close)
        movers: list[KvMover] = []
        for index in range(len(runner.caches)):
            movers.append(mover := GpuMover(runner, index))
            runner.closing.callback(mover.close)
        drafting = None
        draft_routines = None
        if draft:
            spec = RunnerSpec(draft, config, devices[:1], CUDA_KERNELS, is_draft=True)
            drafting = TorchRunner(spec, KV_LAYOUT, progress)
            draft_routines = CudaRoutines(draft.architecture.head.features, torch.device(devices[0]))
            drafting.closing.callback(draft_routines.close)
            on_failure.callback(drafting.close)
        image_encoder = load_tower(runner)
        on_failure.pop_all()
    return DeviceParts(runner, drafting, routines, movers, runner.on_loss, draft_routines, image_encoder=image_encoder)


def load_tower(runner: TorchRunner) -> TorchImageEncoder | None:
    """Load the model's tower beside the first rank of its last stage. Closing the runner closes it too."""
    tower = runner.spec.model.architecture.tower
    if tower is None or not runner.spec.stage.is_last:
        return None
    encoder = TorchImageEncoder(tower, runner.spec, runner.weights)
    runner.closing.callback(encoder.close)
    return encoder


def tune(model: ModelDescription, config: EngineConfig) -> Iterator[str]:
    """Find the quickest shapes for one rank of a settled config, and keep them. Yields lines for the operator."""
    (device,) = rank_devices(1)
    from triton.testing import do_bench

    from baton.engine.torch import tuner
    from baton.engine.torch.kernels.cuda import tuning

    devices = (device,) * config.tensor_parallel_size
    spec = RunnerSpec(tuner.one_of_each_branch(model), tuner.sized_for_tuning(config), devices, CUDA_KERNELS)
    findings = {}
    for site, found in tuner.examine(spec, tuner.step_sizes(config), partial(do_bench, return_mode="median")):
        findings[site] = found
        times = f"{1e3 * found.default_ms:.1f} -> {1e3 * found.winner_ms:.1f} us"
        yield f"{site}: {times} with {tuple(found.winner)}; {found.num_dropped} round differently"
        path = tuning.save(torch.device(device), findings)  # so that an interrupted run keeps what it found
    yield f"Workers on this kind of GPU will read {path}"
