"""What the controller asks of Ray: its nodes, placement groups, and actors that it can give up on."""

import asyncio
import logging
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # the public way needs Ray's dashboard
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from baton.errors import BatonError, StartupError, UnavailableError
from baton.interrupts import Interruptible
from deploy.nodes import Node

logger = logging.getLogger(__name__)

_RESERVE_TIMEOUT_S = 20
_CHECK_S = 0.25
_REST_S = 1  # between checks of a process that serves: each takes processor time from the model
_LOADING_S = 60  # more patience while a process imports or loads, which can hold the GIL for long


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


class Process:
    """A watched actor. Once it is lost, its calls raise `UnavailableError`, even if Ray has yet to notice."""

    def __init__(self, actor: Any, patience_s: float) -> None:
        self._actor, self._patience_s = actor, patience_s
        self._calls: set[Interruptible] = set()
        self._loss: str | None = None
        self.silent = False  # its node may be what is wrong
        self.stage = "starting", 0, 1
        self._watching = asyncio.create_task(self._watch())

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._loss:
            raise UnavailableError(self._loss)
        async with Interruptible() as call:
            self._calls.add(call)
            try:
                return await getattr(self._actor, method).remote(*arguments)
            except ray.exceptions.RayError as error:
                raise cause_of(error) from None
            finally:
                self._calls.remove(call)

    async def lost(self) -> str:
        await asyncio.wait([self._watching])
        return self._loss or ""

    def end(self, reason: str) -> None:
        if self._loss is None:
            self._loss = reason
            self._watching.cancel()
            ray.kill(self._actor)
            for call in self._calls:
                call.interrupt(UnavailableError(reason))

    async def _watch(self) -> None:
        try:
            while True:
                self.stage = await self._check()
                await asyncio.sleep(_REST_S if self.stage[0] == "ready" else _CHECK_S)
        except Exception as error:
            self.end(str(error))

    async def _check(self) -> Any:
        """It counts ticks, so that a pause of the controller itself loses no process."""
        checking = asyncio.ensure_future(self.call("check"))
        checking.add_done_callback(lambda task: task.cancelled() or task.exception())
        patience_s = self._patience_s + _LOADING_S * (self.stage[0] != "ready")
        for _ in range(round(patience_s / _CHECK_S)):
            if (await asyncio.wait([checking], timeout=_CHECK_S))[0]:
                return checking.result()
        self.silent = True
        raise UnavailableError(f"it has been silent for {patience_s:g} s")
