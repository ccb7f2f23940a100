"""Run one service in this process. Ray's actors are these classes, but nothing here needs Ray."""

import asyncio
import gc
import os
import sys
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import uvloop

from baton.config import ClusterConfig, Member, Role
from baton.engine.cores import Seat
from baton.model import ModelDescription
from router.intake import Intake, IntakeSetup

T = TypeVar("T")
Stage = tuple[str, int, int]  # what a worker is doing, parts done, parts in all

_SWITCH_INTERVAL_S = 0.0005  # how long the engine's thread can wait for the GIL


@dataclass(frozen=True)
class Deployment:
    """All that any part of a cluster is built from."""

    config: ClusterConfig  # with the pool sized
    model: ModelDescription
    draft: ModelDescription | None
    intake: IntakeSetup
    home: str


def calm_garbage_collector() -> None:
    gc.collect()
    gc.freeze()  # or a full collection would walk every imported module in the middle of a stream
    gc.set_threshold(20_000)  # by default, a step of many streams would start several collections


class _Host:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        os.environ["HOME"] = deployment.home  # before anything that keeps a cache there is imported
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="baton-service", daemon=True).start()

    def _start(self, starting: Coroutine[Any, Any, T]) -> T:
        result = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        calm_garbage_collector()
        return result


class WorkerHost(_Host):
    _stage: Stage = ("starting", 0, 1)

    def start(self, worker_id: str, role: Role, seat: Seat) -> Member:
        from baton.engine.loading import load_backend
        from ctx_worker import service as context
        from gen_worker import service as generation

        def report(*stage: Any) -> None:
            self._stage = stage

        plan = self._deployment
        backend = load_backend(role, plan.model, plan.config.engine, plan.draft, seat, report)
        sys.setswitchinterval(_SWITCH_INTERVAL_S)

        async def serve() -> str:
            backend.start()
            self._server, address = await (context.serve if role == "context" else generation.serve)(backend)
            return address

        return Member(worker_id, role, os.getpid(), self._start(serve()))

    def stage(self) -> Stage:
        return self._stage


class RouterHost(_Host):
    def prepare(self) -> None:
        """Do the slow part of starting while the workers load."""
        import router.server  # noqa: F401

        plan = self._deployment
        assert plan.config.engine.max_model_len
        self._intake = Intake(plan.intake, plan.model, plan.config.engine.max_model_len)

    def start(self, members: list[Member]) -> tuple[str, str]:
        """Returns the HTTP and gRPC addresses."""
        from router.server import serving
        from router.service import Router

        config = self._deployment.config
        self._open = AsyncExitStack()

        async def serve() -> tuple[str, str]:
            router = Router(self._intake, members, config.router, config.engine.block_size)
            addresses = await self._open.enter_async_context(serving(router, config.router))
            return addresses.http, addresses.grpc

        return self._start(serve())

    def stay(self) -> None:
        """Block for as long as this process lives."""
        threading.Event().wait()
