"""The queue, over pretend workers. Blocks have 16 tokens, and each sequence reserves one to spare."""

import asyncio
from itertools import count

import pytest

from baton import OverloadedError, SamplingParams, UnavailableError
from baton.config import RouterConfig
from baton.models.caches import ALL, Cache
from baton.requests.builder import Request
from baton.router.scheduling import Admission, Candidate, QueueOrder
from baton.transport.members import Member
from tests.support.loops import in_a_loop, settled


class Queue:
    def __init__(self, num_blocks=10, max_batch_size=1024, **config):
        member = Member("generation-0", "generation", 1, "a:1", max_batch_size)
        self.worker = Candidate("generation", "a", ready=True, num_blocks=num_blocks, member=member)
        self.admission = Admission(RouterConfig(**config), block_size=16, max_model_len=4096)
        self.admission.workers = [self.worker]
        self._arrivals = count()

    async def ask(self, num_prompt=16, max_tokens=48, new=True, **fields):
        """By default, for five blocks."""
        params = SamplingParams(max_tokens=max_tokens, **fields)
        order = QueueOrder(new, params.priority, next(self._arrivals))
        task = asyncio.create_task(self.admission.admit(Request("id", [1] * num_prompt, params), order, not new))
        await settled()
        return task

    async def release(self, task):
        self.admission.release(task.result())
        await settled()


def done(*tasks):
    return [task.done() for task in tasks]


@pytest.mark.parametrize(
    ("request_", "num_blocks"),
    [
        ({"num_prompt": 16, "max_tokens": 48}, 1 + 3 + 1),
        ({"num_prompt": 17, "max_tokens": 48}, 1 + 4 + 1),
        ({"num_prompt": 40, "max_tokens": 8, "n": 3}, 2 + 3 * (1 + 1)),
        ({"num_prompt": 16, "max_tokens": None}, 1 + 512 // 16 + 1),
        ({"num_prompt": 4080, "max_tokens": 999}, 255 + 1 + 1),
    ],
)
@in_a_loop
async def test_a_request_reserves_its_prompt_once_and_each_reply_and_gives_all_back(request_, num_blocks):
    queue = Queue()
    task = await queue.ask(**request_)
    assert queue.worker.reserved_blocks[0] == num_blocks
    await queue.release(task)
    assert (queue.worker.reserved_blocks[0], queue.worker.reserved_sequences, queue.worker.load) == (0, 0, 0)


@in_a_loop
async def test_a_reply_without_max_tokens_keeps_its_headroom_as_it_grows():
    queue = Queue()
    task = await queue.ask(max_tokens=None)
    queue.admission.extend(task.result(), num_known=160)
    assert queue.worker.reserved_blocks[0] == 1 + (160 + 512) // 16 + 1
    await queue.release(task)
    assert queue.worker.reserved_blocks[0] == 0


@in_a_loop
async def test_a_small_request_does_not_overtake_a_large_one():
    queue = Queue()
    first = await queue.ask()
    large = await queue.ask(max_tokens=80)
    small = await queue.ask(max_tokens=1)
    assert done(first, large, small) == [True, False, False]
    await queue.release(first)
    assert done(large, small) == [True, True]


@in_a_loop
async def test_a_request_that_leaves_the_head_of_the_queue_lets_the_next_in():
    queue = Queue()
    await queue.ask()
    large = await queue.ask(max_tokens=80)
    small = await queue.ask(max_tokens=1)
    large.cancel()
    await settled()
    assert (small.done(), queue.admission.num_queued) == (True, 0)


@in_a_loop
async def test_a_request_that_is_cancelled_as_it_is_admitted_holds_nothing():
    queue = Queue(num_blocks=5)
    first = await queue.ask()
    second = await queue.ask()
    queue.admission.release(first.result())
    second.cancel()
    await settled()
    assert (second.cancelled(), queue.worker.reserved_blocks[0]) == (True, 0)


@in_a_loop
async def test_a_full_queue_refuses_the_last_in_line_and_never_a_recovery():
    queue = Queue(num_blocks=5, max_queued_requests=1)
    running = await queue.ask()
    ordinary = await queue.ask()
    urgent = await queue.ask(priority=-1)
    assert isinstance(ordinary.exception(), OverloadedError)
    recoveries = [await queue.ask(new=False) for _ in range(2)]
    assert isinstance(urgent.exception(), OverloadedError)
    await queue.release(running)
    assert done(*recoveries) == [True, False]


@in_a_loop
async def test_a_pause_holds_new_requests_and_lets_recoveries_through():
    queue = Queue()
    queue.admission.paused = True
    new = await queue.ask()
    recovery = await queue.ask(new=False)
    assert done(new, recovery) == [False, True]
    queue.admission.paused = False
    queue.admission.dispatch()
    await new


@pytest.mark.parametrize(
    ("settings", "num_routers", "num_admitted"),
    [
        ({"num_blocks": 20}, 1, 4),
        ({"num_blocks": 20}, 2, 2),
        ({"num_blocks": 1}, 1, 1),  # the worker itself copes
        ({"num_blocks": 1, "capacity_scheduler_policy": "max_utilization", "max_batch_size": 6}, 1, 6),
        ({"num_blocks": None, "max_batch_size": 6}, 2, 3),
    ],
)
@in_a_loop
async def test_a_router_fills_its_share_of_a_worker(settings, num_routers, num_admitted):
    queue = Queue(**settings)
    queue.admission.num_routers = num_routers
    assert sum(done(*[await queue.ask() for _ in range(8)])) == num_admitted


@in_a_loop
async def test_requests_wait_for_a_worker_until_the_restart_timeout():
    queue = Queue(restart_timeout=120)
    queue.worker.ready = False
    patient = await queue.ask()
    await asyncio.sleep(119)
    queue.worker.ready = True
    queue.admission.dispatch()
    await patient
    queue.worker.ready = False
    with pytest.raises(UnavailableError, match="no generation worker came up in 120 s"):
        await (await queue.ask())


@pytest.mark.parametrize(
    ("caches", "width", "num_admitted"),
    [
        ([Cache("full", 16, ALL, 90)], 1, 1),
        ([Cache("window", 16, 31, 90)], 1, 90 // (3 + 1)),
        ([Cache("full", 16, ALL, 9000), Cache("state", 128, 1, 12)], 1, 12),
        ([Cache("full", 16, ALL, 9000), Cache("state", 128, 1, 12)], 4, 3),
    ],
)
@in_a_loop
async def test_a_long_reply_reserves_only_its_window_and_its_state(caches, width, num_admitted):
    queue = Queue()
    queue.worker.caches = caches
    tasks = [await queue.ask(max_tokens=1000, n=width) for _ in range(30)]
    assert sum(done(*tasks)) == num_admitted
