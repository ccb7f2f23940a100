"""The gRPC front door."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton import rpc, wire
from baton.errors import InvalidRequestError
from baton.outputs import join_deltas
from baton.requests import Request
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from router.service import Router

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_MAX_UNARY_LOGIT_BYTES = 3 * 2**20  # clients refuse messages past 4 MiB by default
_HEALTH_POLL_S = 0.25


class InferenceService:
    def __init__(self, router: Router) -> None:
        self._router = router

    @rpc.handler
    async def Generate(self, message: pb.GenerateRequest, context: rpc.Context) -> pb.GenerateResponse:
        request, info = await self._build(message, streaming=False), self._router.info
        if 4 * info.vocab_size * request.num_logit_rows(info.max_model_len) > _MAX_UNARY_LOGIT_BYTES:
            raise InvalidRequestError("these logits may not fit one message: call GenerateStream")
        async with self._router.generate([request]) as reply:
            pieces = [piece async for batch in reply for _, piece in batch]
        whole = pb.GenerateResponse()
        for part in wire.pieces_to_wire(join_deltas(pieces), request.id):
            whole.MergeFrom(part)
        return whole

    @rpc.handler
    async def GenerateStream(self, message: pb.GenerateRequest, context: rpc.Context) -> None:
        request = await self._build(message, streaming=True)
        async with self._router.generate([request]) as reply:
            async for batch in reply:
                for part in wire.pieces_to_wire(join_deltas(piece for _, piece in batch), request.id):
                    await context.write(part)

    @rpc.handler
    async def GetModelInfo(self, message: pb.GetModelInfoRequest, context: rpc.Context) -> pb.ModelInfo:
        info = self._router.info
        return pb.ModelInfo(
            model=info.model, vocab_size=info.vocab_size, max_model_len=info.max_model_len, end_ids=sorted(info.end_ids)
        )

    async def _build(self, message: pb.GenerateRequest, streaming: bool) -> Request:
        self._router.check_model(message.model if message.HasField("model") else None)
        prompt = list(message.token_ids.ids) if message.HasField("token_ids") else message.text
        return await self._router.build(prompt, wire.params_from_wire(message.params), streaming)


def add_services(server: grpc.aio.Server, router: Router) -> asyncio.Task[None]:
    """Returns the task that keeps the health service current."""
    checks = health.aio.HealthServicer()
    add_InferenceServicer_to_server(InferenceService(router), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return asyncio.create_task(_report_health(checks, router))


async def _report_health(checks: Any, router: Router) -> None:
    statuses, reported = health_pb2.HealthCheckResponse, None
    while True:
        if router.healthy != reported:
            reported = router.healthy
            for service in ("", SERVICE_NAME):
                await checks.set(service, statuses.SERVING if reported else statuses.NOT_SERVING)
        await asyncio.sleep(_HEALTH_POLL_S)
