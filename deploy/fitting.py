"""Whether a cluster's workers fit this machine, and what runs instead if the operator gave no counts."""

from dataclasses import replace

from baton.config import ROLES, ClusterConfig, EngineConfig
from baton.engine.devices import choose_device, count_gpus
from baton.engine.footprint import DoesNotFitError, check_options, check_workers_fit, cpu_weight_bytes
from baton.models.architecture import Architecture
from baton.models.stages import Stage
from baton.worker import resources

# A split that left each pool less than this would cut `max_model_len` below what a chat with tools needs.
_LEAST_TOKENS_OF_A_SPLIT = 8192


def fitted(config: ClusterConfig, model: Architecture, draft: Architecture | None = None) -> ClusterConfig:
    """Return `config`, or its unsplit form if the default split does not fit. Raise if that does not fit either."""
    if config.has_counts:
        _check_fit(config, model, draft)
        return config
    try:
        _check_fit(config, model, draft, min_tokens=_LEAST_TOKENS_OF_A_SPLIT)
    except DoesNotFitError:
        unsplit = replace(config, context=0)
        _check_fit(unsplit, model, draft)
        return unsplit
    return config


def _check_gpu_count(workers: list[EngineConfig]) -> None:
    """Workers share a GPU only if each has one rank and the machine has no other GPU."""
    ranks = [engine.num_ranks for engine in workers if engine.device == "cuda"]
    if ranks and sum(ranks) > count_gpus() and not max(ranks) == count_gpus() == 1:
        raise DoesNotFitError(
            f"the workers need {sum(ranks)} GPUs, and this machine has {count_gpus()}: use fewer workers, "
            "a lower --tensor-parallel-size or --pipeline-parallel-size, or `baton up` on several machines"
        )


def _layout(engine: EngineConfig) -> tuple[str, int, int]:
    """Workers on a CPU map the same weights only if these are equal."""
    return engine.device, engine.tensor_parallel_size, engine.pipeline_parallel_size


def _check_fit(config: ClusterConfig, model: Architecture, draft: Architecture | None, min_tokens: int = 2) -> None:
    engines = {role: choose_device(config.engine_of(role)) for role in ROLES if config.count_of(role)}
    _check_gpu_count([engine for role, engine in engines.items() for _ in range(config.count_of(role))])
    for engine in engines.values():
        check_options(model, engine)
        num_workers = sum(config.count_of(role) for role, other in engines.items() if _layout(other) == _layout(engine))
        own_draft = draft if engine.has_trained_drafter else None
        check_workers_fit(model, engine, num_workers, own_draft, min_tokens)
    on_cpu = {_layout(engine): engine for engine in engines.values() if engine.device == "cpu"}
    if len(on_cpu) > 1:
        needed = sum(cpu_weight_bytes(model, engine, None, [Stage()]) for engine in on_cpu.values())
        if needed > (total := resources.memory().total):
            raise DoesNotFitError(
                f"the roles divide the weights in unlike ways, so they need two copies, or {needed / 1e9:.1f} GB, and "
                f"there are {total / 1e9:.1f} GB: give both roles the same degree and the same number of stages"
            )
