"""The controller's gRPC services: changes that routers pass on, and staged weights for workers on other machines."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Protocol, get_args

import grpc
from google.protobuf.unknown_fields import UnknownFieldSet

from baton import checks
from baton.deploy.control.adapter_reader import AdapterReader
from baton.deploy.copying import WeightStoreService
from baton.deploy.deployment import Deployment
from baton.deploy.staging import (
    Staging,
    StoredAdapter,
    files_in,
    new_key,
    read_frames,
    read_tensors,
    remove_folder,
)
from baton.errors import InvalidRequestError, NotFoundError
from baton.models import peft
from baton.storage.state import storing
from baton.transport import rpc
from baton.transport.members import MEMORY_TAGS, UpdateMode
from baton.transport.trust import Trust
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import add_AdminServicer_to_server
from baton.v1.workers_pb2_grpc import add_WeightStoreServicer_to_server

logger = logging.getLogger(__name__)


class Changes(Protocol):
    """Each change returns the version of the weights after it."""

    async def scale(self, context: int | None, generation: int | None) -> str: ...
    def largest_weight(self) -> float: ...
    async def check_update(self, version: str | None) -> None: ...
    async def update_weights(self, key: str, version: str | None, mode: UpdateMode, is_partial: bool) -> str: ...
    def check_adapter(self, name: str, replaces: bool) -> None: ...
    def adapter_reader(self) -> AdapterReader: ...
    async def load_adapter(self, name: str, adapter: StoredAdapter, replaces: bool) -> str: ...
    async def unload_adapter(self, name: str) -> str: ...
    async def reset_prefix_cache(self) -> str: ...
    async def sleep(self, abort: bool) -> str: ...
    async def wake(self, tags: Collection[str]) -> str: ...
    async def restart(self, options: dict[str, Any]) -> int: ...


class ControlService:
    def __init__(self, changes: Changes, deployment: Deployment) -> None:
        self._changes = changes
        self._deployment = deployment
        self._store = deployment.store
        self._uploads: set[str] = set()  # that are open, and that no change has taken
        self.weight_store = WeightStoreService(self._store.joinpath)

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
        tags = [checks.one_of(*MEMORY_TAGS)("tags", each) for each in request.tags]
        return await _to_the_end(self._changes.wake(tags))

    @rpc.handler
    async def Restart(self, request: pb.RestartRequest, context: rpc.Context) -> pb.RestartInfo:
        try:
            options = json.loads(request.options or "{}")
        except json.JSONDecodeError as error:
            raise InvalidRequestError(f"options is not JSON: {error}") from None
        if not isinstance(options, dict):
            raise InvalidRequestError("options must be a JSON object")
        return pb.RestartInfo(number=await asyncio.shield(self._changes.restart(options)), state="running")

    @rpc.handler
    async def ResetPrefixCache(self, request: pb.ResetPrefixCacheRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await _to_the_end(self._changes.reset_prefix_cache())

    @rpc.handler
    async def OpenUpload(self, request: pb.OpenUploadRequest, context: rpc.Context) -> None:
        self._uploads.add(key := new_key())
        try:
            with storing(self._store):
                (self._store / key).mkdir(parents=True)
            is_tied = self._deployment.model.architecture.tied_embeddings
            await context.write(pb.Upload(key=key, folder=str(self._store / key), ties_embeddings=is_tied))
            await asyncio.Event().wait()
        finally:
            if key in self._uploads:
                self._uploads.remove(key)
                await remove_folder(self._store / key)

    @rpc.handler
    async def UpdateWeights(
        self, stream: AsyncIterator[pb.UpdateWeightsRequest], context: rpc.Context
    ) -> pb.ChangeResponse:
        async with self._receiving(stream, "update", "checkpoint") as (update, key, frames):
            version = update.version if update.HasField("version") else None
            mode = _mode_of(update)
            await self._changes.check_update(version)
            model = self._deployment.model.architecture
            staging = Staging(self._store / key, model, self._changes.largest_weight(), update.partial)
            if update.HasField("upload"):
                await asyncio.to_thread(staging.check_upload)
            elif update.HasField("checkpoint"):
                await asyncio.to_thread(staging.add_checkpoint, Path(update.checkpoint))
            else:
                await staging.add_frames(frames)
        return await _to_the_end(self._changes.update_weights(key, version, mode, update.partial))

    @rpc.handler
    async def LoadLoraAdapter(
        self, stream: AsyncIterator[pb.LoadLoraAdapterRequest], context: rpc.Context
    ) -> pb.ChangeResponse:
        async with self._receiving(stream, "adapter", "lora_path") as (given, key, frames):
            self._changes.check_adapter(given.lora_name, given.load_inplace)
            if given.HasField("lora_path") == given.HasField("config"):
                raise InvalidRequestError("an adapter's tensors need its config, and a folder has its own")
            reader = self._changes.adapter_reader()
            if given.HasField("lora_path"):
                adapter = await asyncio.to_thread(reader.from_path, given.lora_path)
            else:
                config = peft.parse_config(given.config)
                streamed = [each async for each in read_frames(frames, self._check_factor)]
                tensors = streamed or read_tensors(files_in(self._store / key), as_views=True)
                adapter = await asyncio.to_thread(reader.from_tensors, config, tensors)
            await remove_folder(self._store / key)
        return await _to_the_end(self._changes.load_adapter(given.lora_name, adapter, given.load_inplace))

    @rpc.handler
    async def UnloadLoraAdapter(self, request: pb.UnloadLoraAdapterRequest, context: rpc.Context) -> pb.ChangeResponse:
        return await _to_the_end(self._changes.unload_adapter(request.lora_name))

    def _check_factor(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        max_rank = self._deployment.config.engine.max_lora_rank
        peft.check_header(self._deployment.model.architecture, max_rank, name, shape, dtype)

    @asynccontextmanager
    async def _receiving(
        self, stream: AsyncIterator[Any], field: str, path_field: str
    ) -> AsyncIterator[tuple[Any, str, AsyncIterator[pb.WeightFrame]]]:
        """Yields the first message's `field`, a folder's key and the tensors' frames. An error removes the folder."""
        key = new_key()
        parts = aiter(stream)

        async def frames() -> AsyncIterator[pb.WeightFrame]:
            async for part in parts:
                if not part.HasField("tensor"):
                    raise InvalidRequestError("every message after the first must have `tensor`")
                yield part.tensor

        try:
            first = await anext(parts, None)
            if first is None or not first.HasField(field):
                raise InvalidRequestError(f"the first message must have `{field}`")
            given = getattr(first, field)
            if unknown := UnknownFieldSet(given):
                raise InvalidRequestError(f"an {field} has no field number {unknown[0].field_number}")
            num_named = given.HasField(path_field) + given.HasField("upload")
            if num_named and num_named + (await anext(parts, None) is not None) > 1:
                raise InvalidRequestError(f"give a {path_field}, an upload or tensors, not both")
            if given.HasField("upload"):
                if given.upload not in self._uploads:
                    raise NotFoundError("the upload is not open")
                self._uploads.remove(key := given.upload)
            yield given, key, frames()
        except BaseException as error:
            await remove_folder(self._store / key)
            if isinstance(error, Exception):
                logger.warning("an %s was refused: %s", field, error)
                async for _ in parts:  # a caller that is still writing would get a broken stream, and not the reason
                    pass
            raise


def _mode_of(update: pb.WeightUpdate) -> UpdateMode:
    mode = update.mode if update.HasField("mode") else "wait"
    checked: UpdateMode = checks.one_of(*get_args(UpdateMode))("mode", mode)
    return checked


def serve_control(service: ControlService, host: str, trust: Trust) -> tuple[grpc.aio.Server, str]:
    """A server that has yet to be started, and its address."""
    server, address = rpc.bind_member_server(host, 0, trust)
    add_AdminServicer_to_server(service, server)
    add_WeightStoreServicer_to_server(service.weight_store, server)
    return server, address


async def _to_the_end(change: Awaitable[str]) -> pb.ChangeResponse:
    """A caller that leaves does not leave the cluster half changed."""
    return pb.ChangeResponse(weights_version=await asyncio.shield(change))
