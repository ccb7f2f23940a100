"""Load one stage of a model, which is usually the whole of it, on a worker's device.

A CPU runs the compiled model, and never imports torch. GPUs run the torch-level model.
"""

from baton.config import EngineConfig
from baton.engine.cpu.layout import block_bytes, head_axis
from baton.engine.cpu.routines import CpuRoutines
from baton.engine.cpu.runner import CpuRunner
from baton.engine.cpu.tower.encoder import CpuImageEncoder
from baton.engine.kv.cpu import CpuMover, CpuRanksMover, SharedPool
from baton.engine.kv.transfer import KvMover
from baton.engine.parts import DeviceParts
from baton.models.caches import caches_of
from baton.models.description import ModelDescription, Progress
from baton.models.stages import Stage
from baton.models.tensors.weights import Weights
from baton.worker import resources
from baton.worker.cores import BurstHold, BusyFlag, Cores


def load_stage(
    model: ModelDescription,
    config: EngineConfig,
    stage: Stage,
    *,
    draft: ModelDescription | None = None,
    progress: Progress = lambda *_: None,
    offers_kv: bool = False,
    busy_flag: BusyFlag | None = None,
    num_local_stages: int = 1,
    first_gpu: int = 0,
) -> DeviceParts:
    """`config` is sized. `num_local_stages` of the worker's stages divide this machine's cores."""
    if config.device == "cuda":
        import torch

        from baton.engine import torch_loading

        if first_gpu:
            torch.cuda.set_device(first_gpu)
        return torch_loading.load_on_gpus(model, config, draft, progress, stage=stage)

    degree = config.tensor_parallel_size
    num_threads = config.threads or max(resources.available_cores() // (num_local_stages * degree), 1)
    if config.threads or stage.count > 1:  # a worker has one flag, which cannot speak for its other stages
        busy_flag = None
    caches = stage.caches(model.architecture, caches_of(model.architecture, config))
    # Peers can read a lone rank's pool if it is a memory file. But a file seldom gets huge pages, which decoding gains
    # from, so only a worker that `offers_kv` has one.
    is_shared = offers_kv and config.num_ranks == 1 and config.kv_transport == "auto" and SharedPool.available
    shared = [SharedPool(cache.num_blocks * block_bytes(cache, config)) if is_shared else None for cache in caches]
    weights = Weights(model, progress, stage=stage)
    files = [pool.file for pool in shared if pool]
    cores = Cores(num_threads, busy_flag)
    runner = CpuRunner(weights, config, cores, caches, degree, files)
    movers: list[KvMover] = []
    for index, cache in enumerate(caches):
        pools = [rank.pools[index] for rank in runner.ranks]
        if degree == 1:
            movers.append(CpuMover(pools[0], config, shared[index], head_axis(cache)))
        else:
            movers.append(CpuRanksMover(pools, cache, config))
    burst_hold = BurstHold(busy_flag, is_generation_worker=not offers_kv) if busy_flag and num_threads > 1 else None
    parts = DeviceParts(runner, None, CpuRoutines(model.architecture.vocab_size), movers, burst_hold=burst_hold)
    if model.architecture.tower and stage.is_last:
        parts = parts._replace(image_encoder=CpuImageEncoder(weights, config, cores.share_with_encoder(degree)))
    if draft is None:
        return parts
    draft_caches = caches_of(draft.architecture, config, is_draft=True)
    drafting = CpuRunner(Weights(draft, progress), config, cores.of_all_ranks(degree), draft_caches)
    return parts._replace(draft_runner=drafting, draft_routines=CpuRoutines(draft.architecture.head.features))
