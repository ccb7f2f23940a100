"""Every private name of Ray's that Baton uses. A test says so when a release of Ray drops one.

Each is imported when it is called for, since Ray must be confined before it is imported.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

_NAMESPACE = b"baton"


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Return what each node has free. The public way to ask needs Ray's dashboard."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def keep_files_in(folder: str) -> dict[str, Any]:
    """Return the argument of `ray.init` that has Ray keep its files in `folder`."""
    return {"_temp_dir": folder}


@contextmanager
def own_sessions() -> Iterator[None]:
    """Start Ray's processes in sessions of their own. In ours, a SIGTERM to the group would end them mid-drain."""
    import ray._private.services

    services: Any = ray._private.services
    usual = services.ConsolePopen
    if sys.platform == "linux":  # elsewhere, Ray needs the group to end its processes when ours is killed
        services.ConsolePopen = partial(usual, start_new_session=True)
    try:
        yield
    finally:
        services.ConsolePopen = usual


@contextmanager
def without_idle_helpers() -> Iterator[None]:
    """Start neither Ray's autoscaler nor its server for the dashboard, which it runs even without a dashboard.

    On one machine they have nothing to do, but would take a second to start, and 130 MB.
    """
    from ray._private.node import Node

    usual = {name: getattr(Node, name) for name in ("start_monitor", "start_api_server")}
    for name in usual:
        setattr(Node, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name, method in usual.items():
            setattr(Node, name, method)


def kv_store() -> Any:
    """Give access to the keys and values that Ray's head keeps, with `get`, `put` and `delete`."""
    from ray.experimental import internal_kv as kv

    return SimpleNamespace(
        get=partial(kv._internal_kv_get, namespace=_NAMESPACE),
        put=partial(kv._internal_kv_put, namespace=_NAMESPACE),
        delete=partial(kv._internal_kv_del, namespace=_NAMESPACE),
    )
