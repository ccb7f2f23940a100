"""Changes that meet each other, long streams, and the loss of the controller, over the pretend runtime."""

import asyncio
import random
from collections import Counter
from itertools import count

import pytest

from baton import InvalidRequestError, UnavailableError
from baton.config import EngineConfig
from baton.deploy.staging import StoredAdapter
from tests.support.loops import in_a_loop
from tests.support.runtime import failing

ONE_LORA = EngineConfig(enable_lora=True, max_loras=1)


def load(digest, name="policy"):
    return "load_adapter", name, StoredAdapter(digest, digest), True


def update(version, mode="wait"):
    return "update_weights", version, version, mode, False


async def start_with_a_stream_on_a_replaced_adapter(start):
    _, runtime = await start(engine=ONE_LORA)
    await runtime.call(*load("a"))
    stream = runtime.router.begin_stream("policy")
    await runtime.call(*load("b"))
    return runtime, stream


async def soon(call):
    return await asyncio.wait_for(asyncio.shield(call), 5)


# Each has to wait for that stream.
HELD_UP = {
    "a restart": ("restart", {}),
    "a second replacement": load("c"),
    "an update": update("held"),
    "sleep": ("sleep", False),
}


@pytest.mark.parametrize("abort", [("sleep", True), update("urgent", "abort")], ids=["sleep", "update"])
@pytest.mark.parametrize("held_up", HELD_UP)
@in_a_loop
async def test_an_abort_always_gets_through(start, held_up, abort):
    runtime, stream = await start_with_a_stream_on_a_replaced_adapter(start)
    waiting = runtime.call(*HELD_UP[held_up])
    await asyncio.sleep(10)
    assert (waiting.done(), stream.is_served) == (False, True)
    await soon(runtime.call(*abort))
    assert stream.state == "aborted"
    await soon(waiting)


@pytest.mark.parametrize(
    "other", [("scale", 2, 2), ("scale", 0, None), ("unload_adapter", "policy"), ("wake", ())], ids=str
)
@pytest.mark.parametrize("held_up", ["a restart", "a second replacement", "an update"])
@in_a_loop
async def test_a_change_that_waits_for_a_stream_holds_up_no_other(start, held_up, other):
    runtime, stream = await start_with_a_stream_on_a_replaced_adapter(start)
    waiting = runtime.call(*HELD_UP[held_up])
    await asyncio.sleep(10)
    await soon(runtime.call(*other))
    assert stream.is_served
    stream.state = "ended"
    await soon(waiting)
    await asyncio.sleep(1)
    runtime.assert_in_order()


@in_a_loop
async def test_a_wake_calls_off_a_sleep_that_waits_for_a_stream(start):
    runtime, stream = await start_with_a_stream_on_a_replaced_adapter(start)
    sleeping = runtime.call("sleep", False)
    await asyncio.sleep(10)
    await soon(runtime.call("wake", ()))
    with pytest.raises(InvalidRequestError, match="woken before it had fallen asleep"):
        await sleeping
    assert (runtime.view.state, stream.is_served) == ("serving", True)


@pytest.mark.parametrize("held_up", HELD_UP)
@in_a_loop
async def test_the_stop_answers_every_caller(start, held_up):
    runtime, stream = await start_with_a_stream_on_a_replaced_adapter(start)
    waiting = runtime.call(*HELD_UP[held_up])
    await asyncio.sleep(10)
    stopping = runtime.ask("stop")
    with pytest.raises(UnavailableError, match="shutting down"):
        await soon(waiting)
    assert stream.is_served
    stream.state = "ended"
    await soon(stopping)
    assert runtime.living == []


@pytest.mark.parametrize("change", [load("b"), ("unload_adapter", "policy"), update("new")], ids=lambda each: each[0])
@in_a_loop
async def test_a_stream_on_a_router_that_is_leaving_keeps_its_adapter_and_weights(start, change):
    _, runtime = await start(engine=ONE_LORA)
    await runtime.call(*load("a"))
    old = runtime.router
    runtime.latency_s = lambda process, method: 5 if method == "prepare" else 0.001
    restarting = runtime.call("restart", {})
    await asyncio.sleep(3)
    stream = old.begin_stream("policy")
    await asyncio.sleep(5)
    changing = runtime.call(*change)
    await asyncio.sleep(10)
    assert (old.is_leaving, stream.is_served) == (True, True)
    assert runtime.view.restart.progress == "1 of 1 routers are new; waiting for the requests on the old router-0"
    stream.state = "ended"
    await soon(asyncio.gather(restarting, changing))


@in_a_loop
async def test_a_resize_does_not_fail_for_the_options_of_a_restart(start):
    _, runtime = await start()
    runtime.on_load = lambda worker, version: worker.deployment.restart_number and failing()(worker, version)
    outcomes = await asyncio.gather(runtime.call("restart", {}), runtime.call("scale", 2, 2), return_exceptions=True)
    assert (str(outcomes[0]).endswith("out of memory"), outcomes[1], len(runtime.living)) == (True, "0", 4)


