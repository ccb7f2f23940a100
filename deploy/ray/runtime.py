"""The controller's `Runtime` on Ray: its nodes, placement groups and actors."""

import asyncio
import inspect
import threading
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import ray

from baton.deploy.control.controller import Controller
from baton.deploy.control.nodes import Node
from baton.deploy.control.processes.encoding import Encoded
from baton.deploy.control.processes.runtime import Actor, Reservation
from baton.deploy.control.processes.supervision import TIMEOUTS_UNTIL_REPLACED
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.host import Host, start_logging
from baton.deploy.ray import actors, private, succession
from baton.errors import StartupError, UnavailableError

T = TypeVar("T")

_RESERVE_TIMEOUT_S = 20  # Ray grants free GPUs at once, but may take some seconds to get back those just released


class RayActor:
    def __init__(self, name: str, handle: Any, saved: succession.SavedItems) -> None:
        self.name = name
        self._handle = handle
        self._saved = saved

    async def call(self, method: Callable[..., T], *arguments: Any) -> T:
        if self._handle is None:
            raise UnavailableError("its process is gone")
        try:
            result: T = await getattr(self._handle, method.__name__).remote(*map(Encoded, arguments))
        except ray.exceptions.RayError as error:
            raise actors.cause_of(error) from None
        return result

    def kill(self) -> None:
        self._saved.leave_if_replaced()
        if self._handle:
            ray.kill(self._handle)


class RayRuntime:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._saved = succession.SavedItems(cluster)
        self.epoch = self._saved.epoch
        self.read = self._saved.read
        self.write = self._saved.write

    def attach(self, name: str) -> Actor:
        handle = None
        with suppress(ValueError):
            handle = ray.get_actor(name, succession.NAMESPACE)
        return RayActor(name, handle, self._saved)

    def end_all_but(self, actor_names: Collection[str], reservations: Collection[Reservation]) -> None:
        succession.end_all_but(self._cluster, {*actor_names, *reservations})

    def ask_for_nodes(self, gpus_of_workers: Sequence[float]) -> None:
        from ray.autoscaler.sdk import request_resources

        request_resources(bundles=[{"GPU": count} for count in gpus_of_workers])

    def renew_controller(self) -> None:
        ray.kill(ray.get_runtime_context().current_actor, no_restart=False)
        threading.Event().wait()  # the loop must take no more turns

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
        """Make a placement group of one bundle, and return its name."""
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
        self._saved.leave_if_replaced()
        with suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(reservation))

    def spawn(
        self,
        kind: type[Host],
        *arguments: Any,
        node_id: str,
        max_concurrency: int,
        reservation: Reservation | None = None,
    ) -> Actor:
        name = self._new_name()
        handle = actors.spawn(
            _actor_class(kind),
            ray.get_runtime_context().current_actor,
            *map(Encoded, arguments),
            node_id=node_id,
            group=reservation and ray.util.get_placement_group(reservation),
            max_concurrency=max_concurrency,
            name=name,
            namespace=succession.NAMESPACE,
            lifetime="detached",
        )
        return RayActor(name, handle, self._saved)

    def _new_name(self) -> str:
        self._saved.leave_if_replaced()
        return f"{self._cluster}/{uuid.uuid4().hex}"


def _actor_class(kind: type[Host]) -> type:
    """Derive a host that also watches the controller, and whose results another version of the code can read."""

    def begin(self: Host, controller: Any, deployment: Deployment, *arguments: Any) -> None:
        kind.__init__(self, deployment, *arguments)
        config = deployment.config
        watched = self, config.name, controller, TIMEOUTS_UNTIL_REPLACED * config.router.worker_timeout
        threading.Thread(target=succession.watch_controller, args=watched, name="baton-watch", daemon=True).start()

    def encoding_result(name: str) -> Callable[..., Encoded]:
        def method(self: Host, *arguments: Any) -> Encoded:
            return Encoded(getattr(kind, name)(self, *arguments))

        method.__name__ = name
        return method

    public = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
    return type(kind.__name__, (kind,), {"__init__": begin} | {name: encoding_result(name) for name in public})


class ControllerActor(Controller):
    """The controller in a process of its own. Ray builds it anew when that process is lost."""

    def __init__(self, cluster: str) -> None:
        deployment = succession.load_deployment(cluster)
        deployment.enter()
        super().__init__(deployment, RayRuntime(cluster))
        start_logging(self.deployment.config.log_level)
