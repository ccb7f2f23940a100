import asyncio
from unittest.mock import Mock

import pytest

from baton import UnavailableError
from baton.worker.channel import BackendHolder
from tests.support.loops import in_a_loop, settled


async def holding():
    """A holder, a call that is open on it, and how its backend reports a failure."""
    holder = BackendHolder()
    holder.install(backend := Mock())

    async def call():
        async with holder.using():
            await asyncio.Event().wait()

    task = asyncio.create_task(call())
    await settled()
    return holder, task, backend.start.call_args.args[0]


@in_a_loop
async def test_a_failure_ends_the_open_calls_and_refuses_new_ones():
    holder, call, fail = await holding()
    fail("it crashed")
    with pytest.raises(UnavailableError, match="it crashed"):
        await call
    with pytest.raises(UnavailableError, match="it crashed"):
        await holder.using().__aenter__()


@in_a_loop
async def test_a_backend_that_fails_as_it_leaves_does_not_fail_the_worker():
    holder, call, fail = await holding()
    removing = asyncio.create_task(holder.remove())
    await settled()
    fail("it crashed")
    removing.cancel()
    with pytest.raises(UnavailableError, match="no weights loaded"):
        await call
    assert holder.failure is None


@in_a_loop
async def test_a_backend_that_fails_during_a_switch_fails_the_worker():
    holder, call, fail = await holding()

    async def change():
        fail("it crashed")

    await holder.switch(change, "new")
    with pytest.raises(UnavailableError, match="no weights loaded"):
        await call
    assert holder.failure == "it crashed"
