"""The controller's folder of updated weights and adapters. Each lies in a folder of its own, named by a key."""

import asyncio
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.concurrency import BackgroundTasks
from baton.deploy import broadcast
from baton.deploy.control.processes.supervision import Process, answers_of_the_living
from baton.deploy.copying import fetch_folder
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.worker import WorkerHost
from baton.deploy.staging import files_in, remove_folder
from baton.errors import BatonError
from baton.storage import spares

logger = logging.getLogger(__name__)


async def retire_folder(folder: Path, deployment: Deployment) -> None:
    """Remove a folder of the store. Its files stay as spares, but only in a cluster that cannot outlive this machine.

    After a power cut, a spare that was overwritten could hold a mixture of two updates and still look whole.
    """
    if deployment.is_on_one_machine:
        await asyncio.to_thread(spares.retire, folder)
    else:
        await remove_folder(folder)


@dataclass(frozen=True)
class Peer:
    """A worker that can take a copy of a folder, or give one back."""

    id: str
    node_id: str
    address: str
    process: Process[WorkerHost]


class Store:
    """Owns the folders that the journal names, and removes each one once the journal no longer does.

    A folder that is still being received belongs to its call, until `take_over` is called for it.
    """

    def __init__(self, deployment: Deployment) -> None:
        self.folder = deployment.store
        self._deployment = deployment
        # What an earlier controller was receiving is in no journal, so it goes in the first turn.
        self._owned_keys = {each.name for each in self.folder.glob("*")}
        self._removals = BackgroundTasks()
        self._refilling = asyncio.Lock()

    def take_over(self, keys: Iterable[str]) -> None:
        self._owned_keys.update(keys)

    def keep_only(self, keys: Collection[str]) -> None:
        """Begin to remove all other folders that the store owns."""
        for key in self._owned_keys.difference(keys):
            self._removals.spawn(retire_folder(self.folder / key, self._deployment))
        self._owned_keys = set(keys)

    async def await_removals(self) -> None:
        if removals := list(self._removals):
            await asyncio.wait(removals)

    async def refill(self, keys: Collection[str], peers: Sequence[Peer]) -> frozenset[str]:
        """Get back from the workers any of these folders that is missing, as on a node that is new to the controller.

        Return the keys of those that are still missing, because no worker has them or could give them back.
        """
        async with self._refilling:
            for key in keys:
                if not files_in(self.folder / key):
                    await self._fetch(key, peers)
            return frozenset(key for key in keys if not files_in(self.folder / key))

    async def _fetch(self, key: str, peers: Sequence[Peer]) -> None:
        for peer in peers:
            try:
                if await peer.process.call(WorkerHost.has_copy, key):
                    await fetch_folder(peer.address, self._deployment.trust, self.folder / key)
                    logger.info("the controller has its copy of %s again, from worker %s", key, peer.id)
                    return
            except BatonError as error:
                logger.warning("worker %s could not give back %s: %s", peer.id, key, error)

    async def broadcast(self, key: str, peers: Sequence[Peer], own_ip: str) -> None:
        """Send a folder to the workers on other nodes, all at once. A worker that gets none fetches its own copy later.

        A broadcast gains nothing for a single worker, and the cluster's TLS cannot cover it.
        """
        remote = [peer for peer in peers if peer.node_id != self._deployment.controller_node]
        if len(remote) < 2 or self._deployment.trust.certificate:
            return
        folder = self.folder / key
        try:
            announced, listener = await asyncio.to_thread(broadcast.announce, folder, own_ip, len(remote))
            sending = asyncio.to_thread(broadcast.send, announced, listener, folder)
            receiving = [
                peer.process.call(WorkerHost.receive, announced, rank, key) for rank, peer in enumerate(remote, 1)
            ]
            await answers_of_the_living([sending, *receiving])
            logger.info("the weights were broadcast to %d workers", len(remote))
        except (BatonError, OSError) as error:
            logger.warning("each worker fetches the weights for itself: %s", error)
