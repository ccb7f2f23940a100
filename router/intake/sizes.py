"""Keeping a large request from holding up the streams on the router's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from baton.errors import InvalidRequestError

T = TypeVar("T")

MAX_BRACKETS = 2**21  # an empty list is 2 bytes of JSON and 80 in memory

SHORT = 4096  # characters, ids or bytes; more are handled off the event loop
LONG = 2**18
# Tokenizing a long text takes much memory, so few run at once, and ordinary prompts never wait behind them.
_ORDINARY_WORK = ThreadPoolExecutor(4, "intake")
_LONG_WORK = ThreadPoolExecutor(2, "intake-long")


async def run_sized(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do work whose cost grows with `size` where it holds up no stream."""
    if size <= SHORT:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(
        _LONG_WORK if size > LONG else _ORDINARY_WORK, work, *arguments
    )


def check_brackets(body: bytes) -> None:
    if len(body) > MAX_BRACKETS and body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise InvalidRequestError(f"the request has more than {MAX_BRACKETS} opening brackets")
