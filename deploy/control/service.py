"""The controller's gRPC services: changes that routers pass on, and staged weights for workers on other machines."""

import asyncio
import logging
import re
import uuid
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import Protocol

import grpc

from baton.deploy.staging import Staging, files_in, read_tensors, remove_folder
from baton.errors import InvalidRequestError, NotFoundError
from baton.models.description import Architecture
from baton.transport import rpc
from baton.transport.tensors import weight_frames
from baton.transport.trust import Trust
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import add_AdminServicer_to_server
from baton.v1.workers_pb2 import FetchWeightsRequest
from baton.v1.workers_pb2_grpc import add_WeightStoreServicer_to_server

logger = logging.getLogger(__name__)


class Changes(Protocol):
    """Each change returns the version of the weights after it."""

    async def scale(self, context: int | None, generation: int | None) -> str: ...
    def largest_weight(self) -> float: ...
    async def check_update(self, version: str | None) -> None: ...
    async def update_weights(self, key: str, version: str | None, abort: bool) -> str: ...
    async def sleep(self, abort: bool) -> str: ...
    async def wake(self) -> str: ...


class ControlService:
    def __init__(self, changes: Changes, store: Path, architecture: Architecture) -> None:
        self._changes = changes
        self._store = store
        self._architecture = architecture

    @rpc.handler
    async def GetCluster(self, request: pb.GetClusterRequest, context: rpc.Context) -> pb.Cluster:
        raise NotFoundError("a router describes the cluster")

    @rpc.handler
    async def Scale(self, request: pb.ScaleRequest, context: rpc.Context) -> pb.ChangeResponse:
        given = {field.name: count for field, count in request.ListFields()}
        return await _to_the_end(self._changes.scale(given.get("context"), given.get("generation")))

    @rpc.handler
    async def Sleep(self, request: pb.SleepRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await _to_the_end(self._changes.sleep(request.abort))

    @rpc.handler
    async def Wake(self, request: pb.WakeRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await _to_the_end(self._changes.wake())

    @rpc.handler
    async def UpdateWeights(
        self, stream: AsyncIterator[pb.UpdateWeightsRequest], context: rpc.Context
    ) -> pb.ChangeResponse:
        key = uuid.uuid4().hex
        parts = aiter(stream)
        try:
            first = await anext(parts, pb.UpdateWeightsRequest())
            if not first.HasField("update"):
                raise InvalidRequestError("the first message must have `update`")
            version = first.update.version if first.update.HasField("version") else None
            await self._changes.check_update(version)
            staging = Staging(self._store / key, self._architecture, self._changes.largest_weight())
            await self._receive(staging, first.update, parts)
        except BaseException as error:
            await remove_folder(self._store / key)
            if isinstance(error, Exception):
                logger.warning("an update was refused: %s", error)
                async for _ in parts:  # a caller that is still writing would get a broken stream, and not the reason
                    pass
            raise
        return await _to_the_end(self._changes.update_weights(key, version, first.update.abort))

    @staticmethod
    async def _receive(
        staging: Staging, update: pb.WeightUpdate, parts: AsyncIterator[pb.UpdateWeightsRequest]
    ) -> None:
        async def frames() -> AsyncIterator[pb.WeightFrame]:
            async for part in parts:
                if not part.HasField("tensor"):
                    raise InvalidRequestError("every message after the first must have `tensor`")
                yield part.tensor

        if not update.HasField("checkpoint"):
            await staging.add_frames(frames())
        elif await anext(parts, None) is not None:
            raise InvalidRequestError("an update has a checkpoint or tensors, not both")
        else:
            await asyncio.to_thread(staging.add_checkpoint, Path(update.checkpoint))

    @rpc.handler
    async def FetchWeights(self, request: FetchWeightsRequest, context: rpc.Context) -> None:
        if not (re.fullmatch("[0-9a-f]{32}", request.key) and (files := files_in(self._store / request.key))):
            raise NotFoundError("these weights are no longer staged")
        tensors = read_tensors(files)
        while named := await asyncio.to_thread(next, tensors, None):
            for frame in weight_frames(*named):
                await context.write(frame)


def serve_control(service: ControlService, host: str, trust: Trust) -> tuple[grpc.aio.Server, str]:
    """A server that has yet to be started, and its address."""
    server, address = rpc.bind_member_server(host, 0, trust)
    add_AdminServicer_to_server(service, server)
    add_WeightStoreServicer_to_server(service, server)
    return server, address


async def _to_the_end(change: Awaitable[str]) -> pb.ChangeResponse:
    """A caller that leaves does not leave the cluster half changed."""
    return pb.ChangeResponse(weights_version=await asyncio.shield(change))
