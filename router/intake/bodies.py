"""Collects a request's bytes as they arrive at either front door, within limits on their size and their time."""

import asyncio
from collections.abc import Awaitable, Callable

from baton.concurrency import run_sized
from baton.errors import DeadlineError, InvalidRequestError

Count = Callable[[int], None]  # takes the size of each part that arrives, and may raise to refuse it
NextPart = Callable[[], Awaitable[tuple[bytes, bool]]]  # gives the next bytes, and whether more may follow

# docs/api.md lists these limits.
PATIENCE_S = 20.0  # how long the router waits for the headers, and for each next part of a body
MIN_BYTES_PER_S = 2**14  # a body may fall `PATIENCE_S` behind this rate, and earns no credit for being ahead of it

HUGE_BODY_BYTES = 2**22  # even one pass over a larger body takes milliseconds, and few are so large without images


async def collect_body(next_part: NextPart, count: Count, max_bytes: int) -> bytes:
    parts = []
    size = 0
    loop = asyncio.get_running_loop()
    started_at = loop.time()
    on_time_until = started_at
    try:
        async with asyncio.timeout(PATIENCE_S) as deadline:
            while True:
                part, has_more = await next_part()
                size += len(part)
                if size > max_bytes:
                    raise InvalidRequestError(f"the body is larger than {max_bytes >> 20} MiB")
                count(len(part))
                if part:
                    parts.append(part)
                if not has_more:
                    break
                on_time_until = min(loop.time(), on_time_until + len(part) / MIN_BYTES_PER_S)
                deadline.reschedule(on_time_until + PATIENCE_S)
        return await run_sized(size, b"".join, parts) if size > HUGE_BODY_BYTES else b"".join(parts)
    except TimeoutError:
        raise DeadlineError(f"the body came too slowly: {size} bytes in {loop.time() - started_at:.0f} s") from None
    finally:
        parts.clear()  # otherwise an error's traceback would keep them in memory
