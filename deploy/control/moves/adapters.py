"""Loading and unloading LoRA adapters. No request pauses for either.

The routers hear of a new adapter once every worker has it. One that is replaced or unloaded *retires*: it stays on the
workers until every router, those that are leaving included, reports that no request runs on it.
"""

import logging

from baton.deploy.control.changes import LoadAdapter, UnloadAdapter, check_name_is_free
from baton.deploy.control.moves import Cluster
from baton.deploy.control.processes.state import Target
from baton.deploy.staging import StoredAdapter
from baton.errors import InvalidRequestError, NotFoundError

logger = logging.getLogger(__name__)


class Adapters:
    """Owns the journal's `retiring_adapters`, and tells which adapters the workers should hold."""

    def __init__(self, cluster: Cluster) -> None:
        self._journal = cluster.journal
        self._workers = cluster.workers
        self._routers = cluster.routers
        self._max_loras = cluster.deployments.first.config.engine.max_loras

    @property
    def to_hold(self) -> frozenset[StoredAdapter]:
        load = self.load_with_a_slot
        return self._in_service | {load.adapter} if load else self._in_service

    @property
    def _in_service(self) -> frozenset[StoredAdapter]:
        return frozenset({*self._journal.reached.adapters.values(), *self._journal.retiring_adapters})

    @property
    def load_with_a_slot(self) -> LoadAdapter | None:
        """Return the load that is under way, unless it has to wait for a retiring adapter's slot.

        A worker has one slot more than `--max-loras`. With `--max-loras 1`, say, B can replace A while a stream runs on
        A. If C then replaces B, it waits until that stream has ended.
        """
        if (load := self._journal.under_way(LoadAdapter)) is None:
            return None
        digests = {adapter.digest for adapter in self._in_service} | {load.adapter.digest}
        return load if len(digests) <= self._max_loras + 1 else None

    def advance(self, target: Target) -> None:
        journal = self._journal
        named_before = set(journal.reached.adapters.values())
        if unload := journal.under_way(UnloadAdapter):
            if unload.name in journal.reached.adapters:
                journal.finish(unload)
                logger.info("adapter %r is unloaded", unload.name)
            else:
                journal.fail(unload, NotFoundError(f"adapter {unload.name!r:.200} is not loaded"))
        elif load := journal.under_way(LoadAdapter):
            self._advance_load(load, is_asleep=target.weights is None)
        named = set(journal.reached.adapters.values())
        named_digests = {adapter.digest for adapter in named}
        retiring = {
            adapter
            for adapter in (journal.retiring_adapters | named_before) - named
            if adapter.digest not in named_digests and not self._routers.are_done_with_adapter(adapter.digest)
        }
        if retiring != journal.retiring_adapters:  # an equal set in another order would count as a new journal
            journal.retiring_adapters = retiring

    def _advance_load(self, load: LoadAdapter, is_asleep: bool) -> None:
        try:  # again, since the loads before it in the queue may have taken the name or the last place
            check_name_is_free(self._journal.reached, load.name, load.may_replace, self._max_loras)
        except InvalidRequestError as error:
            self._journal.fail(load, error)
            return
        if self.load_with_a_slot and (is_asleep or all(each.has_adapter(load.adapter) for each in self._workers.up)):
            self._journal.finish(load)
            logger.info("adapter %r is loaded", load.name)
