"""How the controller's folder gets back the weights and adapters that it lacks, as on a node that is new to it."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from baton.deploy.copying import fetch_folder
from baton.deploy.deployment import Deployment
from baton.deploy.staging import files_in
from baton.errors import BatonError

logger = logging.getLogger(__name__)


class Holder(Protocol):
    id: str
    address: str

    async def call(self, method: str, *arguments: Any) -> Any: ...


class Refiller:
    def __init__(self, deployment: Deployment, holders: Callable[[], Sequence[Holder]]) -> None:
        self._deployment = deployment
        self._holders = holders
        self._refilling = asyncio.Lock()

    async def refill(self, keys: Iterable[str]) -> None:
        """A folder that no worker has stays missing, and whoever needs it then says so."""
        async with self._refilling:
            for key in keys:
                if not files_in(self._deployment.store / key):
                    await self._fetch(key)

    async def _fetch(self, key: str) -> None:
        for worker in self._holders():
            try:
                if await worker.call("has_copy", key):
                    await fetch_folder(worker.address, self._deployment.trust, self._deployment.store / key)
                    logger.info("the controller has its copy of %s again, from worker %s", key, worker.id)
                    return
            except BatonError as error:
                logger.warning("worker %s could not give back %s: %s", worker.id, key, error)
