"""The life of a request.

1. A front door builds the request, and the router picks its workers.
2. `Prefill` on a context worker gives a handoff: the first tokens and a KV source.
3. `Decode` on a generation worker judges those tokens, pulls the KV itself and streams the rest.
4. The router stitches both streams into one reply, and closes `Prefill` once the KV has arrived.

A task of its own carries each request, so the workers never wait for a slow client.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

from baton import rpc, wire
from baton.config import Member, RouterConfig
from baton.errors import BatonError, StartupError
from baton.mailbox import Mailbox
from baton.outputs import Piece
from baton.requests import Request
from baton.v1 import workers_pb2 as pb
from router.intake import Intake
from router.placement import Placement
from router.stitching import Stitcher
from router.workers import Worker

_REACH_TIMEOUT_S = 30


class Reply(Mailbox[tuple[int, Piece]]):
    """Pieces, each with the index of its request."""

    def __init__(self, num_requests: int) -> None:
        super().__init__()
        self.weights_versions = ["0"] * num_requests  # each is final before its request's first piece


class Router:
    def __init__(self, intake: Intake, members: Sequence[Member], config: RouterConfig, block_size: int) -> None:
        self.intake = intake
        self.workers = [Worker(member) for member in members]
        self._placement = Placement(config, block_size)

    @property
    def healthy(self) -> bool:
        return any(worker.ready and worker.role == "generation" for worker in self.workers)

    async def reach(self) -> None:
        for worker in self.workers:
            try:
                await asyncio.wait_for(worker.reached.wait(), _REACH_TIMEOUT_S)
            except TimeoutError:
                raise StartupError(f"worker {worker.member.id} does not answer at {worker.member.address}") from None

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self.workers))

    async def describe(self) -> dict[str, Any]:
        return {"workers": await asyncio.gather(*(worker.describe() for worker in self.workers))}

    @asynccontextmanager
    async def generate(self, requests: Sequence[Request], timeout_s: float | None = None) -> AsyncIterator[Reply]:
        """Serve requests as one reply. Leaving the context cancels what still runs."""
        reply = Reply(len(requests))
        unfinished = len(requests)

        async def carry(index: int) -> None:
            nonlocal unfinished
            try:
                await self._serve(requests[index], lambda pieces: reply.put([(index, piece) for piece in pieces]))
            except Exception as error:
                reply.close(error)
            unfinished -= 1
            if not unfinished:
                reply.close()

        tasks = [asyncio.create_task(carry(index)) for index in range(len(requests))]
        try:
            yield reply
        finally:
            for task in tasks:
                task.cancel()

    async def _serve(self, request: Request, emit: Callable[[list[Piece]], None]) -> None:
        plan, stitcher = self._placement.plan(request, self.workers), Stitcher(request)
        decode = pb.DecodeRequest(request=wire.request_to_wire(request))
        with _loaded(plan.generation, plan.generation_cost), ExitStack() as holding_kv:
            if plan.context:
                with _loaded(plan.context, plan.context_cost):
                    call = plan.context.prefill(pb.PrefillRequest(request=decode.request))
                    handoff = await _await_handoff(holding_kv.enter_context(rpc.open_call(call)), stitcher)
                decode.known_tokens.extend(handoff.first_tokens)
                decode.kv_source.CopyFrom(handoff.kv_source)
                stitcher.prompt_computed(handoff.cached_tokens)

            reader = wire.PieceReader()
            with rpc.open_call(plan.generation.decode(decode)) as call:
                async for message in call:
                    if message.kv_released:
                        holding_kv.close()
                    if message.HasField("cached_tokens"):
                        stitcher.prompt_computed(message.cached_tokens)
                    emit(stitcher.add(reader.read(message.output)))
        emit(stitcher.finish())


async def _await_handoff(call: Any, stitcher: Stitcher) -> pb.Handoff:
    reader = wire.PieceReader()
    async for message in call:
        stitcher.add(reader.read(message.output))
        if message.HasField("handoff"):
            handoff: pb.Handoff = message.handoff
            return handoff
    raise BatonError("the context worker ended its call without a handoff")


@contextmanager
def _loaded(worker: Worker, cost: int) -> Iterator[None]:
    worker.load += cost
    try:
        yield
    finally:
        worker.load -= cost
