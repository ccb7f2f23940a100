"""The controller's gRPC services: the admin calls that routers pass on, and its store for workers on other nodes.

This file turns messages into calls of `Controller`. It also receives and checks the tensors of an update or an adapter,
so that a change is accepted only once all that it needs lies in the store.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Protocol, get_args

import grpc
from google.protobuf.unknown_fields import UnknownFieldSet

from baton import checks
from baton.deploy.control.adapter_reader import AdapterReader
from baton.deploy.control.store import retire_folder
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
from baton.errors import InvalidRequestError, NotFoundError, UnavailableError
from baton.models import peft
from baton.storage.state import storing
from baton.transport import rpc
from baton.transport.members import MEMORY_TAGS, UpdateMode
from baton.transport.trust import Trust
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import add_AdminServicer_to_server
from baton.v1.workers_pb2_grpc import add_WeightStoreServicer_to_server

logger = logging.getLogger(__name__)


class AdminCalls(Protocol):
    """What this service needs of `Controller`, which describes each method."""

    async def scale(self, context: int | None, generation: int | None, change_id: str) -> str: ...
    async def restart(self, options: dict[str, Any], change_id: str) -> int: ...
    async def sleep(self, abort: bool, change_id: str) -> str: ...
    async def wake(self, tags: Collection[str], change_id: str) -> str: ...
    async def reset_prefix_cache(self) -> str: ...
    def largest_weight(self) -> float: ...
    async def check_update(self, version: str | None) -> None: ...
    async def update_weights(
        self, key: str, version: str | None, mode: UpdateMode, is_partial: bool, change_id: str
    ) -> str: ...
    def check_adapter(self, name: str, may_replace: bool) -> None: ...
    def adapter_reader(self) -> AdapterReader: ...
    async def load_adapter(self, name: str, adapter: StoredAdapter, may_replace: bool, change_id: str) -> str: ...
    async def unload_adapter(self, name: str, change_id: str) -> str: ...
    def has_seen(self, change_id: str) -> bool: ...
    def refuse(self, change_id: str, error: Exception) -> None: ...
    async def await_change(self, change_id: str) -> str: ...


class ControlService:
    """Serves the Admin service to the routers. A change that has been accepted goes on if its caller leaves."""

    def __init__(self, controller: AdminCalls, deployment: Deployment) -> None:
        self._controller = controller
        self._deployment = deployment
        self._store = deployment.store
        self._open_uploads: set[str] = set()  # the keys of those that no change has taken
        self.weight_store = WeightStoreService(self._store.joinpath)

    @rpc.handler
    async def GetCluster(self, request: pb.GetClusterRequest, context: rpc.Context) -> pb.Cluster:
        raise NotFoundError("a router describes the cluster")

    @rpc.handler
    async def Scale(self, request: pb.ScaleRequest, context: rpc.Context) -> pb.ChangeResponse:
        num_context = request.context if request.HasField("context") else None
        num_generation = request.generation if request.HasField("generation") else None
        return _response(await self._controller.scale(num_context, num_generation, request.change_id))

    @rpc.handler
    async def Sleep(self, request: pb.SleepRequest, context: rpc.Context) -> pb.ChangeResponse:
        return _response(await self._controller.sleep(request.abort, request.change_id))

    @rpc.handler
    async def Wake(self, request: pb.WakeRequest, context: rpc.Context) -> pb.ChangeResponse:
        tags = [checks.one_of(*MEMORY_TAGS)("tags", each) for each in request.tags]
        return _response(await self._controller.wake(tags, request.change_id))

    @rpc.handler
    async def Restart(self, request: pb.RestartRequest, context: rpc.Context) -> pb.RestartInfo:
        try:
            options = json.loads(request.options or "{}")
        except json.JSONDecodeError as error:
            raise InvalidRequestError(f"options is not JSON: {error}") from None
        if not isinstance(options, dict):
            raise InvalidRequestError("options must be a JSON object")
        return pb.RestartInfo(number=await self._controller.restart(options, request.change_id), state="running")

    @rpc.handler
    async def ResetPrefixCache(self, request: pb.ResetPrefixCacheRequest, context: rpc.Context) -> pb.ChangeResponse:
        return _response(await self._controller.reset_prefix_cache())

    @rpc.handler
    async def UnloadLoraAdapter(self, request: pb.UnloadLoraAdapterRequest, context: rpc.Context) -> pb.ChangeResponse:
        return _response(await self._controller.unload_adapter(request.lora_name, request.change_id))

    @rpc.handler
    async def AwaitChange(self, request: pb.AwaitChangeRequest, context: rpc.Context) -> pb.ChangeResponse:
        return _response(await self._controller.await_change(request.change_id))

    @rpc.handler
    async def OpenUpload(self, request: pb.OpenUploadRequest, context: rpc.Context) -> None:
        key = new_key()
        self._open_uploads.add(key)
        try:
            with storing(self._store):
                (self._store / key).mkdir(parents=True)
            is_tied = self._deployment.model.architecture.tied_embeddings
            await context.write(pb.Upload(key=key, folder=str(self._store / key), ties_embeddings=is_tied))
            await asyncio.Event().wait()  # until the caller closes the call
        finally:
            if key in self._open_uploads:
                self._open_uploads.remove(key)
                await remove_folder(self._store / key)

    @rpc.handler
    async def UpdateWeights(
        self, stream: AsyncIterator[pb.UpdateWeightsRequest], context: rpc.Context
    ) -> pb.ChangeResponse:
        parts = rpc.to_the_real_end(stream, context)
        first = await anext(parts, pb.UpdateWeightsRequest())
        if self._controller.has_seen(first.change_id):
            return await self._answer_again(first.change_id, parts)
        update = first.update
        async with self._refusing("update", first.change_id, parts):
            if not first.HasField("update"):
                raise InvalidRequestError("the first message must have `update`")
            await _check_source("update", update, "checkpoint", parts)
            version = update.version if update.HasField("version") else None
            mode = _mode_of(update)
            async with self._folder_for(update) as key:
                await self._controller.check_update(version)
                model = self._deployment.model.architecture
                staging = Staging(self._store / key, model, self._controller.largest_weight(), update.partial)
                if update.HasField("upload"):
                    await asyncio.to_thread(staging.check_upload)
                elif update.HasField("checkpoint"):
                    await asyncio.to_thread(staging.add_checkpoint, Path(update.checkpoint))
                else:
                    await staging.add_frames(_frames_of(parts))
        return _response(await self._controller.update_weights(key, version, mode, update.partial, first.change_id))

    @rpc.handler
    async def LoadLoraAdapter(
        self, stream: AsyncIterator[pb.LoadLoraAdapterRequest], context: rpc.Context
    ) -> pb.ChangeResponse:
        parts = rpc.to_the_real_end(stream, context)
        first = await anext(parts, pb.LoadLoraAdapterRequest())
        if self._controller.has_seen(first.change_id):
            return await self._answer_again(first.change_id, parts)
        given = first.adapter
        async with self._refusing("adapter", first.change_id, parts):
            if not first.HasField("adapter"):
                raise InvalidRequestError("the first message must have `adapter`")
            await _check_source("adapter", given, "lora_path", parts)
            async with self._folder_for(given) as key:
                self._controller.check_adapter(given.lora_name, given.load_inplace)
                adapter = await self._read_adapter(given, self._store / key, parts)
                await retire_folder(self._store / key, self._deployment)  # the checked factors lie elsewhere
        name = given.lora_name
        return _response(await self._controller.load_adapter(name, adapter, given.load_inplace, first.change_id))

    async def _read_adapter(self, given: pb.LoraAdapter, upload: Path, parts: AsyncIterator[Any]) -> StoredAdapter:
        if given.HasField("lora_path") == given.HasField("config"):
            raise InvalidRequestError("an adapter's tensors need its config, and a folder has its own")
        reader = self._controller.adapter_reader()
        if given.HasField("lora_path"):
            return await asyncio.to_thread(reader.from_path, given.lora_path)
        config = peft.parse_config(given.config)
        streamed = [each async for each in read_frames(_frames_of(parts), self._check_factor)]
        tensors = streamed or read_tensors(files_in(upload), as_views=True)
        return await asyncio.to_thread(reader.from_tensors, config, tensors)

    def _check_factor(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        max_rank = self._deployment.config.engine.max_lora_rank
        peft.check_header(self._deployment.model.architecture, max_rank, name, shape, dtype)

    async def _answer_again(self, change_id: str, parts: AsyncIterator[Any]) -> pb.ChangeResponse:
        await _read_to_the_end(parts)
        return _response(await self._controller.await_change(change_id))

    @asynccontextmanager
    async def _refusing(self, what: str, change_id: str, parts: AsyncIterator[Any]) -> AsyncIterator[None]:
        """Make an error in the block the change's outcome, so that a caller who asks later hears the same."""
        try:
            yield
        except Exception as error:
            logger.warning("an %s was refused: %s", what, error)
            self._controller.refuse(change_id, error)
            await _read_to_the_end(parts)
            raise

    @asynccontextmanager
    async def _folder_for(self, given: pb.WeightUpdate | pb.LoraAdapter) -> AsyncIterator[str]:
        """Yield the key of the caller's upload, or else a new one. If the block fails, remove that folder."""
        key = new_key()
        if given.HasField("upload"):
            if given.upload not in self._open_uploads:
                raise UnavailableError(
                    f"the upload was closed, or its controller has been replaced, so {UnavailableError.NOT_ACCEPTED}"
                )
            key = given.upload
            self._open_uploads.remove(key)
        try:
            yield key
        except BaseException:
            await remove_folder(self._store / key)
            raise


