"""Talk to one worker as a router does, without the rest of a router."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

from baton.concurrency import until
from baton.errors import BatonError
from baton.router.workers import Worker
from baton.transport.members import FIRST_VERSION, Member
from baton.transport.trust import Trust
from baton.v1 import workers_pb2 as pb
from tests.support.clusters import run


class Recorded:
    """One stream, and all that it has brought."""

    def __init__(self, worker, **command):
        self.pieces = []
        self.events = []
        self._unread = asyncio.Queue()
        self.stream = worker.open(self, worker.weights_id, **command)

    def on_output(self, pieces):
        self.pieces += pieces

    def on_event(self, stream, event):
        self._unread.put_nowait(event)

    async def until(self, kind):
        while True:
            if isinstance(event := await self._unread.get(), BatonError):
                raise event
            self.events.append(event)
            if event.HasField(kind):
                return getattr(event, kind)


@asynccontextmanager
async def connected(address, trust=Trust()):
    member = Member("worker", "generation", 0, address)
    worker = Worker(member, trust, 600, lambda: None)
    try:
        worker.follow(member, FIRST_VERSION)
        assert await until(lambda: worker.ready, 60)
        yield worker
    finally:
        await worker.close()


class Channel:
    """The same for a test that is not a coroutine."""

    def __init__(self, worker):
        self.worker = worker

    def prefill(self, request):
        """Return the handoff, and a function that cancels its stream."""

        async def prefill():
            recorded = Recorded(self.worker, prefill=pb.PrefillRequest(request=request))
            handoff = await recorded.until("handoff")
            loop = asyncio.get_running_loop()
            return handoff, lambda: loop.call_soon_threadsafe(recorded.stream.cancel)

        return run(prefill())

    def decode(self, request, **fields):
        async def decode():
            recorded = Recorded(self.worker, decode=pb.DecodeRequest(request=request, **fields))
            await recorded.until("end")
            return recorded

        return run(decode())


@contextmanager
def channel_to(cluster, role, trust=Trust()):
    connection = connected(cluster.workers(role)[0]["address"], trust)
    worker = run(connection.__aenter__())
    try:
        yield Channel(worker)
    finally:
        run(connection.__aexit__(None, None, None))
