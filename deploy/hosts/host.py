"""What every process that runs a service has: an event loop, a log and an answer to the controller's checks."""

import asyncio
import ctypes
import gc
import logging
import signal
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from baton.deploy.deployment import Deployment

T = TypeVar("T")
Activity = tuple[str, int, int]  # what a process is doing, parts done, parts in all

STARTING: Activity = "starting", 0, 1
READY: Activity = "ready", 1, 1


def calm_garbage_collector() -> None:
    gc.collect()
    gc.freeze()  # or a full collection would walk every imported module in the middle of a stream
    # By default, a step of many streams would start several collections. The older generations come sooner to make
    # up for it, since every gRPC call leaves cycles.
    gc.set_threshold(20_000, 1, 1)


def trim_heap() -> None:
    """Return freed memory to the system. Only glibc has this call, and keeps that memory otherwise."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def start_logging(level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("baton")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level.upper())


class Host:
    """The object that the controller calls in a process. Its service has its own event loop, so these calls may block.

    No method may be a coroutine: Ray would then run all of them in one thread, and `check` would wait for a load.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        deployment.enter()
        start_logging(deployment.config.log_level)
        # On SIGTERM Ray winds Python down, while our threads would go on taking calls that they cannot serve.
        # Ray runs a constructor in the main thread, the only one that may set this.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._activity = STARTING
        self.num_checks = 0  # if this stops growing, the controller has died or frozen
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="baton-service", daemon=True).start()

    def check(self) -> Activity:
        """Tell the controller what the process is doing. The answer comes only if the service's loop runs."""
        self.num_checks += 1
        return self._run(asyncio.sleep(0, self._activity))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
