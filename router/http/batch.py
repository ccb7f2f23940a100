"""The rows of batch files in OpenAI's format. A row comes over gRPC, and gets the reply that HTTP would give."""

from baton import checks
from baton.errors import BatonError, InvalidRequestError, OverloadedError, UnavailableError
from baton.router.grpc.inference import call_id_in
from baton.router.grpc.large_requests import LargeRequest
from baton.router.http.replies import encode, error_body
from baton.router.http.routes import DIALECTS
from baton.router.http.sending import Renderer, whole_body
from baton.router.service import Router
from baton.transport import rpc
from baton.v1 import inference_pb2 as pb

_check_url = checks.one_of("/v1/completions", "/v1/chat/completions", "/v1/responses")
_MESSAGE_BYTES = 2**20  # well below the 4 MiB that gRPC's clients take by default


class BatchService:
    def __init__(self, router: Router) -> None:
        self._router = router

    @rpc.handler
    async def Answer(self, row: pb.BatchRow, context: rpc.Context) -> None:
        await self._answer(row, context)

    @rpc.handler
    async def AnswerInPieces(self, pieces: object, context: rpc.Context) -> None:
        await self._answer(LargeRequest(context, self._router.intake.info.takes_images), context)

    async def _answer(self, row: pb.BatchRow | LargeRequest, context: rpc.Context) -> None:
        call_id = call_id_in(context)
        try:
            renderer = await self._prepare(row, call_id)
            if renderer.streams:
                raise InvalidRequestError("a row cannot ask for a stream")
            async with self._router.generate(renderer.requests, context.time_remaining(), call_id) as reply:
                parts = await whole_body(renderer, reply)
        except (OverloadedError, UnavailableError):
            raise  # the call itself fails, so that the client tries the row again
        except BatonError as error:
            await context.write(pb.BatchReply(status_code=error.http_status, body=encode(error_body(error)).encode()))
            return
        async for part in parts:
            for start in range(0, len(part), _MESSAGE_BYTES):
                await context.write(pb.BatchReply(status_code=200, body=part[start : start + _MESSAGE_BYTES]))

    async def _prepare(self, row: pb.BatchRow | LargeRequest, call_id: str) -> Renderer:
        intake = self._router.intake
        try:
            with intake.unread.counting() as count:
                if isinstance(row, LargeRequest):
                    body = await row.read(count)
                else:
                    body = row.body
                    count(len(body))
                return await DIALECTS[_check_url("url", row.url)].prepare(intake, body)
        except BatonError as error:
            self._router.refused(error, call_id)
            if isinstance(row, LargeRequest):
                await row.drop_the_rest()
            raise
