"""The controller's calls to Ray's head, while the head is away. No Ray is started."""

import asyncio
import threading
import time

import pytest

from baton.deploy.ray import head
from baton.deploy.ray.head import Head, result_of


def test_a_call_has_ended_when_it_returns_and_an_error_spoils_no_later_call():
    calls = Head()
    failed = calls.call(lambda: 1 / 0)
    assert isinstance(failed.exception(timeout=0), ZeroDivisionError)
    assert calls.call(lambda: 7).result(timeout=0) == 7
    assert not calls.is_away()


def test_calls_that_pile_up_cost_one_wait_and_take_effect_in_order(monkeypatch):
    monkeypatch.setattr(head, "_PATIENCE_S", 0.2)
    calls = Head()
    is_back = threading.Event()
    effects = []
    began = time.monotonic()
    calls.call(is_back.wait)
    futures = [calls.call(lambda index=index: effects.append(index)) for index in range(100)]
    assert time.monotonic() - began < 10  # a wait for each would take 20 s
    assert calls.is_away() and not effects
    is_back.set()
    futures[-1].result(timeout=60)
    assert effects == list(range(100))
    assert not calls.is_away()


def test_a_call_takes_effect_even_if_its_task_is_cancelled():
    """A process that is ended while it waits to be spawned is killed by a later call, which needs its handle."""
    calls = Head()
    is_back = threading.Event()
    calls.submit(is_back.wait)
    spawned = calls.submit(lambda: "handle")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(result_of(spawned), 0.01))
    is_back.set()
    assert spawned.result(timeout=60) == "handle"
