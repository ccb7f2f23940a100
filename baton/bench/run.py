"""Play a workload against a server."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from baton.bench.targets import Record, connect
from baton.bench.workloads import Item, Workload
from baton.errors import BatonError


async def play(
    workload: Workload,
    url: str,
    model: str | None = None,
    extra: dict[str, Any] | None = None,
    on_done: Callable[[], None] = lambda: None,
) -> list[Record]:
    """A request that fails is recorded with its error, and the others go on."""
    slots = asyncio.Semaphore(workload.concurrency or len(workload.items))
    async with connect(url, model, extra or {}) as send:
        start = time.perf_counter()

        async def one(item: Item) -> Record:
            await asyncio.sleep(item.start_s)
            async with slots:
                record = Record(time.perf_counter() - start, len(item.prompt_ids))
                try:
                    await send(item, record)
                    if record.output_tokens < item.output_len or not record.arrivals_s:
                        raise BatonError(f"asked for {item.output_len} tokens, and usage shows {record.output_tokens}")
                except BatonError as error:
                    record.error = str(error)
            on_done()
            return record

        return await asyncio.gather(*map(one, workload.items))
