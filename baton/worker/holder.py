"""A worker's backend, which can be taken out and replaced while the worker's server stays up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from baton.concurrency.interrupts import OpenCalls, until
from baton.errors import UnavailableError
from baton.transport.members import FIRST_VERSION
from baton.worker.backend import Backend

_UNLOADED = "the worker has no weights loaded"


class BackendHolder:
    """Owns the backend and the calls that use it, which it ends if the backend fails or leaves. Use it on the loop."""

    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.weights_version = FIRST_VERSION
        self.failure: str | None = None  # only a new process mends one
        self.loaded = asyncio.Event()
        self._calls = OpenCalls()

    def install(self, backend: Backend, weights_version: str = FIRST_VERSION) -> None:
        backend.start(self._fail)
        self.backend = backend
        self.weights_version = weights_version
        self.loaded.set()

    async def remove(self) -> None:
        """End every call, and stop the backend."""
        backend = self.backend
        self.backend = None
        if backend is None:
            return
        self.loaded.clear()
        self._calls.interrupt(_UNLOADED)
        await until(lambda: not self._calls)
        await asyncio.to_thread(backend.stop)

    @asynccontextmanager
    async def using(self, weights_version: str) -> AsyncIterator[Backend]:
        """An empty version stands for any."""
        if self.backend is None or self.failure:
            raise UnavailableError(self.failure or _UNLOADED)
        if weights_version not in ("", self.weights_version):
            raise UnavailableError(f"the worker has weights {self.weights_version!r}, not {weights_version!r}")
        async with self._calls.new():
            yield self.backend

    def _fail(self, failure: str) -> None:
        """Ending `WatchCache` with the other calls also tells the routers to send no more."""
        if self.backend is not None:  # one that is being stopped may fail
            self.failure = failure
            self._calls.interrupt(failure)
