"""The routes that change a cluster, under TensorRT-LLM's and vLLM's names."""

from typing import Any, get_args

import fastapi
from fastapi.responses import Response
from starlette.datastructures import QueryParams

from baton import checks
from baton.errors import InvalidRequestError
from baton.router.admin import AdminService
from baton.router.http.parsing import load
from baton.router.http.receiving import read_body
from baton.router.http.replies import json_response
from baton.router.intake.sizes import UnreadBytes, run_sized
from baton.transport.members import MAX_VERSION_LENGTH, MEMORY_TAGS, UpdateMode
from baton.v1 import admin_pb2 as pb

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
# What vLLM's routes take in their query. Both levels of sleep are the same here, since the weights wait on disk.
_QUERIES: dict[str, dict[str, checks.Check[Any]]] = {
    "Sleep": {"level": checks.one_of("1", "2"), "mode": checks.one_of("wait", "abort")},
    "Wake": {"tags": checks.one_of(*MEMORY_TAGS)},
    "ResetPrefixCache": dict.fromkeys(("reset_running_requests", "reset_external"), checks.one_of("false", "False")),
}
# Each route's call, and the message that its body is.
CALLS: dict[str, tuple[str, Any]] = {
    "/scale": ("Scale", pb.ScaleRequest),
    "/update_weights": ("UpdateWeights", pb.WeightUpdate),
    "/sleep": ("Sleep", pb.SleepRequest),
    "/release_memory": ("Sleep", pb.SleepRequest),
    "/wake_up": ("Wake", pb.WakeRequest),
    "/resume_memory": ("Wake", pb.WakeRequest),
    "/v1/load_lora_adapter": ("LoadLoraAdapter", pb.LoraAdapter),
    "/v1/unload_lora_adapter": ("UnloadLoraAdapter", pb.UnloadLoraAdapterRequest),
    "/reset_prefix_cache": ("ResetPrefixCache", pb.ResetPrefixCacheRequest),
}


async def _parse(kind: Any, body: bytes) -> Any:
    names = [name for name in kind.DESCRIPTOR.fields_by_name if name in _CHECKS]
    given = checks.mapping("the request", await run_sized(len(body), load, body), names)
    return kind(**{name: _CHECKS[name](name, value) for name, value in given.items()})


def _apply_query(method: str, query: QueryParams, message: Any) -> None:
    known = _QUERIES.get(method, {})
    for name, value in query.multi_items():
        if name not in known:
            raise InvalidRequestError(f"this route takes a JSON body, and no {name!r:.100} in its query")
        known[name](name, value)
    if "tags" in query:
        message.tags.extend(query.getlist("tags"))
    if "mode" in query:
        if message.abort and query["mode"] != "abort":
            raise InvalidRequestError("the body's abort and the query's mode disagree")
        message.abort = query["mode"] == "abort"


def routes(admin: AdminService, unread: UnreadBytes) -> fastapi.APIRouter:
    app = fastapi.APIRouter()

    async def change(request: fastapi.Request) -> Response:
        method, kind = CALLS[request.scope["path"]]
        with unread.counting() as count:
            message = await _parse(kind, await read_body(request, count) or b"{}")
        _apply_query(method, request.query_params, message)
        if method == "UpdateWeights":
            if not message.HasField("checkpoint"):
                raise InvalidRequestError("checkpoint is missing; tensors can be sent only over gRPC")
            message = iter([pb.UpdateWeightsRequest(update=message)])
        if method == "LoadLoraAdapter":
            if not message.HasField("lora_path"):
                raise InvalidRequestError("lora_path is missing; tensors can be sent only over gRPC")
            message = iter([pb.LoadLoraAdapterRequest(adapter=message)])
        return json_response({"weights_version": (await admin.forward(method, message)).weights_version})

    for path in CALLS:
        app.post(path)(change)
    return app
