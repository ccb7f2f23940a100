"""Run one service in this process. Ray's actors are these classes, but nothing here needs Ray."""

import asyncio
import gc
import logging
import os
import sys
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import uvloop

from baton import rpc
from baton.config import ClusterConfig
from baton.members import View
from baton.model import ModelDescription
from baton.trust import Certificate, Trust
from router.intake import Intake, IntakeSetup

T = TypeVar("T")
Stage = tuple[str, int, int]  # what a process is doing, parts done, parts in all

READY: Stage = "ready", 1, 1
_REACH_TIMEOUT_S = 10


@dataclass(frozen=True)
class Deployment:
    """All that any part of a cluster is built from."""

    config: ClusterConfig
    model: ModelDescription
    draft: ModelDescription | None
    intake: IntakeSetup
    trust: Trust
    certificate: Certificate | None  # of the front doors
    folder: str  # for this cluster's files, on every node
    home: str | None  # if Ray's processes have another one
    controller_address: str = ""
    controller_node: str = ""


def calm_garbage_collector() -> None:
    gc.collect()
    gc.freeze()  # or a full collection would walk every imported module in the middle of a stream
    # By default, a step of many streams would start several collections. The older generations come sooner to make
    # up for it, since every gRPC call leaves cycles.
    gc.set_threshold(20_000, 1, 1)


def start_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for package in ("baton", "ctx_worker", "gen_worker", "router", "deploy"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


class Host:
    """Its service has an event loop of its own, so Ray's threads can block.

    No method may be a coroutine: Ray would then run all of them in one thread, and `check` would wait for a load.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        if deployment.home:
            os.environ["HOME"] = deployment.home  # before anything that keeps a cache there is imported
        start_logging()
        # On SIGTERM Ray winds Python down, while our threads would go on taking calls that they cannot serve.
        threading._register_atexit(os._exit, 1)  # type: ignore[attr-defined]
        self._stage: Stage = "starting", 0, 1
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="baton-service", daemon=True).start()

    def check(self) -> Stage:
        """It answers only if the service's loop does."""
        return self._run(asyncio.sleep(0, self._stage))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class RouterHost(Host):
    def prepare(self) -> None:
        """Do the slow part of starting while the workers load."""
        import router.server  # noqa: F401

    def start(self, view: View, max_model_len: int, port: int, grpc_port: int) -> tuple[int, int, int]:
        """Returns its process id and its ports."""
        from router.server import serving
        from router.service import Router

        plan, config = self._deployment, self._deployment.config
        intake, self._open = Intake(plan.intake, plan.model, max_model_len), AsyncExitStack()

        async def serve() -> tuple[int, int, int]:
            self._router = Router(intake, view, config.router, config.engine_of("generation").block_size, plan.trust)
            controller = rpc.open_channel(plan.controller_address, plan.trust)
            doors = replace(config.router, port=port, grpc_port=grpc_port)
            ports = await self._open.enter_async_context(
                serving(self._router, doors, config.access, plan.certificate, controller)
            )
            return os.getpid(), ports.http, ports.grpc

        started = self._run(serve())
        calm_garbage_collector()
        self._stage = READY
        return started

    def follow(self, view: View) -> None:
        self._loop.call_soon_threadsafe(self._router.follow, view)

    def reach(self, view: View) -> list[str]:
        self.follow(view)
        return self._run(self._router.reach(_REACH_TIMEOUT_S))

    def settle(self, view: View, abort: bool) -> None:
        self.follow(view)
        self._run(self._router.settle(abort))

    def drain_workers(self, view: View) -> None:
        self.follow(view)
        self._run(self._router.drain_workers())

    def describe(self) -> dict[str, Any]:
        return self._run(self._router.describe())

    def stop(self) -> None:
        self._run(self._open.aclose())
