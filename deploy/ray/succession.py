"""How one controller follows another. Ray starts a new one whenever the process dies.

Ray does not notice a frozen process. But the controller calls `check` on every worker and router once a second, so
those notice when the calls stop, and one of them has Ray kill it.

All of a cluster's keys, actors and placement groups have names that start with its own and a slash.
"""

import itertools
import logging
import os
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, get_args

import ray

from baton.deploy.control.processes import encoding
from baton.deploy.control.processes.runtime import SavedItem
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.host import Host
from baton.deploy.ray import private
from baton.deploy.ray.head import Head, result_of

logger = logging.getLogger(__name__)

NAMESPACE = "baton-members"
_STARTING_S = 120  # the time that a new controller may take to start


class SavedItems:
    """Keeps the journal and the settings in Ray's head. Building one begins the next epoch, with a copy of the last.

    Each controller writes under its own epoch, so nobody reads what a replaced controller still writes.
    """

    def __init__(self, cluster: str, head: Head) -> None:
        self._cluster = cluster
        self._head = head
        self._last_write: Future[None] | None = None
        self._store = private.kv_store()
        self.epoch = latest_epoch(cluster) + 1
        for key in get_args(SavedItem):
            if (value := self._store.get(self._key(key, self.epoch - 1))) is not None:
                self._store.put(self._key(key, self.epoch), value)
        self._store.put(f"{cluster}/epoch", str(self.epoch))
        self._store.delete(self._key("", self.epoch - 1), del_by_prefix=True)

    def leave_if_replaced(self) -> None:
        if latest_epoch(self._cluster) != self.epoch:
            logger.error("controller %d has been replaced, and leaves", self.epoch)
            os._exit(1)

    def read(self, item: SavedItem) -> bytes | None:
        data: bytes | None = self._store.get(self._key(item, self.epoch))
        return data

    def write(self, item: SavedItem, data: bytes) -> None:
        def write() -> None:
            while True:  # nothing may follow a write that has failed
                try:
                    self.leave_if_replaced()
                    self._store.put(self._key(item, self.epoch), data)
                    return
                except Exception as error:
                    logger.warning("Ray's head did not take the %s, which is sent again: %s", item, error)
                    time.sleep(1)

        self._last_write = self._head.call(write)

    def has_written(self) -> bool:
        return self._last_write is None or self._last_write.done()

    async def until_written(self) -> None:
        if self._last_write:
            await result_of(self._last_write)

    def _key(self, item: str, epoch: int) -> str:
        return f"{self._cluster}/{epoch}/{item}"


def save_deployment(deployment: Deployment) -> None:
    """Keep it for every controller. As an actor's argument it would lie in the launcher's memory, and go with that."""
    private.kv_store().put(f"{deployment.config.name}/deployment", encoding.encode(deployment))


def load_deployment(cluster: str) -> Deployment:
    return encoding.decode(private.kv_store().get(f"{cluster}/deployment"), Deployment)


def latest_epoch(cluster: str) -> int:
    return int(private.kv_store().get(f"{cluster}/epoch") or 0)


def watch_controller(host: Host, cluster: str, controller: Any, patience_s: float) -> None:
    """Run in a thread of every worker and router. Ray replaces a controller that dies, but not one that is frozen."""
    while True:
        with suppress(ray.exceptions.RayError):
            _watch_silence(host, cluster, controller, patience_s)


def _watch_silence(host: Host, cluster: str, controller: Any, patience_s: float) -> None:
    """Return once the controller calls `check` again. Count ticks, so that a pause of this process accuses nobody."""
    num_checks = host.num_checks
    silent_epoch = 0
    for silent_s in itertools.count(1):
        time.sleep(1)
        if host.num_checks != num_checks:
            return
        if silent_s == 2:  # the controller checks every second, so the silence has just begun
            silent_epoch = latest_epoch(cluster)
        if silent_s % round(patience_s) == 0:
            epoch = latest_epoch(cluster)
            is_overdue = silent_s > _STARTING_S
            may_be_starting = epoch != silent_epoch and not is_overdue
            if may_be_starting or _answers(controller, patience_s / 2, is_overdue):
                continue
            if host.num_checks == num_checks:
                _accuse(cluster, controller, epoch)


def _answers(controller: Any, timeout_s: float, is_overdue: bool) -> bool:
    try:
        ray.get(controller.stages.remote(), timeout=timeout_s)
    except ray.exceptions.ActorUnavailableError:  # Ray is starting the next
        return not is_overdue
    except ray.exceptions.GetTimeoutError:
        return False
    return True


def _accuse(cluster: str, controller: Any, epoch: int) -> None:
    """Have Ray replace a silent controller. Many processes notice at once, and only the first may kill it."""
    accusation = f"{cluster}/{epoch}/accused/{int(time.time() / _STARTING_S)}"
    if latest_epoch(cluster) != epoch:
        return
    was_accused_already = private.kv_store().put(accusation, b"1", overwrite=False)
    if not was_accused_already:
        logger.warning("controller %d is silent, and is replaced", epoch)
        ray.kill(controller, no_restart=False)


def end_all_but(cluster: str, kept: Collection[str]) -> None:
    """End the cluster's actors and placement groups, but for the `kept` ones."""
    for each in ray.util.list_named_actors(all_namespaces=True):
        if each["namespace"] == NAMESPACE and each["name"].startswith(f"{cluster}/") and each["name"] not in kept:
            with suppress(ValueError):  # it has gone by itself
                ray.kill(ray.get_actor(each["name"], NAMESPACE))
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(f"{cluster}/") and group["name"] not in kept and group["state"] != "REMOVED":
            ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))


def cluster_names() -> set[str]:
    """Name the clusters that have a worker or a router."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    return {each["name"].partition("/")[0] for each in actors if each["namespace"] == NAMESPACE}


def remove_cluster(cluster: str, controller: Any = None) -> None:
    if controller:
        ray.kill(controller)
    private.kv_store().delete(f"{cluster}/", del_by_prefix=True)
    end_all_but(cluster, kept=())
