"""A private Ray on this machine that talks to nothing but loopback."""

import logging
import os
import secrets
import site
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import psutil

from baton.deploy.ray import private
from baton.storage.temporary import temporary_folder

_EXIT_TIMEOUT_S = 5
_OBJECT_STORE_BYTES = 80 * 2**20  # about Ray's least: no request passes through it


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    saved = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name)
        os.environ.update({name: saved[name] for name in values if name in saved})


def confining_home(folder: Path) -> dict[str, str]:
    """Return the environment for Ray's own processes.

    Ray queries cloud metadata addresses, even with usage statistics off, unless `~/ray_bootstrap_config.yaml`
    names a provider. So they get a home of their own that has the file, and Baton's actors take the real one back.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def local_ray() -> Iterator[Path]:
    """Run Ray until the block ends, and leave no process behind. Yields a folder that lasts as long."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before it could be confined to loopback")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.pop("RAY_REDIS_ADDRESS", None)  # or this Ray would share its state with the cluster that uses that Redis
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ.update(RAY_worker_niceness="0")  # by default, any busy program would starve the workers
    os.environ.update(RAY_worker_maximum_startup_concurrency="8")  # without CPUs, Ray starts one process at a time
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or it would hide lines that differ only in their numbers
    os.environ.setdefault("RAY_COLOR_PREFIX", str(int(sys.stderr.isatty())))
    # Any local user can reach loopback. What the shell says of tokens is meant for another Ray cluster.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    import ray

    # Ray's sockets live in here, and a socket's path must be short.
    with temporary_folder(Path(os.environ.get("RAY_TMPDIR", "/tmp"))) as folder:
        others = set(psutil.Process().children(recursive=True))
        try:
            # Ray puts the working directory on its workers' import path, where a user's module could hide a library.
            with (
                _environment(**confining_home(folder)),
                chdir(folder),
                private.own_sessions(),
                private.without_idle_helpers(),
            ):
                ray.init(
                    address="local",
                    num_cpus=0,  # Baton divides the cores itself, and Ray would start an idle process for each
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    **private.keep_files_in(str(folder)),
                )
            yield folder
        finally:
            started = [process for process in psutil.Process().children(recursive=True) if process not in others]
            ray.shutdown()
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, _EXIT_TIMEOUT_S)
