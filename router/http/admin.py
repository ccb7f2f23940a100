"""The routes that change a cluster, under TensorRT-LLM's and vLLM's names."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, get_args

import fastapi
from fastapi.responses import Response
from starlette.datastructures import QueryParams

from baton import checks
from baton.concurrency import run_sized
from baton.errors import InvalidRequestError
from baton.router.admin import AdminService
from baton.router.http.receiving import load_json, read_body
from baton.router.http.replies import json_response
from baton.router.intake.intake import UnreadBytes
from baton.transport.members import MAX_VERSION_LENGTH, MEMORY_TAGS, UpdateMode
from baton.v1 import admin_pb2 as pb

# How each field of a body is checked. A route takes those that its message has.
_CHECKS: dict[str, checks.Check[Any]] = {
    "context": checks.integer(0),
    "generation": checks.integer(0),
    "abort": checks.boolean,
    "version": checks.text(MAX_VERSION_LENGTH),
    "checkpoint": checks.text(4096),
    "partial": checks.boolean,
    "mode": checks.one_of(*get_args(UpdateMode)),
    "lora_name": checks.text(MAX_VERSION_LENGTH),
    "lora_path": checks.text(4096),
    "load_inplace": checks.boolean,
    "tags": checks.many(checks.one_of(*MEMORY_TAGS), 16),
}


@dataclass(frozen=True)
class _Call:
    message_type: Any  # of its body
    make: Callable[[AdminService, Any], Awaitable[pb.ChangeResponse]]
    query: dict[str, checks.Check[Any]] = field(default_factory=dict)  # what vLLM's route takes in its query


async def _update_weights(admin: AdminService, update: pb.WeightUpdate) -> pb.ChangeResponse:
    if not update.HasField("checkpoint"):
        raise InvalidRequestError("checkpoint is missing; tensors can be sent only over gRPC")
    return await admin.update_weights(pb.UpdateWeightsRequest(update=update))


async def _load_lora_adapter(admin: AdminService, adapter: pb.LoraAdapter) -> pb.ChangeResponse:
    if not adapter.HasField("lora_path"):
        raise InvalidRequestError("lora_path is missing; tensors can be sent only over gRPC")
    return await admin.load_lora_adapter(pb.LoadLoraAdapterRequest(adapter=adapter))


# Both levels of sleep are the same here, since the weights wait on disk.
_SLEEP = _Call(
    pb.SleepRequest, AdminService.sleep, {"level": checks.one_of("1", "2"), "mode": checks.one_of("wait", "abort")}
)
_WAKE = _Call(pb.WakeRequest, AdminService.wake, {"tags": checks.one_of(*MEMORY_TAGS)})
_RESET_QUERY = dict.fromkeys(("reset_running_requests", "reset_external"), checks.one_of("false", "False"))
CALLS = {
    "/scale": _Call(pb.ScaleRequest, AdminService.scale),
    "/update_weights": _Call(pb.WeightUpdate, _update_weights),
    "/sleep": _SLEEP,
    "/release_memory": _SLEEP,
    "/wake_up": _WAKE,
    "/resume_memory": _WAKE,
    "/v1/load_lora_adapter": _Call(pb.LoraAdapter, _load_lora_adapter),
    "/v1/unload_lora_adapter": _Call(pb.UnloadLoraAdapterRequest, AdminService.unload_lora_adapter),
    "/reset_prefix_cache": _Call(pb.ResetPrefixCacheRequest, AdminService.reset_prefix_cache, _RESET_QUERY),
}


async def _parse(message_type: Any, body: bytes) -> Any:
    names = [name for name in message_type.DESCRIPTOR.fields_by_name if name in _CHECKS]
    given = checks.mapping("the request", await run_sized(len(body), load_json, body), names)
    return message_type(**{name: _CHECKS[name](name, value) for name, value in given.items()})


def _apply_query(call: _Call, query: QueryParams, message: Any) -> None:
    for name, value in query.multi_items():
        if name not in call.query:
            raise InvalidRequestError(f"this route takes a JSON body, and no {name!r:.100} in its query")
        call.query[name](name, value)
    if "tags" in query:
        message.tags.extend(query.getlist("tags"))
    if "mode" in query:
        if message.abort and query["mode"] != "abort":
            raise InvalidRequestError("the body's abort and the query's mode disagree")
        message.abort = query["mode"] == "abort"


def routes(admin: AdminService, unread: UnreadBytes) -> fastapi.APIRouter:
    app = fastapi.APIRouter()

    async def change(request: fastapi.Request) -> Response:
        call = CALLS[request.scope["path"]]
        with unread.counting() as count:
            message = await _parse(call.message_type, await read_body(request, count) or b"{}")
        _apply_query(call, request.query_params, message)
        response = await call.make(admin, message)
        return json_response({"weights_version": response.weights_version})

    for path in CALLS:
        app.post(path)(change)
    return app