@in_a_loop
async def test_an_update_does_not_fail_for_the_options_of_a_restart(start):
    _, runtime = await start()
    runtime.on_load = lambda worker, version: worker.deployment.restart_number and failing()(worker, version)
    runtime.latency_s = lambda process, method: 5 if method == "load" and process in runtime.workers[:2] else 0.001
    updating = runtime.call(*update("new"))
    await asyncio.sleep(1)
    assert runtime.view.state == "paused"
    outcomes = await asyncio.gather(runtime.call("restart", {}), updating, return_exceptions=True)
    assert (str(outcomes[0]).endswith("out of memory"), outcomes[1]) == (True, "new")


@in_a_loop
async def test_updates_that_follow_without_a_gap_do_not_fill_the_workers_disks(start):
    _, runtime = await start()
    num_copies = []
    runtime.on_load = lambda worker, version: num_copies.append(len(worker.copies))
    await asyncio.gather(*(runtime.call(*update(f"step-{index}")) for index in range(6)))
    assert (len(num_copies), max(num_copies)) == (12, 2)


@in_a_loop
async def test_weights_that_kill_a_worker_as_it_stages_them_leave_the_running_streams_a_worker(start):
    _, runtime = await start(context=0)
    runtime.router.begin_stream()

    def die(worker):
        worker.kill()
        raise UnavailableError("its process is gone")

    runtime.on_stage = die
    runtime.call(*update("huge"))
    await asyncio.sleep(10)
    assert (runtime.view.state, runtime.members) == ("paused", [("generation-0", 1)])


@pytest.mark.parametrize(
    ("options", "has_new_kernels", "is_unlike"),
    [
        ({}, False, False),
        ({"tensor_parallel_size": 2}, False, False),
        ({"tensor_parallel_size": 3}, False, True),
        ({}, True, True),
    ],
)
@in_a_loop
async def test_the_routers_hear_if_a_worker_must_leave_for_one_with_other_arithmetic(
    start, options, has_new_kernels, is_unlike
):
    _, runtime = await start(gpus=options.get("tensor_parallel_size", 1), context=0)
    stream = runtime.router.begin_stream()
    runtime.arithmetic_version += has_new_kernels
    restarting = runtime.call("restart", options)
    await asyncio.sleep(5)
    runtime.renew_controller()
    await asyncio.sleep(5)
    assert [(each.draining, each.has_unlike_successor) for each in runtime.view.members] == [(True, is_unlike)]
    stream.state = "ended"
    await soon(restarting)


@in_a_loop
async def test_a_successor_gets_the_fixed_address_even_if_the_controller_is_lost_between_the_two(start):
    _, runtime = await start(context=0, generation_urls=("127.0.0.1:9000",))
    runtime.on_effect = lambda kind: kind == "before spawning" and not runtime.living and lose_once()

    def lose_once():
        if runtime.epoch == 1:
            runtime.renew_controller()

    await runtime.call("restart", {})
    assert ([each.address for each in runtime.view.members], runtime.epoch) == (["10.0.0.0:9000"], 2)


SHAPES = [
    {},
    {"gpus": 8, "routers": 2},
    {"gpus": 2, "num_nodes": 2},  # new workers often have to wait for the old ones' GPUs
    {"gpus": 4, "context_engine": EngineConfig(enable_lora=True, max_loras=1, max_num_tokens=7)},
]
# The only errors that a caller may hear. None says that the controller was lost.
TRUE_ERRORS = "out of memory", "is asleep", "is under way", "is not loaded", "max-loras", "too few GPUs", "was woken"


