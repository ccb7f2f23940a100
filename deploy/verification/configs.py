"""The settings of the clusters that `baton verify` starts. All keep every option that can decide a bit."""

import secrets
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from baton.config import ROLES, AccessConfig, AutoscalingConfig, ClusterConfig, EngineConfig, IntakeConfig, RouterConfig
from baton.deploy.verification.workload import Workload
from baton.engine.devices import choose_device
from baton.errors import StartupError
from baton.models.architecture import Architecture, parts_of
from baton.models.rope import Rope
from baton.models.tensors.slices import fitting_degrees, is_exact
from baton.params import MAX_CHOICES

_RESTART_TIMEOUT_S = 1800  # replies wait for the killed worker's successor, which has to load the model
# The plain cluster cuts long prompts at other places than the served one does, and not at the edges of blocks.
_PLAIN_TOKEN_BUDGET = 100
_DRAFT_OPTIONS = "draft_model", "max_draft_len", "draft_acceptance", "max_draft_branches", "adaptive_drafts"


def served_config(asked: ClusterConfig) -> ClusterConfig:
    """Return the user's cluster, changed so that it touches nothing of one that already runs with these options.

    It has free ports on loopback and a key of its own. It sends no traces and keeps no KV on disk. It takes any
    sampling settings, and it does not resize itself.
    """
    if asked.engine.backend != "native":
        raise StartupError("TensorRT-LLM's results depend on the batch, so `baton verify` is for Baton's own engine")
    router = replace(
        asked.router,
        host="127.0.0.1",
        port=0,
        grpc_port=0,
        max_queued_requests=RouterConfig.max_queued_requests,
        restart_timeout=_RESTART_TIMEOUT_S,
        enable_log_requests=False,
        otlp_traces_endpoint=None,
    )
    config = replace(
        asked,
        routers=1,
        context_urls=(),
        generation_urls=(),
        counts_were_given=asked.has_counts,
        router=router,
        intake=IntakeConfig(generation_config="none", mm_processor_kwargs=asked.intake.mm_processor_kwargs),
        access=AccessConfig(admin_key=secrets.token_hex(), cluster_tls=asked.access.cluster_tls),
        autoscaling=AutoscalingConfig(),
        log_level="debug" if asked.log_level == "debug" else "error",
    )
    return _with_engines(config, _served_engine)


def _served_engine(engine: EngineConfig) -> EngineConfig:
    engine = replace(engine, kv_cache_dir=None, kv_cache_dir_size=EngineConfig.kv_cache_dir_size)
    if engine.speculation == "none":
        return engine
    # An adaptive worker decides by the clock whether to check drafts, and it might check none.
    return replace(engine, adaptive_drafts=False)


def plain_config(served: ClusterConfig, model: Architecture, *workloads: Workload) -> ClusterConfig:
    """Return a cluster that does one thing at a time.

    It has no drafts and at most one worker of each role. Its pools are so small that a few requests fill them, and
    its router lets that happen.
    """
    # A pool must hold `max_model_len`, so that is left to the pool. But it also chooses LongRoPE's factors.
    rope = next(parts_of(model, Rope), None)
    has_short_factors = rope is not None and rope.frequencies == rope.short_frequencies
    longest = max(probe.num_tokens for workload in workloads for probe in workload.probes)
    max_model_len = longest if has_short_factors else None

    def plain_engine(engine: EngineConfig) -> EngineConfig:
        return replace(
            engine.with_blocks(max(workload.num_blocks for workload in workloads)),
            max_model_len=max_model_len,
            state_blocks=None,
            max_num_tokens=_PLAIN_TOKEN_BUDGET,
            max_batch_size=MAX_CHOICES,  # so that the pool is what runs out
            speculation="none",
            **{name: getattr(EngineConfig, name) for name in _DRAFT_OPTIONS},
        )

    config = replace(
        served,
        context=min(served.context, 1),
        generation=1,
        counts_were_given=True,
        router=replace(served.router, capacity_scheduler_policy="max_utilization"),
    )
    return _with_engines(config, plain_engine)


def other_layouts(plain: ClusterConfig, model: Architecture) -> dict[str, ClusterConfig]:
    """Return, by name, an unsplit cluster for each other degree that should have the same bits, and one for stages.

    Each differs from the plain cluster's generation worker in its ranks or in its stages, but not in both.
    """
    engine = plain.engine
    changes: dict[str, dict[str, Any]] = {}
    for degree in fitting_degrees(model):
        if is_exact(model, degree) and degree != engine.tensor_parallel_size:
            changes[f"degree {degree}"] = {"tensor_parallel_size": degree}
    if engine.pipeline_parallel_size > 1:
        changes["1 stage"] = {"pipeline_parallel_size": 1}
    else:
        changes["2 stages"] = {"pipeline_parallel_size": 2}
    # Each layout would leave files of packed weights, which would push the user's own out of the cache. And the
    # ranks divide the cores, where the user's threads would be each one's.
    if choose_device(engine).device == "cpu":
        engine = replace(engine, cache_weights=False, threads=None)
    engine = replace(engine, kv_transport="auto")  # one worker hands nothing off, and stages refuse NIXL
    unsplit = replace(plain, context=0, context_engine=None)
    return {name: replace(unsplit, engine=replace(engine, **change)) for name, change in changes.items()}


def unused_options(asked: ClusterConfig) -> list[str]:
    """Name the options that the user has set and `served_config` replaces, as flags or as keys of a config file."""
    names = []
    for given, used in zip(_sections_of(asked), _sections_of(served_config(asked)), strict=True):
        for option in fields(given):
            is_replaced = getattr(given, option.name) not in (option.default, getattr(used, option.name))
            if "help" in option.metadata and is_replaced:
                names.append(f"--{option.name.replace('_', '-')}" if option.metadata["flag"] else option.name)
    return list(dict.fromkeys(names))  # both roles may have set one


def _sections_of(config: ClusterConfig) -> list[Any]:
    return [config, config.router, config.intake, config.access, config.autoscaling, *map(config.engine_of, ROLES)]


def keeps_kv_behind_the_pool(config: ClusterConfig) -> bool:
    return any(engine.kv_cache_dir or engine.kv_offloading_size for engine in map(config.engine_of, ROLES))


def _with_engines(config: ClusterConfig, change: Callable[[EngineConfig], EngineConfig]) -> ClusterConfig:
    context_engine = change(config.context_engine) if config.context_engine else None
    return replace(config, engine=change(config.engine), context_engine=context_engine)
