"""Choosing nodes for each worker. This is plain arithmetic, so a cluster that is too small is refused at once.

A stage's tensor ranks always share a node. A worker's stages do too if one node holds them all, and otherwise they
spread over as few nodes as they need. A worker without a pipeline has one stage.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.config import EngineConfig, Role
from baton.engine.footprint import cpu_weight_bytes
from baton.errors import InvalidRequestError, NoRoomError
from baton.models.architecture import Architecture
from baton.models.stages import Stage, check_stages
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
    roles: list[Role] = field(default_factory=list)  # of the workers that it has, once for each of their stages there
    memory_bytes: float = math.inf


@dataclass(frozen=True)
class Demand:
    """What each of a worker's stages needs of its node."""

    role: Role
    gpus: float = 0
    ip: str | None = None  # if the config names the host of the worker's own process, which has the last stage
    num_stages: int = 1
    # These two only decide whether a CPU worker's stages spread. Nothing is booked, because the workers of a node lend
    # each other their cores and map one copy of the weights.
    cpus: int = 0
    weight_bytes: int = 0


def gpus_for(engine: EngineConfig, nodes: Sequence[Node]) -> float:
    """Return how many GPUs each stage of a worker with these options books."""
    total = sum(node.gpus for node in nodes)
    if engine.device == "cpu" or (engine.device == "auto" and not total):
        return 0
    if total == engine.num_ranks == 1:
        return GPU_SHARE
    return engine.tensor_parallel_size


def demand_of(
    role: Role, engine: EngineConfig, model: Architecture, nodes: Sequence[Node], ip: str | None = None
) -> Demand:
    gpus = gpus_for(engine, nodes)
    num_stages = engine.pipeline_parallel_size
    if num_stages == 1:
        return Demand(role, gpus, ip)
    check_stages(model, num_stages)  # before a process is started for each
    if gpus:
        return Demand(role, gpus, ip, num_stages)
    cpus = engine.tensor_parallel_size * (engine.threads or 1)
    largest = max(cpu_weight_bytes(model, engine, None, [stage]) for stage in Stage.all(num_stages))
    return Demand(role, ip=ip, num_stages=num_stages, cpus=cpus, weight_bytes=largest)


def place(demands: Sequence[Demand], nodes: Sequence[Node], avoid: str | None = None) -> list[list[Node]]:
    """Book the workers on `nodes`. Return for each the nodes of its stages, from the first to the last.

    Workers with a fixed host go first. Then come those with the most GPUs, since the others can fill the gaps.
    The node with the id `avoid` is the last resort.
    """
    needed = sum(demand.gpus * demand.num_stages for demand in demands)
    free = sum(node.free_gpus for node in nodes)
    inventory = ", ".join(f"{node.free_gpus:g} of {node.gpus:g} on {node.ip}" for node in nodes if node.gpus) or "none"
    for demand in demands:
        _check_degree(demand, nodes)
    if needed > free + _ROUNDING:
        raise NoRoomError(
            f"too few GPUs: {len(demands)} new workers need {needed:g}, and {free:g} are free ({inventory}); "
            "use fewer workers or ranks, or --device cpu"
        )

    def urgency(index: int) -> tuple[bool, float, int]:
        demand = demands[index]
        return demand.ip is None, -demand.gpus, -demand.num_stages

    order = sorted(range(len(demands)), key=urgency)
    chosen = {index: _place_stages(demands[index], nodes, avoid, inventory) for index in order}
    return [chosen[index] for index in range(len(demands))]


def _check_degree(demand: Demand, nodes: Sequence[Node]) -> None:
    """Refuse a tensor group that is larger than every node, if the same GPUs would fit as more stages."""
    degree = int(demand.gpus)
    largest = int(max((node.gpus for node in nodes), default=0))
    if degree <= largest:
        return
    num_ranks = degree * demand.num_stages
    for lower in range(largest, 0, -1):
        if degree % lower == 0 and sum(node.gpus // lower for node in nodes) >= num_ranks // lower:
            raise NoRoomError(
                f"the {degree} tensor ranks of a {demand.role} worker must share a node, and the largest has {largest} "
                f"GPUs: use --tensor-parallel-size {lower} --pipeline-parallel-size {num_ranks // lower}"
            )


def _place_stages(demand: Demand, nodes: Sequence[Node], avoid: str | None, inventory: str) -> list[Node]:
    """Book one stage after another, from the last to the first."""
    counts: Counter[str] = Counter()  # by the node's id, in the order in which the nodes were taken

    def rank(node: Node) -> tuple[float, ...]:
        """The lowest rank wins. In the order of their weight, a node should:

        1. be trusted, and be no head without CPUs;
        2. have the CPUs and the memory for one more of this worker's stages;
        3. have some of those stages already;
        4. have room for as many as possible of those that remain;
        5. be the least crowded.

        So three stages of 4 GPUs, on nodes with 4 and with 8 free, put two on the second and then one on the first.
        """
        is_spared = not (demand.gpus or node.cpus)  # a head node without CPUs
        overload = max(_load(node, demand, counts[node.id] + 1), 1)
        num_held = max(
            count
            for count in range(demand.num_stages - counts.total() + 1)
            if _has_room(node, demand, count) and _load(node, demand, count) <= 1
        )
        return node.id == avoid, is_spared, overload, not counts[node.id], -num_held, *_crowding(node, demand)

    for _ in range(demand.num_stages):
        ip = None if counts else demand.ip  # a fixed host places only the last stage
        named = [node for node in nodes if ip in (None, node.ip)]
        if not named:
            raise InvalidRequestError(f"{demand.ip} is none of the Ray nodes: {', '.join(node.ip for node in nodes)}")
        if all(len(node.roles) >= MAX_WORKERS_PER_NODE for node in named):
            raise NoRoomError(f"too many workers: {len(named)} nodes take {MAX_WORKERS_PER_NODE} each")
        if not (fitting := [node for node in named if _has_room(node, demand, 1)]):
            who = f"a {demand.role} worker" if demand.num_stages == 1 else f"each stage of a {demand.role} worker"
            raise NoRoomError(f"too few GPUs on one node: {who} needs {demand.gpus:g} there, and free are {inventory}")
        node = min(fitting, key=rank)
        counts[node.id] += 1
        node.free_gpus -= demand.gpus
        node.roles.append(demand.role)
    by_id = {node.id: node for node in nodes}
    # A node's stages follow each other, so a step crosses the network as seldom as it can.
    return [by_id[node_id] for node_id in counts.elements()][::-1]


def _has_room(node: Node, demand: Demand, count: int) -> bool:
    """Tell whether `count` more stages can be booked on a node."""
    return node.free_gpus + _ROUNDING >= count * demand.gpus and len(node.roles) + count <= MAX_WORKERS_PER_NODE


def _load(node: Node, demand: Demand, count: int) -> float:
    """Return the share of a node that `count` stages want, of its CPUs or of its memory, whichever is more."""
    return count * max(demand.cpus / (node.cpus or 1), demand.weight_bytes / node.memory_bytes)


def _crowding(node: Node, demand: Demand) -> tuple[float, ...]:
    if demand.gpus:  # a node with both roles hands off from device to device
        return node.roles.count(demand.role), -len(node.roles)
    return ((len(node.roles) + 1) / (node.cpus or 1),)
