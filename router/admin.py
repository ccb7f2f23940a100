"""The Admin service of a router. It describes the cluster itself, and passes changes on to the controller.

Every change carries an id. If the controller is lost before it answers, the router repeats the call to its successor,
which finds that id in the journal and gives the real outcome. So a caller does not notice the loss.
"""

import asyncio
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from baton.errors import BatonError, ConnectionLostError, InvalidRequestError, UnavailableError
from baton.router.service import Router
from baton.transport import rpc
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import AdminStub

T = TypeVar("T")
Send = Callable[[AdminStub], Awaitable[T]]  # makes one call to the controller
Part = TypeVar("Part", pb.UpdateWeightsRequest, pb.LoadLoraAdapterRequest)

_RETRY_S = 0.2
_SUCCESSION_S = 180  # Ray notices a lost node within a minute, and a new controller may take two to start


class AdminService:
    """Serves both front doors: gRPC calls its handlers, and HTTP the methods that they call."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def scale(self, request: pb.ScaleRequest) -> pb.ChangeResponse:
        _give_an_id(request)
        return await self.forward(lambda controller: controller.Scale(request))

    async def sleep(self, request: pb.SleepRequest) -> pb.ChangeResponse:
        _give_an_id(request)
        return await self.forward(lambda controller: controller.Sleep(request))

    async def wake(self, request: pb.WakeRequest) -> pb.ChangeResponse:
        _give_an_id(request)
        return await self.forward(lambda controller: controller.Wake(request))

    async def update_weights(self, request: pb.UpdateWeightsRequest) -> pb.ChangeResponse:
        """Pass on an update that names a checkpoint or an upload, and so is a single message."""
        _give_an_id(request)
        return await self.forward(lambda controller: controller.UpdateWeights(iter([request])))

    async def load_lora_adapter(self, request: pb.LoadLoraAdapterRequest) -> pb.ChangeResponse:
        """Pass on an adapter that names a path or an upload, and so is a single message."""
        _give_an_id(request)
        return await self.forward(lambda controller: controller.LoadLoraAdapter(iter([request])))

    async def unload_lora_adapter(self, request: pb.UnloadLoraAdapterRequest) -> pb.ChangeResponse:
        _give_an_id(request)
        return await self.forward(lambda controller: controller.UnloadLoraAdapter(request))

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.ChangeResponse:
        return await self.forward(lambda controller: controller.ResetPrefixCache(request))

    async def forward(self, send: Send[pb.ChangeResponse]) -> pb.ChangeResponse:
        """Make a call that is safe to repeat. If a restart replaces this router meanwhile, it stays for the answer."""
        with self._router.staying_open():
            return await self._repeat_until_answered(send)

    async def _repeat_until_answered(self, send: Send[T]) -> T:
        loop = asyncio.get_running_loop()
        deadlines: dict[int, float] = {}  # by the epoch of the controller that was lost
        while True:
            epoch = self._router.view.controller.epoch
            try:
                async with self._controller() as controller:
                    return await send(controller)
            except ConnectionLostError:
                if loop.time() > deadlines.setdefault(epoch, loop.time() + _SUCCESSION_S):
                    raise UnavailableError(
                        f"no controller has answered for {_SUCCESSION_S} s. The next one will finish this change if it "
                        "had been accepted: see /cluster_info"
                    ) from None
            await asyncio.sleep(_RETRY_S)

    async def _forward_stream(
        self,
        stream: AsyncIterator[Part],
        send_alone: Callable[[Part], Awaitable[pb.ChangeResponse]],
        send: Callable[[AdminStub, AsyncIterator[Part]], Awaitable[pb.ChangeResponse]],
    ) -> pb.ChangeResponse:
        """Pass on a change that may bring tensors. Those are not kept, so such a call cannot be repeated."""
        with self._router.staying_open():
            if (first := await anext(stream, None)) is None:
                raise InvalidRequestError("the call has no message")
            if (second := await anext(stream, None)) is None:
                return await send_alone(first)
            _give_an_id(first)

            async def parts() -> AsyncIterator[Part]:
                yield first
                yield second
                async for part in stream:
                    yield part

            try:
                async with self._controller() as controller:
                    return await send(controller, parts())
            except BatonError:
                # A connection that breaks in the middle of a write can give any status, so ask what really happened.
                return await self._await_change(pb.AwaitChangeRequest(change_id=first.change_id))

    async def _await_change(self, question: pb.AwaitChangeRequest) -> pb.ChangeResponse:
        outcome: pb.ChangeResponse = await self._repeat_until_answered(lambda each: each.AwaitChange(question))
        return outcome

    @asynccontextmanager
    async def _controller(self) -> AsyncIterator[AdminStub]:
        if not (address := self._router.view.controller.address):
            raise UnavailableError("this router has no controller")
        channel = rpc.open_channel(address, self._router.trust)
        try:
            with rpc.raising_errors():
                yield AdminStub(channel)
        finally:
            await channel.close()  # which cancels the call, if the caller has left

    @rpc.handler
    async def GetCluster(self, request: pb.GetClusterRequest, context: rpc.Context) -> pb.Cluster:
        info = await self._router.describe()
        workers = map(_worker_info, info.pop("workers"))
        return pb.Cluster(**info, workers=workers)

    @rpc.handler
    async def Scale(self, request: pb.ScaleRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await self.scale(request)

    @rpc.handler
    async def Sleep(self, request: pb.SleepRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await self.sleep(request)

    @rpc.handler
    async def Wake(self, request: pb.WakeRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await self.wake(request)

    @rpc.handler
    async def Restart(self, request: pb.RestartRequest, context: rpc.Context) -> pb.RestartInfo:
        _give_an_id(request)
        with self._router.staying_open():
            begun: pb.RestartInfo = await self._repeat_until_answered(lambda controller: controller.Restart(request))
        return begun

    @rpc.handler
    async def UpdateWeights(
        self, stream: AsyncIterable[pb.UpdateWeightsRequest], context: rpc.Context
    ) -> pb.ChangeResponse:
        return await self._forward_stream(
            rpc.to_the_real_end(stream, context),
            self.update_weights,
            lambda controller, parts: controller.UpdateWeights(parts),
        )

    @rpc.handler
    async def LoadLoraAdapter(
        self, stream: AsyncIterable[pb.LoadLoraAdapterRequest], context: rpc.Context
    ) -> pb.ChangeResponse:
        return await self._forward_stream(
            rpc.to_the_real_end(stream, context),
            self.load_lora_adapter,
            lambda controller, parts: controller.LoadLoraAdapter(parts),
        )

    @rpc.handler
    async def UnloadLoraAdapter(self, request: pb.UnloadLoraAdapterRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await self.unload_lora_adapter(request)

    @rpc.handler
    async def ResetPrefixCache(self, request: pb.ResetPrefixCacheRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await self.reset_prefix_cache(request)

    @rpc.handler
    async def AwaitChange(self, request: pb.AwaitChangeRequest, context: rpc.Context) -> pb.ChangeResponse:
        """A router that is being replaced does not stay for this call, which may wait for that very restart."""
        return await self._await_change(request)

    @rpc.handler
    async def OpenUpload(self, request: pb.OpenUploadRequest, context: rpc.Context) -> None:
        async def pass_on(controller: AdminStub) -> None:
            async for upload in controller.OpenUpload(request):
                await context.write(upload)

        with self._router.staying_open():
            await self._repeat_until_answered(pass_on)


def _give_an_id(request: Any) -> None:
    request.change_id = request.change_id or uuid.uuid4().hex


def _worker_info(worker: dict[str, Any]) -> pb.WorkerInfo:
    fields = pb.WorkerInfo.DESCRIPTOR.fields_by_name
    stats = {name: value for name, value in worker.items() if name not in fields and value is not None}
    return pb.WorkerInfo(**{name: value for name, value in worker.items() if name in fields}, figures=stats)
