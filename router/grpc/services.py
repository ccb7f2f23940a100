"""What the gRPC front door offers beside inference: administration, health and reflection."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.router.admin import AdminService
from baton.router.grpc.inference import SERVICE_NAME, InferenceService
from baton.router.service import Router
from baton.v1.admin_pb2_grpc import add_AdminServicer_to_server

_HEALTH_POLL_S = 0.25


def add_services(server: grpc.aio.Server, router: Router, admin: AdminService) -> asyncio.Task[None]:
    """Add the services to a server, and return the task that keeps the health service current."""
    checks = health.aio.HealthServicer()
    InferenceService(router).add_to(server)
    add_AdminServicer_to_server(admin, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [SERVICE_NAME, "baton.v1.Batch", "baton.v1.Admin", health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    return asyncio.create_task(_report_health(checks, router))


async def _report_health(checks: Any, router: Router) -> None:
    statuses = health_pb2.HealthCheckResponse
    reported = None
    while True:
        if router.healthy != reported:
            reported = router.healthy
            for service in ("", SERVICE_NAME):
                await checks.set(service, statuses.SERVING if reported else statuses.NOT_SERVING)
        await asyncio.sleep(_HEALTH_POLL_S)
