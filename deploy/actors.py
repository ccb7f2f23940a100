"""What the controller asks of Ray: its nodes, placement groups and actors."""

import asyncio
import logging
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # the public way needs Ray's dashboard
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from baton.errors import BatonError, StartupError, UnavailableError
from deploy.nodes import Node

logger = logging.getLogger(__name__)

_RESERVE_TIMEOUT_S = 20


def list_nodes() -> list[Node]:
    free = available_resources_per_node()
    return [
        Node(
            id=each["NodeID"],
            ip=each["NodeManagerAddress"],
            cpus=each["Resources"].get("CPU", 0),
            gpus=each["Resources"].get("GPU", 0),
            free_gpus=free.get(each["NodeID"], {}).get("GPU", 0),
        )
        for each in sorted(ray.nodes(), key=lambda each: each["NodeManagerAddress"])
        if each["Alive"]
    ]


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


async def reserve_gpus(node: Node, gpus: float) -> Any:
    """A placement group of one bundle, which keeps a worker's ranks together and its GPUs through a restart."""
    group = ray.util.placement_group([{"GPU": gpus}], bundle_label_selector=[{"ray.io/node-id": node.id}])
    if not await asyncio.to_thread(group.wait, _RESERVE_TIMEOUT_S):
        ray.util.remove_placement_group(group)
        raise StartupError(f"Ray did not grant {gpus:g} GPUs on {node.ip} in {_RESERVE_TIMEOUT_S} s")
    return group


def spawn(kind: type, *arguments: Any, node_id: str, group: Any = None, **options: Any) -> Any:
    if group:
        strategy: Any = PlacementGroupSchedulingStrategy(group)
        options["num_gpus"] = group.bundle_specs[0]["GPU"]
    else:
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    actor: Any = ray.remote(kind)
    options["enable_task_events"] = False  # Ray would report and store every health check
    return actor.options(num_cpus=0, scheduling_strategy=strategy, **options).remote(*arguments)


def cause_of(error: ray.exceptions.RayError) -> BatonError:
    """The error that an actor raised, without Ray's wrapping."""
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
