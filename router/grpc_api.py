"""The gRPC front door."""

from baton import rpc, wire
from baton.errors import InvalidRequestError
from baton.outputs import join_deltas
from baton.requests import Request
from baton.v1 import inference_pb2 as pb
from router.service import Router

_MAX_UNARY_LOGIT_BYTES = 3 * 2**20  # clients refuse messages past 4 MiB by default


class InferenceService:
    def __init__(self, router: Router) -> None:
        self._router = router

    @rpc.handler
    async def Generate(self, message: pb.GenerateRequest, context: rpc.Context) -> pb.GenerateResponse:
        request, info = await self._build(message, streaming=False), self._router.intake.info
        if 4 * info.vocab_size * request.num_logit_rows(info.max_model_len) > _MAX_UNARY_LOGIT_BYTES:
            raise InvalidRequestError("these logits may not fit one message: call GenerateStream")
        async with self._router.generate([request], context.time_remaining()) as reply:
            pieces = [piece async for batch in reply for _, piece in batch]
        whole = pb.GenerateResponse()
        for part in wire.pieces_to_wire(join_deltas(pieces), request.id):
            whole.MergeFrom(part)
        return whole

    @rpc.handler
    async def GenerateStream(self, message: pb.GenerateRequest, context: rpc.Context) -> None:
        request = await self._build(message, streaming=True)
        async with self._router.generate([request], context.time_remaining()) as reply:
            async for batch in reply:
                for part in wire.pieces_to_wire(join_deltas(piece for _, piece in batch), request.id):
                    await context.write(part)

    @rpc.handler
    async def GetModelInfo(self, message: pb.GetModelInfoRequest, context: rpc.Context) -> pb.ModelInfo:
        info = self._router.intake.info
        return pb.ModelInfo(
            model=info.model, vocab_size=info.vocab_size, max_model_len=info.max_model_len, end_ids=sorted(info.end_ids)
        )

    async def _build(self, message: pb.GenerateRequest, streaming: bool) -> Request:
        self._router.intake.check_model(message.model if message.HasField("model") else None)
        prompt = list(message.token_ids.ids) if message.HasField("token_ids") else message.text
        return await self._router.intake.build(prompt, wire.params_from_wire(message.params), streaming)
