"""Choosing a node for each worker. This is plain arithmetic, so a cluster that is too small is refused at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.config import EngineConfig, Role
from baton.errors import InvalidRequestError, NoRoomError
from baton.worker.cores import MAX_WORKERS_PER_NODE

GPU_SHARE = 0.01  # what Ray books for each of the workers that share a cluster's only GPU
_ROUNDING = 1e-6  # sums of `GPU_SHARE` are not exact


@dataclass
class Node:
    id: str
    ip: str
    cpus: float
    gpus: float
    free_gpus: float
    roles: list[Role] = field(default_factory=list)  # of the workers that it has


@dataclass(frozen=True)
class Demand:
    """What a worker needs of its node."""

    role: Role
    gpus: float = 0  # all on one node
    ip: str | None = None  # if the config names its host


def gpus_for(engine: EngineConfig, nodes: Sequence[Node]) -> float:
    """Return how many GPUs a worker with these options books."""
    total = sum(node.gpus for node in nodes)
    if engine.device == "cpu" or (engine.device == "auto" and not total):
        return 0
    if total == engine.tensor_parallel_size == 1:
        return GPU_SHARE
    return engine.tensor_parallel_size


def place(demands: Sequence[Demand], nodes: Sequence[Node], avoid: str | None = None) -> list[Node]:
    """Book each worker on one of `nodes`, and return the node of each.

    Workers with a fixed host go first. Then come those with the most GPUs, since the others can fill the gaps.
    The node with the id `avoid` is the last resort.
    """
    needed = sum(demand.gpus for demand in demands)
    free = sum(node.free_gpus for node in nodes)
    inventory = ", ".join(f"{node.free_gpus:g} of {node.gpus:g} on {node.ip}" for node in nodes if node.gpus) or "none"
    if needed > free + _ROUNDING:
        raise NoRoomError(
            f"too few GPUs: {len(demands)} new workers need {needed:g}, and {free:g} are free ({inventory}); "
            "use fewer workers or ranks, or --device cpu"
        )
    chosen: dict[int, Node] = {}
    for index, demand in sorted(enumerate(demands), key=lambda each: (each[1].ip is None, -each[1].gpus)):
        named = [node for node in nodes if demand.ip in (None, node.ip)]
        if not named:
            raise InvalidRequestError(f"{demand.ip} is none of the Ray nodes: {', '.join(node.ip for node in nodes)}")
        if not (roomy := [node for node in named if len(node.roles) < MAX_WORKERS_PER_NODE]):
            raise NoRoomError(f"too many workers: {len(named)} nodes take {MAX_WORKERS_PER_NODE} each")
        if not (fitting := [node for node in roomy if node.free_gpus + _ROUNDING >= demand.gpus]):
            raise NoRoomError(
                f"too few GPUs on one node: a {demand.role} worker needs {demand.gpus:g} there, "
                f"and free are {inventory}"
            )
        node = min(fitting, key=lambda node: (node.id == avoid, *_crowding(node, demand)))
        chosen[index] = node
        node.free_gpus -= demand.gpus
        node.roles.append(demand.role)
    return [chosen[index] for index in range(len(demands))]


def _crowding(node: Node, demand: Demand) -> tuple[float, ...]:
    """Rank a node for a worker. The lowest rank wins."""
    if demand.gpus:  # a node with both roles hands off from device to device
        return node.roles.count(demand.role), -len(node.roles)
    return not node.cpus, (len(node.roles) + 1) / (node.cpus or 1)  # a head node without CPUs is the last resort
