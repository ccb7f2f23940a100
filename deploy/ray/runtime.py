"""The controller's `Runtime` on Ray: its nodes, placement groups and actors."""

import asyncio
import inspect
import logging
import math
import threading
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import ray

from baton.deploy.control.controller import Controller
from baton.deploy.control.nodes import Node
from baton.deploy.control.processes.encoding import Encoded
from baton.deploy.control.processes.runtime import Actor, Reservation
from baton.deploy.control.processes.supervision import TIMEOUTS_UNTIL_REPLACED
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.host import Host, start_logging
from baton.deploy.hosts.router import RouterHost
from baton.deploy.ray import actors, private, succession
from baton.deploy.ray.head import Head, result_of
from baton.deploy.ray.link import RayLink
from baton.errors import StartupError, UnavailableError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RESERVE_TIMEOUT_S = 20  # Ray grants free GPUs at once, but may take some seconds to get back those just released
_RESERVE_POLL_S = 0.1
_WARN_AFTER_S = 5  # of silence from Ray's head
_QUESTIONS = Host.check, RouterHost.describe  # they change nothing, so they need not wait for the journal


class RayActor:
    def __init__(self, name: str, handle: Future[Any], head: Head, saved: succession.SavedItems) -> None:
        self.name = name
        self._handle = handle  # its result is None if the actor is gone
        self._head = head
        self._saved = saved
        self._has_answered = False

    async def call(self, method: Callable[..., T], *arguments: Any) -> T:
        if method not in _QUESTIONS:
            await self._saved.until_written()
        try:
            if (handle := await result_of(self._handle)) is None:
                raise UnavailableError("its process is gone")
            result: T = await getattr(handle, method.__name__).remote(*map(Encoded, arguments))
        except ray.exceptions.RayError as error:
            raise actors.cause_of(error) from None
        self._has_answered = True
        return result

    def is_held_up(self) -> bool:
        return not self._has_answered and self._head.is_away()

    def kill(self) -> None:
        def kill() -> None:
            self._saved.leave_if_replaced()
            if not self._handle.exception() and (handle := self._handle.result()):
                ray.kill(handle)

        self._head.call(kill)

    def link(self) -> RayLink:
        return RayLink(self.name)


class RayRuntime:
    """Whatever needs Ray's head goes through `Head`, but for what a controller does only as it starts or ends."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._head = Head()
        self._saved = succession.SavedItems(cluster, self._head)
        self._known_nodes = _living_nodes()
        self.epoch = self._saved.epoch
        self.read = self._saved.read
        self.write = self._saved.write
        self.has_written = self._saved.has_written

    async def until_ready(self) -> None:
        answer = asyncio.wrap_future(self._head.submit(partial(succession.latest_epoch, self._cluster)))
        await asyncio.wait([answer], timeout=_WARN_AFTER_S)
        if not answer.done():
            logger.warning("Ray's head does not answer: serving goes on, but changes and new processes wait for it")
            await asyncio.wait([answer])
            logger.warning("the wait for Ray's head is over")
        answer.result()

    def attach(self, name: str) -> Actor:
        def find() -> Any:
            with suppress(ValueError):
                return ray.get_actor(name, succession.NAMESPACE)

        return RayActor(name, self._head.call(find), self._head, self._saved)

    def end_all_but(self, actor_names: Collection[str], reservations: Collection[Reservation]) -> None:
        succession.end_all_but(self._cluster, {*actor_names, *reservations})

    def ask_for_nodes(self, gpus_of_stages: Sequence[float]) -> None:
        from ray.autoscaler.sdk import request_resources

        asked = self._head.call(partial(request_resources, bundles=[{"GPU": count} for count in gpus_of_stages]))
        if asked.done():
            asked.result()  # the autoscaler tries again after an error

    def renew_controller(self) -> None:
        ray.kill(ray.get_runtime_context().current_actor, no_restart=False)
        threading.Event().wait()  # the loop must take no more turns

    def nodes(self) -> list[Node]:
        def refresh() -> None:
            self._known_nodes = _living_nodes()

        self._head.call(refresh)
        return [replace(node, roles=[]) for node in self._known_nodes]  # copies, since callers book workers on them

    def this_node(self) -> tuple[str, str]:
        return actors.this_node(), ray.util.get_node_ip_address()

    async def reserve_gpus(self, node: Node, gpus: float) -> Reservation:
        """Make a placement group of one bundle, and return its name."""
        name = self._new_name()

        def create() -> Any:
            self._saved.leave_if_replaced()
            on_node = [{"ray.io/node-id": node.id}]
            bundles = [{"GPU": gpus}]
            return ray.util.placement_group(bundles, name=name, lifetime="detached", bundle_label_selector=on_node)

        try:
            if not await self._is_granted(await result_of(self._head.submit(create))):
                raise StartupError(f"Ray did not grant {gpus:g} GPUs on {node.ip} in {_RESERVE_TIMEOUT_S} s")
        except BaseException:
            self.release_gpus(name)
            raise
        return name

    async def _is_granted(self, group: Any) -> bool:
        """Count the head's answers and not the clock's time, so that no reservation fails while the head is away."""
        for _ in range(round(_RESERVE_TIMEOUT_S / _RESERVE_POLL_S)):
            table = await result_of(self._head.submit(partial(ray.util.placement_group_table, group)))
            if table["state"] == "CREATED":
                return True
            await asyncio.sleep(_RESERVE_POLL_S)
        return False

    def release_gpus(self, reservation: Reservation) -> None:
        def release() -> None:
            self._saved.leave_if_replaced()
            with suppress(ValueError):
                ray.util.remove_placement_group(ray.util.get_placement_group(reservation))

        self._head.call(release)

    def spawn(
        self,
        kind: type[Host],
        *arguments: Any,
        node_id: str,
        max_concurrency: int,
        reservation: Reservation | None = None,
    ) -> Actor:
        name = self._new_name()
        controller = ray.get_runtime_context().current_actor

        def spawn() -> Any:
            self._saved.leave_if_replaced()
            return actors.spawn(
                _actor_class(kind),
                controller,
                *map(Encoded, arguments),
                node_id=node_id,
                group=reservation and ray.util.get_placement_group(reservation),
                max_concurrency=max_concurrency,
                name=name,
                namespace=succession.NAMESPACE,
                lifetime="detached",
            )

        return RayActor(name, self._head.call(spawn), self._head, self._saved)

    def _new_name(self) -> str:
        return f"{self._cluster}/{uuid.uuid4().hex}"


def _living_nodes() -> list[Node]:
    free = private.free_resources_by_node()
    return [
        Node(
            id=each["NodeID"],
            ip=each["NodeManagerAddress"],
            cpus=each["Resources"].get("CPU", 0),
            gpus=each["Resources"].get("GPU", 0),
            free_gpus=free.get(each["NodeID"], {}).get("GPU", 0),
            memory_bytes=each["Resources"].get("memory") or math.inf,
        )
        for each in sorted(ray.nodes(), key=lambda each: each["NodeManagerAddress"])
        if each["Alive"]
    ]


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
