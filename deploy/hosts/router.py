"""A router's process, as the controller calls it."""

import os
import threading
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from baton.concurrency import until
from baton.config import RouterConfig
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.host import READY, Host, calm_garbage_collector, trim_heap
from baton.router.intake.intake import Intake
from baton.transport import rpc
from baton.transport.members import RouterReport, View

_LONGEST_FOLLOW_S = 1  # so that a call which a lost controller has left behind gives its thread back


class Opened(NamedTuple):
    pid: int
    port: int
    grpc_port: int


class RouterHost(Host):
    """A new controller may repeat any call that the lost one had made, so each is safe to repeat."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self._doors = AsyncExitStack()
        self._opened: Opened | None = None
        self._opening_or_closing = threading.Lock()

    def prepare(self) -> None:
        """Do the slow part of starting, which needs no worker."""
        import baton.router.server  # noqa: F401

    def open(self, view: View, max_model_len: int, port: int, grpc_port: int, is_successor: bool) -> Opened:
        """Start the router, and listen on both ports. A successor shares them with the router that it replaces."""
        from baton.router.server import serving
        from baton.router.service import Router

        deployment = self._deployment

        async def serve(intake: Intake) -> Opened:
            config = replace(deployment.config.router, port=port, grpc_port=grpc_port)
            if not is_successor:
                config = _with_free_ports(config)
            block_size = deployment.config.engine_of("generation").block_size
            self._router = Router(intake, view, config, block_size, deployment.trust)
            deployment.made_keys.store(config.host, config.grpc_port)
            await self._doors.enter_async_context(
                serving(self._router, config, deployment.access, deployment.certificate, shares_ports=True)
            )
            return Opened(os.getpid(), config.port, config.grpc_port)

        with self._opening_or_closing:
            if self._opened is None:
                self._opened = self._run(serve(Intake(deployment.intake, deployment.model, max_model_len)))
                calm_garbage_collector()
                trim_heap()
                self._activity = READY
            return self._opened

    def follow(self, view: View, last_report: RouterReport | None) -> RouterReport:
        """Have the router follow `view`. Return what stands in its way, as soon as that differs from `last_report`."""

        async def follow() -> RouterReport:
            router = self._router
            router.follow(view)
            await until(lambda: router.view != view or router.report() != last_report, _LONGEST_FOLLOW_S)
            return router.report()

        return self._run(follow())

    def describe(self) -> dict[str, Any]:
        return self._run(self._router.describe())

    def leave(self) -> None:
        """Take no more connections, and let the running requests and admin calls finish."""
        self._router.is_leaving = True
        with self._opening_or_closing:
            self._run(self._doors.aclose())

    def stop(self) -> None:
        """Close both doors, since the cluster is going down."""
        with self._opening_or_closing:
            self._run(self._doors.aclose())
        if self._opened:
            self._deployment.forget_keys(self._opened.grpc_port)


def _with_free_ports(config: RouterConfig) -> RouterConfig:
    """Pick any port that is 0, and refuse one that is taken. A router shares its ports, so it would not notice."""
    with rpc.listen(config.host, config.port) as for_http, rpc.listen(config.host, config.grpc_port) as for_grpc:
        return replace(config, port=for_http.getsockname()[1], grpc_port=for_grpc.getsockname()[1])
