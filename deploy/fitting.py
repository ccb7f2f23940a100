"""Whether a cluster's workers fit this machine, and what runs instead if the operator gave no counts."""

from dataclasses import replace

from baton.config import ROLES, ClusterConfig, EngineConfig
from baton.engine.devices import choose_device, count_gpus
from baton.engine.footprint import DoesNotFitError, check_options, check_workers_fit
from baton.models.architecture import Architecture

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
    degrees = [engine.tensor_parallel_size for engine in workers if engine.device == "cuda"]
    if degrees and sum(degrees) > count_gpus() and not max(degrees) == count_gpus() == 1:
        raise DoesNotFitError(
            f"the workers need {sum(degrees)} GPUs, and this machine has {count_gpus()}: "
            "use fewer workers, or a lower --tensor-parallel-size"
        )


def _check_fit(config: ClusterConfig, model: Architecture, draft: Architecture | None, min_tokens: int = 2) -> None:
    engines = {role: choose_device(config.engine_of(role)) for role in ROLES if config.count_of(role)}
    _check_gpu_count([engine for role, engine in engines.items() for _ in range(config.count_of(role))])
    for engine in engines.values():
        check_options(model, engine)
        place = engine.device, engine.tensor_parallel_size
        alike = [role for role, other in engines.items() if (other.device, other.tensor_parallel_size) == place]
        num_workers = sum(map(config.count_of, alike))
        own_draft = draft if engine.has_trained_drafter else None
        check_workers_fit(model, engine, num_workers, own_draft, min_tokens)
