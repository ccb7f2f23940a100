"""Builds and owns all that moves a worker's KV: the transfers between workers, NIXL's link and the tiers."""

from functools import partial

from baton.config import EngineConfig
from baton.config.arithmetic import Arithmetic
from baton.engine.kv.nixl import Link, NixlMover
from baton.engine.kv.tiers.stack import Tiers
from baton.engine.kv.transfer import KvMover, Movers, Transfers
from baton.engine.runner import Runner


class Traffic:
    """Owns the transfers, the tiers and the link for the backend. Only `close` is not for the event loop."""

    def __init__(
        self, runner: Runner, movers: list[KvMover], config: EngineConfig, arithmetic: Arithmetic, host: str
    ) -> None:
        has_tiers = config.kv_offloading_size or config.kv_cache_dir
        self._new_tiers = partial(Tiers, config, caches=runner.caches, movers=movers)
        self.tiers = self._new_tiers(arithmetic.storage_key) if has_tiers else None
        self._link = Link([mover.regions for mover in movers], host) if config.kv_transport == "nixl" else None
        if self._link:
            movers = [NixlMover(mover, self._link, runner.fence) for mover in movers]
        self.transfers = Transfers(Movers(movers, runner.caches, config.kv_transport), arithmetic, self._stop_storing)

    def change_arithmetic(self, arithmetic: Arithmetic) -> None:
        """Go on under new weights, with empty pools. The caller closes the old tiers, and starts the new ones."""
        self.transfers.arithmetic = arithmetic
        if old := self.tiers:
            self.tiers = self._new_tiers(arithmetic.storage_key)
            self.tiers.counters = old.counters

    def close(self) -> None:
        if self._link:
            self._link.close()

    def stats(self) -> dict[str, int]:
        return {**self.transfers.counters, **(self.tiers.counters if self.tiers else {})}

    def _stop_storing(self) -> None:
        if self.tiers:
            self.tiers.stop_writing()
