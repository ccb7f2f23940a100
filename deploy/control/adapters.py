"""The cluster's LoRA adapters. One that is replaced or unloaded stays on the workers until its requests have ended."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from baton.concurrency import BackgroundTasks, until
from baton.deploy.control.workers import WorkerSet
from baton.deploy.staging import StoredAdapter, remove_folder
from baton.errors import BatonError, InvalidRequestError, NotFoundError
from baton.transport.members import MAX_VERSION_LENGTH, AdapterTemplate

logger = logging.getLogger(__name__)

_POLL_S = 0.25


class AdapterSet:
    """Owns their names and their folders. Only the controller calls it, for one change at a time.

    `tell_routers` calls one of the routers' methods with the present view.
    """

    def __init__(self, workers: WorkerSet, tell_routers: Callable[[str], Awaitable[list[Any]]]) -> None:
        self._workers = workers
        self._tell_routers = tell_routers
        self.named: dict[str, StoredAdapter] = {}
        self._leaving: set[StoredAdapter] = set()
        self._retiring = asyncio.Lock()
        self._tasks = BackgroundTasks()

    @property
    def digests(self) -> dict[str, str]:
        return {name: adapter.digest for name, adapter in self.named.items()}

    @property
    def templates(self) -> dict[str, AdapterTemplate]:
        return {name: adapter.chat_template for name, adapter in self.named.items() if adapter.chat_template}

    def journal(self) -> tuple[dict[str, StoredAdapter], set[StoredAdapter]]:
        return self.named, self._leaving

    def restore(self, journal: tuple[dict[str, StoredAdapter], set[StoredAdapter]]) -> None:
        self.named, self._leaving = journal
        self._workers.adapters = frozenset({*self.named.values(), *self._leaving})

    def check(self, name: str, replaces: bool) -> None:
        """Refuse what `load` would."""
        deployment = self._workers.deployment
        engine = deployment.config.engine
        if not engine.enable_lora:
            raise InvalidRequestError("this cluster takes no adapters: start it with --enable-lora")
        if not (0 < len(name) <= MAX_VERSION_LENGTH and name.isprintable()):
            raise InvalidRequestError(f"an adapter's name must be 1 to {MAX_VERSION_LENGTH} printable characters")
        if name in deployment.intake.names:
            raise InvalidRequestError(f"{name!r} is the model's own name")
        if name in self.named and not replaces:
            raise InvalidRequestError(f"adapter {name!r} is loaded already: ask to replace it (load_inplace)")
        if name not in self.named and len(self.named) >= engine.max_loras:
            raise InvalidRequestError(f"--max-loras is {engine.max_loras}, and that many adapters are loaded")

    async def load(self, name: str, adapter: StoredAdapter, replaces: bool) -> None:
        """It takes over the adapter's folder."""
        try:
            self.check(name, replaces)
            most = self._workers.deployment.config.engine.max_loras  # a worker has one slot more
            await until(lambda: len(self._workers.adapters) <= most)
            self._workers.adapters |= {adapter}
            await self._workers.sync_adapters()
        except BatonError:
            await self._drop({adapter})
            raise
        old = self.named.get(name)
        self.named[name] = adapter
        logger.info("adapter %r is loaded", name)
        await self._publish(old)

    async def unload(self, name: str) -> None:
        if name not in self.named:
            raise NotFoundError(f"adapter {name!r:.200} is not loaded")
        logger.info("adapter %r is unloaded", name)
        await self._publish(self.named.pop(name))

    async def retire(self) -> None:
        """Drop each of those that are leaving, once its requests have ended."""
        async with self._retiring:
            while leaving := set(self._leaving):
                in_use = set().union(*await self._tell_routers("old_adapters_in_use"))
                if unused := {each for each in leaving if each.digest not in in_use}:
                    await self._drop(unused)
                    self._leaving -= unused
                else:
                    await asyncio.sleep(_POLL_S)

    async def _publish(self, old: StoredAdapter | None) -> None:
        self._leaving |= {old} if old else set()
        await self._tell_routers("follow")
        self._tasks.spawn(self.retire())

    async def _drop(self, adapters: set[StoredAdapter]) -> None:
        self._workers.adapters -= adapters
        with suppress(BatonError):  # such a worker is told again with the next change
            await self._workers.sync_adapters()
        for adapter in adapters:
            await remove_folder(self._workers.deployment.store / adapter.key)
