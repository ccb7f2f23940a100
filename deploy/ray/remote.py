"""Joining a Ray cluster that exists, and finding a deployment on it."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from typing import Any

from baton.errors import NotFoundError, StartupError, UnavailableError

_NAMESPACE = "baton"
_CONNECT_TIMEOUT_S = 5


@contextmanager
def joined(address: str) -> Iterator[None]:
    """It never starts a Ray, and errors of Baton's actors come out as they were raised."""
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
    """Ray would try a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port) < 2**16):
        raise StartupError(f"--address must be auto or the HOST:PORT of Ray's head, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"no Ray cluster answers at {address}: {error}") from None


def is_this_machine() -> bool:
    """Whether the cluster is one node, whose GPUs are those that this process sees."""
    import ray

    from baton.engine.devices import count_gpus

    nodes = [node for node in ray.nodes() if node["Alive"]]
    return len(nodes) == 1 and nodes[0]["Resources"].get("GPU", 0) == count_gpus()


def deployment_names() -> list[str]:
    import ray

    return sorted(ray.util.list_named_actors())


def find_controller(name: str | None) -> tuple[str, Any]:
    """Without a name, the only one. Returns its name too."""
    import ray

    names = deployment_names()
    if name is None and len(names) == 1:
        (name,) = names
    if not names:
        raise NotFoundError("nothing is deployed on this Ray cluster: run `baton up`")
    if name is None or name not in names:
        raise NotFoundError(f"--name must be one of the deployments here: {', '.join(names)}")
    return name, ray.get_actor(name)


def ask(controller: Any, method: str, *arguments: Any) -> Any:
    """A call that does no harm if it is made twice, so it waits for a controller that is being replaced."""
    import ray

    from baton.deploy.ray.actors import cause_of

    try:
        return ray.get(getattr(controller, method).options(max_task_retries=-1).remote(*arguments))
    except ray.exceptions.RayError as error:
        raise cause_of(error) from None