class FaultRun:
    """Admin calls at random under streams. The controller dies at random times, and around each of its effects."""

    def __init__(self, runtime, seed, tally):
        self.runtime = runtime
        self.rng = random.Random(seed)
        self.tally = tally
        self.calls = []  # each with its task
        self.names = map(str, count())
        self.clock = count()
        self.began = {}
        self.ended = {}
        self.victims = []
        self.is_over = False
        runtime.latency_s = lambda process, method: self.rng.choice([0.001, 0.002, 0.02, 0.3 * (method == "load")])
        runtime.on_load = self.on_load
        runtime.on_effect = lambda kind: self.rng.random() < 0.02 and self.kill_controller(kind)

    def on_load(self, worker, version):
        has_bad_options = worker.deployment.config.engine.max_batch_size == 13
        if has_bad_options or (version.startswith("bad") and worker.pid % 2):
            failing()(worker, version)

    def kill_controller(self, moment):
        if not self.is_over:
            self.tally[f"killed {moment}"] += 1
            self.tally[f"killed in {self.runtime.controller._journal.phase.value}"] += 1
            self.runtime.renew_controller()

    def random_call(self):
        rng = self.rng
        name = next(self.names)
        return rng.choice(
            [
                ("scale", rng.randrange(3), rng.randrange(1, 4)),
                ("restart", {"max_batch_size": rng.choice([13, 100 + int(name), 100 + int(name)])}),
                update(rng.choice(["bad", "good", "good"]) + name, rng.choice(["wait", "abort", "keep"])),
                load(name, rng.choice(["policy", "policy", "other"])),
                ("unload_adapter", "policy"),
                ("sleep", rng.random() < 0.5),
                ("wake", ()),
                ("wake", (rng.choice(["weights", "kv_cache"]),)),
            ]
        )

    async def stream(self):
        """A stream loses what it runs on only if the test has killed its worker."""
        routers = [each for each in self.runtime.routers if each.views and each.alive and not each.is_leaving]
        stream = self.rng.choice(routers).begin_stream(self.rng.choice(["", "policy"]), self.rng.choice)
        for _ in range(self.rng.choice([1, 5, 40]) if stream else 0):
            if stream.state != "running" or stream.worker in self.victims:
                break
            assert stream.is_served
            self.tally["steps of streams"] += 1
            await asyncio.sleep(0.05)
        if stream and stream.state == "running":
            stream.state = "ended"

    def begin(self, call):
        task = self.runtime.call(*call)
        self.calls.append((call, task))
        self.began[task] = next(self.clock)
        task.add_done_callback(lambda _: self.ended.update({task: next(self.clock)}))

    def possibly_last(self, method):
        """Return the arguments of each call that succeeded, unless another that did began after it had ended."""
        done = {task: call[1:] for call, task in self.calls if call[0] == method and not task.exception()}
        return [done[task] for task in done if all(self.began[other] < self.ended[task] for other in done)]

    async def play(self):
        rng = self.rng
        runtime = self.runtime
        streams = []
        for _ in range(30):
            streams.append(runtime.outside(self.stream()))
            if rng.random() < 0.6:
                self.begin(self.random_call())
            await asyncio.sleep(rng.choice([0, 0.003, 0.03, 0.3]))
            if rng.random() < 0.1:
                self.kill_controller("at a random time")
            if rng.random() < 0.03 and (up := [each.pid for each in runtime.view.members if each.address]):
                victim = runtime.attach(str(rng.choice(up)))
                victim.kill()
                self.victims.append(victim)
        await asyncio.wait_for(asyncio.wait([task for _, task in self.calls]), 120)
        await asyncio.gather(*streams)
        self.is_over = True
        runtime.on_load = lambda worker, version: None  # sleep may have taken in weights that do not load
        await runtime.call("wake", ())
        await asyncio.sleep(40)

    def check(self):
        """The cluster is as the callers were told: in each queue, the last change that succeeded holds."""
        runtime = self.runtime
        view = runtime.view
        runtime.assert_in_order()
        for (method, *_), task in self.calls:
            error = task.exception()
            assert error is None or any(words in str(error) for words in TRUE_ERRORS), repr(error)
            assert not isinstance(error, UnavailableError)
            self.tally[f"{method} {'failed' if error else 'succeeded'}"] += 1
        counts = Counter(member.role for member in view.members)
        assert (counts["context"], counts["generation"]) in (self.possibly_last("scale") or [(1, 1)])
        assert view.weights_version in ([each[0] for each in self.possibly_last("update_weights")] or ["0"])
        assert {worker.version for worker in runtime.living} == {view.weights_version}
        assert all(worker.adapters == set(view.adapters.values()) for worker in runtime.living)
        assert set(view.adapters.values()) <= {each[1].digest for each in self.possibly_last("load_adapter")}
        if view.restart.number and view.restart.state == "done":
            configs = [each.deployment.config for each in runtime.workers + runtime.routers if each.alive]
            (size,) = {config.engine.max_batch_size for config in configs}
            assert ({"max_batch_size": size},) in self.possibly_last("restart")


@pytest.mark.parametrize("num_seeds", [24, pytest.param(200, marks=pytest.mark.acceptance)])
def test_random_changes_under_streams_outlast_any_loss_of_the_controller(start, caplog, num_seeds):
    tally = Counter()

    @in_a_loop
    async def play(seed):
        _, runtime = await start(engine=ONE_LORA, **SHAPES[seed % len(SHAPES)])
        run = FaultRun(runtime, seed, tally)
        await run.play()
        run.check()

    for seed in range(num_seeds):
        print("seed", seed)
        play(seed)
        assert not [record for record in caplog.records if record.exc_info]
        caplog.clear()
    print(dict(sorted(tally.items())))
    phases = "serving", "pausing", "switching", "falling asleep", "asleep", "waking"
    assert all(tally[f"killed in {phase}"] for phase in phases)
    assert all(tally[f"killed {when} writing the journal"] for when in ("before", "after"))
    assert all(
        tally[f"{method} {end}"] for method in ("scale", "restart", "update_weights") for end in ("failed", "succeeded")
    )
