"""The rows of batch files in OpenAI's format. They come over gRPC, and get the reply that HTTP would give."""

from baton import checks
from baton.errors import BatonError, OverloadedError, UnavailableError
from baton.router.grpc.inference import call_id_in
from baton.router.http import routes
from baton.router.http.replies import encode, error_body
from baton.router.http.sending import GeneratedResponse
from baton.router.service import Router
from baton.transport import rpc
from baton.v1 import inference_pb2 as pb

_ROUTES = {"/v1/completions": routes.completions, "/v1/chat/completions": routes.chat, "/v1/responses": routes.respond}
_MESSAGE_BYTES = 2**20


class BatchService:
    def __init__(self, router: Router) -> None:
        self._router = router

    @rpc.handler
    async def Answer(self, row: pb.BatchRow, context: rpc.Context) -> None:
        call_id = call_id_in(context)
        try:
            response = await self._build(row, call_id)
            parts = await response.unstreamed(context.time_remaining(), call_id)
        except (OverloadedError, UnavailableError):
            raise  # another try may help
        except BatonError as error:
            await context.write(pb.BatchReply(status_code=error.http_status, body=encode(error_body(error)).encode()))
            return
        async for part in parts:
            for start in range(0, len(part), _MESSAGE_BYTES):
                await context.write(pb.BatchReply(status_code=200, body=part[start : start + _MESSAGE_BYTES]))

    async def _build(self, row: pb.BatchRow, call_id: str) -> GeneratedResponse:
        try:
            with self._router.intake.unread.counting() as count:
                count(len(body := row.body))
                return await _ROUTES[checks.one_of(*_ROUTES)("url", row.url)](self._router, body)
        except BatonError as error:
            self._router.refused(error, call_id)
            raise
