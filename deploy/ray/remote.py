"""Joining a Ray cluster that exists, and finding a deployment on it."""

import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import chdir, contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from baton.errors import NotFoundError, StartupError, UnavailableError

P = ParamSpec("P")
T = TypeVar("T")

_NAMESPACE = "baton"
_CONNECT_TIMEOUT_S = 5


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Join a Ray cluster, and never start one. Errors of Baton's actors leave the block as they were raised."""
    if address != "auto":
        _knock(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    from baton.deploy.ray.actors import cause_of

    try:
        with chdir("/"):  # Ray puts the working directory on its workers' import path
            ray.init(address, namespace=_NAMESPACE, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise UnavailableError(
            f"cannot join a Ray cluster at {address}: {' '.join(str(error).split())} "
            "For a cluster under `baton serve`, use --router."
        ) from None
    try:
        yield
    except ray.exceptions.RayError as error:
        raise cause_of(error) from None
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Refuse an address at which nothing listens, which Ray would try for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port) < 2**16):
        raise StartupError(f"--address must be auto or the HOST:PORT of Ray's head, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"no Ray cluster answers at {address}: {error}") from None


def is_this_machine() -> bool:
    """Tell whether the cluster is one node, whose GPUs are those that this process sees."""
    import ray

    from baton.engine.devices import count_gpus

    nodes = [node for node in ray.nodes() if node["Alive"]]
    return len(nodes) == 1 and nodes[0]["Resources"].get("GPU", 0) == count_gpus()


def deployment_names() -> list[str]:
    import ray

    return sorted(ray.util.list_named_actors())


def find_controller(name: str | None) -> tuple[str, Any]:
    """Return the name and the controller of a deployment. Without a `name`, there must be only one."""
    import ray

    names = deployment_names()
    if name is None and len(names) == 1:
        (name,) = names
    if not names:
        raise NotFoundError("nothing is deployed on this Ray cluster: run `baton up`")
    if name is None or name not in names:
        raise NotFoundError(f"--name must be one of the deployments here: {', '.join(names)}")
    return name, ray.get_actor(name)


def ask(
    controller: Any, method: Callable[Concatenate[Any, P], Awaitable[T]], /, *arguments: P.args, **keywords: P.kwargs
) -> T:
    """Call a method of `Controller`. Ray repeats the call to its successor, so a change must be given an id."""
    import ray

    from baton.deploy.ray.actors import cause_of

    remote = getattr(controller, method.__name__).options(max_task_retries=-1).remote
    try:
        result: T = ray.get(remote(*arguments, **keywords))
    except ray.exceptions.RayError as error:
        raise cause_of(error) from None
    return result
