"""A worker's backend, which can be taken out and replaced while the worker's server stays up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from baton.concurrency import OpenCalls, until
from baton.errors import UnavailableError
from baton.transport.members import FIRST_VERSION
from baton.worker.backend import Backend

_UNLOADED = "the worker has no weights loaded"


class BackendHolder:
    """Owns the backend and the calls that use it, which it ends if the backend fails or leaves. Use it on the loop."""

    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.weights_id = FIRST_VERSION
        self.failure: str | None = None  # only a new process mends one
        self.loaded = asyncio.Event()
        self._calls = OpenCalls()
        self._is_running = False  # a backend that is being stopped may fail

    def install(self, backend: Backend, weights_id: str = FIRST_VERSION) -> None:
        self._is_running = True
        backend.start(self._fail)
        self._open(backend, weights_id)

    def _open(self, backend: Backend, weights_id: str) -> None:
        self.backend = backend
        self.weights_id = weights_id
        self.loaded.set()

    async def switch(self, change: Callable[[], Awaitable[None]], weights_id: str) -> None:
        """End every call, and let `change` bring other weights. If it fails, the backend is stopped."""
        backend = await self._close()
        assert backend
        try:
            await change()
        except BaseException:
            self._is_running = False
            await asyncio.to_thread(backend.stop)
            raise
        self._open(backend, weights_id)

    async def remove(self) -> None:
        """End every call, and stop the backend."""
        self._is_running = False
        if backend := await self._close():
            await asyncio.to_thread(backend.stop)

    async def _close(self) -> Backend | None:
        backend = self.backend
        self.backend = None
        self.loaded.clear()
        self._calls.interrupt(_UNLOADED)
        await until(lambda: not self._calls)
        return backend

    @asynccontextmanager
    async def using(self) -> AsyncIterator[Backend]:
        """Use the backend. The block ends with an error if the backend fails, leaves or takes other weights."""
        if self.backend is None or self.failure:
            raise UnavailableError(self.failure or _UNLOADED)
        async with self._calls.new():
            yield self.backend

    def _fail(self, failure: str) -> None:
        """End every call. The end of their channels tells the routers to send no more."""
        if self._is_running:
            self.failure = failure
            self._calls.interrupt(failure)
