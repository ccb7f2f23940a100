"""The controller on Ray: its nodes, placement groups and actors."""

import asyncio
from typing import Any

import ray

from baton.deploy.control.controller import Controller
from baton.deploy.control.nodes import Node
from baton.deploy.control.runtime import Actor, Reservation
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.host import start_logging
from baton.deploy.ray import actors, private
from baton.errors import StartupError

_RESERVE_TIMEOUT_S = 20


class RayActor:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._handle, method).remote(*arguments)
        except ray.exceptions.RayError as error:
            raise actors.cause_of(error) from None

    def kill(self) -> None:
        ray.kill(self._handle)


class RayRuntime:
    def nodes(self) -> list[Node]:
        free = private.free_resources_by_node()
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

    def this_node(self) -> tuple[str, str]:
        return actors.this_node(), ray.util.get_node_ip_address()

    async def reserve_gpus(self, node: Node, gpus: float) -> Reservation:
        """A placement group of one bundle."""
        group = ray.util.placement_group([{"GPU": gpus}], bundle_label_selector=[{"ray.io/node-id": node.id}])
        if not await asyncio.to_thread(group.wait, _RESERVE_TIMEOUT_S):
            self.release_gpus(group)
            raise StartupError(f"Ray did not grant {gpus:g} GPUs on {node.ip} in {_RESERVE_TIMEOUT_S} s")
        return group

    def release_gpus(self, reservation: Reservation) -> None:
        ray.util.remove_placement_group(reservation)

    def spawn(
        self, kind: type, *arguments: Any, node_id: str, max_concurrency: int, reservation: Reservation = None
    ) -> Actor:
        handle = actors.spawn(kind, *arguments, node_id=node_id, group=reservation, max_concurrency=max_concurrency)
        return RayActor(handle)


class ControllerActor(Controller):
    """The controller in a process of its own."""

    def __init__(self, deployment: Deployment) -> None:
        start_logging(deployment.config.log_level)
        super().__init__(deployment, RayRuntime())
