"""A worker's backend, which can be taken out and replaced while the worker's server stays up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from baton.engine.backend import Backend
from baton.errors import BatonError, UnavailableError
from baton.interrupts import OpenCalls, until
from baton.members import FIRST_VERSION

_UNLOADED = "the worker has no weights loaded"


class Station:
    """Use it on the event loop that serves."""

    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.weights_version = FIRST_VERSION
        self.failure: str | None = None  # only a new process mends one
        self.loaded = asyncio.Event()
        self._calls = OpenCalls()

    def install(self, backend: Backend, weights_version: str = FIRST_VERSION) -> None:
        backend.start()
        self.backend, self.weights_version = backend, weights_version
        self._watching = asyncio.create_task(self._watch(backend))
        self.loaded.set()

    async def remove(self) -> None:
        """End every call, and stop the backend."""
        backend, self.backend = self.backend, None
        if backend is None:
            return
        self.loaded.clear()
        self._watching.cancel()
        self._calls.interrupt(_UNLOADED)
        await until(lambda: not self._calls and self._watching.done())
        del self._watching  # its traceback refers to the backend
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

    async def _watch(self, backend: Backend) -> None:
        try:
            async with backend.watch_cache() as changes:
                async for _ in changes:
                    pass
        except BatonError as error:
            self.failure = str(error)