async def _check_source(what: str, given: Any, path_field: str, parts: AsyncIterator[Any]) -> None:
    """Refuse a first message that has an unknown field, or a call that gives its tensors in more than one way."""
    if unknown := UnknownFieldSet(given):
        raise InvalidRequestError(f"an {what} has no field number {unknown[0].field_number}")
    named = [name for name in (path_field, "upload") if given.HasField(name)]
    if len(named) > 1 or (named and await anext(parts, None) is not None):
        raise InvalidRequestError(f"give a {path_field}, an upload or tensors, not both")


async def _frames_of(parts: AsyncIterator[Any]) -> AsyncIterator[pb.WeightFrame]:
    async for part in parts:
        if not part.HasField("tensor"):
            raise InvalidRequestError("every message after the first must have `tensor`")
        yield part.tensor


async def _read_to_the_end(parts: AsyncIterator[Any]) -> None:
    """If the call ended while its caller was still writing, the caller would see a broken stream and not the answer."""
    async for _ in parts:
        pass


def _response(weights_version: str) -> pb.ChangeResponse:
    return pb.ChangeResponse(weights_version=weights_version)


def _mode_of(update: pb.WeightUpdate) -> UpdateMode:
    mode = update.mode if update.HasField("mode") else "wait"
    checked: UpdateMode = checks.one_of(*get_args(UpdateMode))("mode", mode)
    return checked


def serve_control(service: ControlService, host: str, trust: Trust) -> tuple[grpc.aio.Server, str]:
    """Return a server that has yet to be started, and its address."""
    server, address = rpc.bind_member_server(host, 0, trust)
    add_AdminServicer_to_server(service, server)
    add_WeightStoreServicer_to_server(service.weight_store, server)
    return server, address
