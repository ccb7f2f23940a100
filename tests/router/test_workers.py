"""When a router gives a worker its credits back."""

import asyncio
import time
from unittest.mock import Mock

import pytest

from baton.router.workers import Worker
from tests.support.loops import in_a_loop


@pytest.mark.parametrize(("num_deltas", "worked_s", "rest_s"), [(8, 0.01, 0), (500, 0.01, 0.07), (500, 3, 1)])
@in_a_loop
async def test_only_a_frame_of_many_streams_keeps_its_credit_and_never_for_long(
    num_deltas, worked_s, rest_s, monkeypatch
):
    monkeypatch.setattr(time, "perf_counter", lambda: worked_s)
    returned = asyncio.Event()
    Worker._rest_and_return_credit(Mock(_return_credit=returned.set), 0, num_deltas)
    await returned.wait()
    assert asyncio.get_running_loop().time() == pytest.approx(rest_s)
