"""The Admin service of a router. It describes the cluster itself, and passes changes to the controller."""

from collections.abc import AsyncIterable, Iterable
from typing import Any

from baton.errors import UnavailableError
from baton.router.service import Router
from baton.transport import rpc
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import AdminStub


class AdminService:
    def __init__(self, router: Router, controller: Any) -> None:
        """`controller` is a channel, or None for a router with a fixed list of workers."""
        self._router = router
        self._stub = controller and AdminStub(controller)

    async def forward(self, method: str, request: Any) -> pb.ChangeResponse:
        if self._stub is None:
            raise UnavailableError("this router has no controller")
        with rpc.open_call(getattr(self._stub, method)(request)) as call:
            response: pb.ChangeResponse = await call
            return response

    @rpc.handler
    async def GetCluster(self, request: pb.GetClusterRequest, context: rpc.Context) -> pb.Cluster:
        info = await self._router.describe()
        workers = map(_worker_info, info.pop("workers"))
        return pb.Cluster(**info, workers=workers)

    @rpc.handler
    async def Scale(self, request: pb.ScaleRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await self.forward("Scale", request)

    @rpc.handler
    async def UpdateWeights(self, parts: AsyncIterable[Any] | Iterable[Any], context: rpc.Context) -> pb.ChangeResponse:
        return await self.forward("UpdateWeights", parts)

    @rpc.handler
    async def Sleep(self, request: pb.SleepRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await self.forward("Sleep", request)

    @rpc.handler
    async def Wake(self, request: pb.WakeRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await self.forward("Wake", request)


def _worker_info(worker: dict[str, Any]) -> pb.WorkerInfo:
    fields = pb.WorkerInfo.DESCRIPTOR.fields_by_name
    stats = {name: value for name, value in worker.items() if name not in fields and value is not None}
    return pb.WorkerInfo(**{name: value for name, value in worker.items() if name in fields}, figures=stats)
