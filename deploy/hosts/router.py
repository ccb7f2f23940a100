"""A router's process."""

import os
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from baton.deploy.hosts.host import READY, Host, calm_garbage_collector
from baton.router.intake.intake import Intake
from baton.transport import rpc
from baton.transport.members import UpdateMode, View

_REACH_TIMEOUT_S = 10


class RouterHost(Host):
    def prepare(self) -> None:
        """Do the slow part of starting while the workers load."""
        import baton.router.server  # noqa: F401

    def start(
        self, view: View, max_model_len: int, port: int, grpc_port: int, is_successor: bool
    ) -> tuple[int, int, int]:
        """Returns its process id and its ports."""
        from baton.router.server import serving
        from baton.router.service import Router

        deployment = self._deployment
        config = deployment.config
        intake = Intake(deployment.intake, deployment.model, max_model_len)
        self._open = AsyncExitStack()

        async def serve() -> tuple[int, int, int]:
            self._router = Router(
                intake, view, config.router, config.engine_of("generation").block_size, deployment.trust
            )
            picked = port, grpc_port
            if not is_successor:  # a router's ports are shared, so listening on another cluster's would not fail
                with rpc.listen(config.router.host, port) as free, rpc.listen(config.router.host, grpc_port) as other:
                    picked = free.getsockname()[1], other.getsockname()[1]
            listening = replace(config.router, port=picked[0], grpc_port=picked[1])
            self._grpc_port = listening.grpc_port
            deployment.made_keys.store(listening.host, listening.grpc_port)
            ports = await self._open.enter_async_context(
                serving(self._router, listening, deployment.access, deployment.certificate, shares_ports=True)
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

    def settle(self, view: View, mode: UpdateMode) -> None:
        self.follow(view)
        self._run(self._router.settle(mode))

    def await_unkeepable(self, view: View) -> None:
        self.follow(view)
        self._run(self._router.await_unkeepable())

    def old_adapters_in_use(self, view: View) -> set[str]:
        self.follow(view)
        return self._run(self._router.old_adapters_in_use())

    def drain_workers(self, view: View) -> None:
        self.follow(view)
        self._run(self._router.drain_workers())

    def describe(self) -> dict[str, Any]:
        return self._run(self._router.describe())

    def leave(self) -> None:
        """Take no more connections, and let the running requests finish."""
        from baton.router.server import LEAVING_S

        self._router.is_leaving = True
        self._run(self._open.aclose())
        self._run(self._router.await_replies(LEAVING_S))  # the call of an earlier controller may be doing the stop

    def stop(self) -> None:
        """The cluster is going down."""
        self._run(self._open.aclose())
        self._deployment.forget_keys(self._grpc_port)
