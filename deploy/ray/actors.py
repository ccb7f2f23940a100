"""Starting Ray's actors, and reading their errors."""

import logging
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from baton.errors import BatonError, UnavailableError

logger = logging.getLogger(__name__)


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def spawn(kind: type, *arguments: Any, node_id: str, group: Any = None, may_move: bool = False, **options: Any) -> Any:
    if group:
        strategy: Any = PlacementGroupSchedulingStrategy(group)
        options["num_gpus"] = group.bundle_specs[0]["GPU"]
    else:
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=may_move)
    if may_move:
        options["memory"] = 1  # Ray puts an actor that asks for nothing on a random node, unless it may not move
    actor: Any = ray.remote(kind)
    options["enable_task_events"] = False  # Ray would report and store every health check
    return actor.options(num_cpus=0, scheduling_strategy=strategy, **options).remote(*arguments)


def cause_of(error: ray.exceptions.RayError) -> BatonError:
    """Return the error that an actor raised, without Ray's wrapping."""
    cause: Any = error
    while getattr(cause, "cause", None):
        cause = cause.cause
    if isinstance(cause, BatonError):
        return cause
    if isinstance(error, ray.exceptions.RayTaskError):
        logger.error("%s", error)  # with its traceback
        return BatonError(f"{type(cause).__name__}: {cause}")
    return UnavailableError(
        f"its process is gone: {str(error).strip().splitlines()[-1].partition(' Some common causes')[0]:.300}"
    )
