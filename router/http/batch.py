"""The rows of batch files in OpenAI's format. A row comes over gRPC, and gets the reply that HTTP would give."""

from baton import checks
from baton.errors import BatonError, InvalidRequestError, OverloadedError, UnavailableError
from baton.router.grpc.inference import call_id_in, counting_if_huge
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
        call_id = call_id_in(context)
        try:
            renderer, num_bytes = await self._prepare(row, call_id)
            if renderer.streams:
                raise InvalidRequestError("a row cannot ask for a stream")
            with counting_if_huge(self._router, num_bytes):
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

    async def _prepare(self, row: pb.BatchRow, call_id: str) -> tuple[Renderer, int]:
        """Return the row's renderer, and the size of its body."""
        intake = self._router.intake
        body = row.body
        try:
            with intake.unread.counting() as count:
                count(len(body))
                return await DIALECTS[_check_url("url", row.url)].prepare(intake, body), len(body)
        except BatonError as error:
            self._router.refused(error, call_id)
            raise
