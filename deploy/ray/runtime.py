"""The controller on Ray: its nodes, placement groups and actors."""

import asyncio
import functools
import os
import threading
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import ray

from baton.deploy.control.controller import Controller
from baton.deploy.control.nodes import Node
from baton.deploy.control.runtime import Actor, Reservation
from baton.deploy.control.supervision import PATIENCE
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.host import start_logging
from baton.deploy.ray import actors, private, succession
from baton.errors import StartupError, UnavailableError

_RESERVE_TIMEOUT_S = 20


class RayActor:
    def __init__(self, name: str, handle: Any, journal: succession.Journal) -> None:
        self.name = name
        self._handle = handle
        self._journal = journal

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._handle is None:
            raise UnavailableError("its process is gone")
        try:
            return await getattr(self._handle, method).remote(*arguments)
        except ray.exceptions.RayError as error:
            raise actors.cause_of(error) from None

    def kill(self) -> None:
        self._journal.check()
        if self._handle:
            ray.kill(self._handle)


class RayRuntime:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._journal = succession.Journal(cluster)
        self.epoch = self._journal.epoch
        self.read = self._journal.read
        self.write = self._journal.write

    def attach(self, name: str) -> Actor:
        handle = None
        with suppress(ValueError):
            handle = ray.get_actor(name, succession.NAMESPACE)
        return RayActor(name, handle, self._journal)

    def sweep(self, names: Collection[str], reservations: Collection[Reservation]) -> None:
        succession.sweep(self._cluster, {*names, *reservations})

    def ask_for_nodes(self, gpus: Sequence[float]) -> None:
        from ray.autoscaler.sdk import request_resources

        request_resources(bundles=[{"GPU": count} for count in gpus])

    def renew_controller(self) -> None:
        os._exit(0)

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
        """The name of a placement group of one bundle."""
        name = self._new_name()
        on_node = [{"ray.io/node-id": node.id}]
        group = ray.util.placement_group([{"GPU": gpus}], name=name, lifetime="detached", bundle_label_selector=on_node)
        try:
            if not await asyncio.to_thread(group.wait, _RESERVE_TIMEOUT_S):
                raise StartupError(f"Ray did not grant {gpus:g} GPUs on {node.ip} in {_RESERVE_TIMEOUT_S} s")
        except BaseException:
            self.release_gpus(name)
            raise
        return name

    def release_gpus(self, reservation: Reservation) -> None:
        self._journal.check()
        with suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(reservation))

    def spawn(
        self, kind: type, *arguments: Any, node_id: str, max_concurrency: int, reservation: Reservation = None
    ) -> Actor:
        name = self._new_name()
        handle = actors.spawn(
            _watching(kind),
            ray.get_runtime_context().current_actor,
            *arguments,
            node_id=node_id,
            group=reservation and ray.util.get_placement_group(reservation),
            max_concurrency=max_concurrency,
            name=name,
            namespace=succession.NAMESPACE,
            lifetime="detached",
        )
        return RayActor(name, handle, self._journal)

    def _new_name(self) -> str:
        self._journal.check()
        return f"{self._cluster}/{uuid.uuid4().hex}"


@functools.cache
def _watching(kind: type) -> type:
    """The same host, with a thread that watches the controller."""

    def begin(self: Any, controller: Any, deployment: Deployment, *arguments: Any) -> None:
        kind.__init__(self, deployment, *arguments)  # type: ignore[misc]
        config = deployment.config
        watched = self, config.name, controller, PATIENCE * config.router.worker_timeout
        threading.Thread(target=succession.watch_controller, args=watched, name="baton-watch", daemon=True).start()

    return type(kind.__name__, (kind,), {"__init__": begin})


class ControllerActor(Controller):
    """The controller in a process of its own. Ray builds it anew when that is lost."""

    def __init__(self, name: str) -> None:
        deployment = succession.deposited(name)
        deployment.enter()
        start_logging(deployment.config.log_level)
        super().__init__(deployment, RayRuntime(deployment.config.name))
        self.take_over()
