"""Answers a worker that asks for the pixels of a request's tile. `baton/worker/pixels.py` is the other end."""

from collections.abc import Callable

from baton.concurrency import BackgroundTasks
from baton.errors import BatonError
from baton.requests.builder import Request
from baton.router.workers import Stream
from baton.transport import rpc
from baton.transport.tensors import FRAME_BYTES
from baton.v1 import workers_pb2 as pb


class PixelSender:
    """Owns the tasks that send one attempt's tiles. `on_error` hears if the request's source fails."""

    def __init__(self, request: Request, on_error: Callable[[BatonError], None]) -> None:
        self._request = request
        self._on_error = on_error
        self._tasks = BackgroundTasks()

    def answer(self, stream: Stream, wanted: pb.PixelsWanted) -> None:
        self._tasks.spawn(self._send(stream, wanted))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _send(self, stream: Stream, wanted: pb.PixelsWanted) -> None:
        try:
            assert self._request.pixels
            pixels = await self._request.pixels.read(wanted.digest)
            for start in range(0, max(len(pixels), 1), FRAME_BYTES):
                stop = start + FRAME_BYTES
                piece = pb.PixelPiece(pull_id=wanted.pull_id, data=pixels[start:stop], is_last=stop >= len(pixels))
                await stream.send_pixels(piece)
        except Exception as error:
            self._on_error(rpc.as_baton_error(error, f"an image of request {self._request.id}"))
