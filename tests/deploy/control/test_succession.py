"""A new controller, and restarts, over the pretend runtime."""

import asyncio
import json
import re
from unittest.mock import AsyncMock

import pytest

from baton import InvalidRequestError, StartupError, UnavailableError
from baton.config import AutoscalingConfig, ClusterConfig, EngineConfig
from baton.config.changes import options_for_restart
from baton.deploy.control import store
from baton.errors import StorageError
from tests.support.loops import in_a_loop
from tests.support.runtime import failing

MOMENTS_S = [0.0005 + index * 0.0015 for index in range(30)]  # a call takes one to three milliseconds


async def lose_controller(runtime, after_s, *change):
    """Returns the outcome that the change's caller hears, or its error."""
    calling = runtime.call(*change)
    await asyncio.sleep(after_s)
    runtime.renew_controller()
    await asyncio.sleep(20)
    return calling.exception() or calling.result()


@in_a_loop
async def test_a_new_controller_adopts_the_processes_and_keeps_them_alive(start):
    _, runtime = await start(gpus=2)
    await runtime.ask("update_weights", "key", "step-1", "wait")
    runtime.renew_controller()
    await asyncio.sleep(60)
    assert [(worker.alive, worker.num_loads) for worker in runtime.workers] == [(True, 2)] * 2
    runtime.assert_in_order()
    runtime.workers[0].kill()
    await asyncio.sleep(5)
    assert [worker.version for worker in runtime.living] == ["step-1"] * 2
    assert await runtime.ask("update_weights", "other", None, "wait") == "2"


@pytest.mark.parametrize("counts", [(1, 3), (0, 1), (3, 2)])
@pytest.mark.parametrize("context_engine", [None, EngineConfig(max_num_tokens=7)])
@in_a_loop
async def test_scaling_is_finished_whenever_the_controller_is_lost(start, counts, context_engine):
    for after_s in MOMENTS_S[:10]:
        _, runtime = await start(gpus=5, context=2, context_engine=context_engine)
        assert await lose_controller(runtime, after_s, "scale", *counts) == "0"
        runtime.assert_in_order()
        assert [member.role for member in runtime.view.members] == ["context"] * counts[0] + ["generation"] * counts[1]


@in_a_loop
async def test_an_update_is_finished_whenever_the_controller_is_lost(start):
    for after_s in MOMENTS_S[:12]:
        _, runtime = await start(gpus=2)
        assert await lose_controller(runtime, after_s, "update_weights", "key", None, "wait", False) == "1"
        runtime.assert_in_order()
        assert (runtime.view.state, runtime.view.weights_version) == ("serving", "1")
        assert [(worker.version, worker.num_loads) for worker in runtime.workers] == [("1", 2)] * 2


@in_a_loop
async def test_the_next_controller_tells_how_a_change_failed(start):
    _, runtime = await start()
    runtime.on_load = failing(only="bad")
    await asyncio.wait([runtime.ask("update_weights", "key", "bad", "wait", False, "the-id")])
    runtime.renew_controller()
    with pytest.raises(StartupError, match="out of memory"):
        await runtime.ask("await_change", "the-id")


@in_a_loop
async def test_a_change_that_was_said_not_to_have_happened_never_does(start):
    _, runtime = await start()
    for call in [("await_change", "late"), ("sleep", False, "late")]:
        with pytest.raises(UnavailableError, match="nothing was changed"):
            await runtime.ask(*call)
    assert runtime.view.state == "serving"


@pytest.mark.parametrize("change_id", ["start", "stop"])
@in_a_loop
async def test_a_callers_id_is_never_that_of_the_clusters_own_start_or_stop(start, change_id):
    _, runtime = await start()
    await runtime.ask("scale", 2, None, change_id)
    assert len(runtime.living) == 3
    await runtime.ask("stop")
    assert runtime.living == []


@in_a_loop
async def test_a_caller_who_asks_later_hears_that_the_cluster_was_stopping(start):
    _, runtime = await start()
    runtime.router.begin_stream()
    runtime.ask("stop")
    for call in [("update_weights", "key", None, "wait", False, "late"), ("await_change", "late")]:
        with pytest.raises(UnavailableError, match="shutting down"):
            await runtime.ask(*call)


@in_a_loop
async def test_a_refusal_adds_little_to_the_journal(start):
    control, runtime = await start()
    control.refuse("x" * 100_000, InvalidRequestError("no"))
    control.refuse("short", InvalidRequestError("x" * 100_000))
    await asyncio.sleep(2)
    assert len(runtime.read("journal")) < 20_000


@in_a_loop
async def test_an_update_whose_tensors_were_lost_with_the_controllers_node_may_be_sent_again(start, monkeypatch):
    _, runtime = await start()
    monkeypatch.setattr(store, "files_in", lambda folder: ())
    with pytest.raises(UnavailableError, match=UnavailableError.NOT_ACCEPTED):
        await runtime.call("update_weights", "key", None, "wait", False)
    assert runtime.view.weights_version == "0"


@in_a_loop
async def test_a_worker_that_leaves_keeps_a_copy_that_the_controller_could_not_take_back(start, monkeypatch):
    _, runtime = await start(context=2)
    await runtime.call("update_weights", "key", None, "wait", False)
    await runtime.call("scale", 1, None)
    monkeypatch.setattr(store, "files_in", lambda folder: ())
    monkeypatch.setattr(store, "fetch_folder", AsyncMock(side_effect=StorageError("the disk is full")))
    (first,) = [worker for worker in runtime.workers if not worker.alive]
    await runtime.call("scale", 0, None)
    (second,) = [worker for worker in runtime.workers if not worker.alive and worker is not first]
    assert (first.copies, second.copies) == (set(), {"key"})


@in_a_loop
async def test_a_new_controller_drains_no_worker_until_the_routers_reach_its_successor(start):
    _, runtime = await start(context=0)
    (old,) = runtime.workers
    runtime.reaches = lambda member: member.pid in (0, old.pid)
    restarting = runtime.call("restart", {})
    await asyncio.sleep(1)
    runtime.renew_controller()
    await asyncio.sleep(5)
    assert [member.draining for member in runtime.view.members] == [False, False]
    runtime.reaches = lambda member: True
    await asyncio.wait_for(restarting, 2)


@in_a_loop
async def test_a_new_controller_gives_away_no_gpu_of_a_worker_that_is_down(start):
    _, runtime = await start(gpus=2)
    runtime.latency_s = lambda process, method: 5 if method == "open" else 0.001
    runtime.workers[0].kill()
    await asyncio.sleep(2)
    runtime.renew_controller()
    with pytest.raises(InvalidRequestError, match="too few GPUs"):
        await runtime.controller.scale(2, None)  # at once, so that the first turn has it
    await asyncio.sleep(60)
    assert len(runtime.members) == 2


@in_a_loop
async def test_sleep_outlasts_the_controller(start):
    _, runtime = await start(gpus=2)
    await lose_controller(runtime, 0.0005, "sleep", False)
    assert ([worker.version for worker in runtime.workers], runtime.view.state) == ([None, None], "asleep")
    assert await runtime.ask("wake") == "0"


@pytest.mark.parametrize("gpus", [2, 3])
@in_a_loop
async def test_a_restart_replaces_every_process_whenever_the_controller_is_lost(start, gpus):
    num_begun = 0
    for after_s in [*MOMENTS_S, 3]:
        _, runtime = await start(gpus=gpus, routers=2)
        assert await lose_controller(runtime, after_s, "restart", {"max_batch_size": 7, "max_retries": 5}) == "0"
        runtime.assert_in_order()
        assert (runtime.view.restart.state, len(runtime.living)) == ("done", 2)
        configs = [each.deployment.config for each in runtime.workers + runtime.routers if each.alive]
        assert [(config.engine.max_batch_size, config.router.max_retries) for config in configs] == [(7, 5)] * 4
        num_begun += len(runtime.workers) > 4
    assert num_begun  # some successors were lost with the controller


@pytest.mark.parametrize("gpus", [2, 3])
@in_a_loop
async def test_a_restart_stops_at_a_worker_that_does_not_come_up(start, gpus):
    _, runtime = await start(gpus=gpus)
    runtime.on_load = lambda worker, version: worker.deployment.restart_number and failing()(worker, version)
    await runtime.ask("restart", {"max_batch_size": 7})
    await asyncio.sleep(60)
    runtime.assert_in_order()
    assert runtime.view.restart.state == "failed"
    assert runtime.view.restart.error == "the successor of generation-0 did not start: out of memory"
    assert [member.max_batch_size for member in runtime.view.members] == [1024, 1024]


@in_a_loop
async def test_no_worker_gives_up_its_gpu_for_code_that_does_not_import(start):
    _, runtime = await start(gpus=2)
    runtime.on_import = lambda: failing()(None, None)
    await runtime.ask("restart", {})
    await asyncio.sleep(60)
    assert (runtime.view.restart.state, [worker.alive for worker in runtime.workers]) == ("failed", [True, True])


@in_a_loop
async def test_a_worker_that_left_for_broken_code_comes_back_once_that_is_mended(start):
    _, runtime = await start(gpus=2)
    runtime.on_load = failing()
    await runtime.ask("restart", {})
    await asyncio.sleep(10)
    runtime.on_load = failing(only="other")
    await asyncio.sleep(60)
    assert (runtime.view.restart.state, len(runtime.living)) == ("failed", 2)
    runtime.assert_in_order()


@in_a_loop
async def test_bad_options_cost_no_worker_whenever_the_controller_is_lost(start):
    for after_s in MOMENTS_S[:16]:
        _, runtime = await start(gpus=2)
        runtime.on_load = lambda worker, version: worker.deployment.restart_number and failing()(worker, version)
        outcome = await lose_controller(runtime, after_s, "restart", {"max_batch_size": 7})
        assert re.fullmatch("the restart has stopped: .* did not start: out of memory", str(outcome))
        assert (runtime.view.restart.state, len(runtime.living)) == ("failed", 2)
        runtime.assert_in_order()


@in_a_loop
async def test_of_two_restarts_at_once_one_is_refused(start):
    _, runtime = await start()
    results = await asyncio.gather(*(runtime.ask("restart", {}) for _ in range(2)), return_exceptions=True)
    assert list(map(str, results)) == ["1", "a restart is under way"]


@in_a_loop
async def test_a_file_leaves_alone_what_cannot_change_unless_it_sets_that(start):
    _, runtime = await start(model="by/flag", engine=EngineConfig(kv_dtype="float32", max_batch_size=7))
    await runtime.ask("restart", json.loads(json.dumps(options_for_restart(ClusterConfig()))))
    await asyncio.sleep(60)
    assert runtime.living[0].deployment.config == ClusterConfig("by/flag", engine=EngineConfig(kv_dtype="float32"))
    with pytest.raises(InvalidRequestError, match="cannot change"):
        await runtime.ask("restart", options_for_restart(ClusterConfig("in/file")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_dtype": "float32"}, "--kv-dtype cannot change in a restart"),
        ({"generation": 2}, "use `baton scale`"),
        ({"max_batch_size": "many"}, "--max-batch-size cannot be 'many'"),
        ({"max_batch_size": 0}, "--max-batch-size must be at least 1"),
        ({"colour": 1}, "there is no option 'colour'"),
    ],
)
@in_a_loop
async def test_a_restart_refuses_options_before_it_touches_anything(start, options, message):
    _, runtime = await start()
    with pytest.raises(InvalidRequestError, match=message):
        await runtime.ask("restart", options)
    assert len(runtime.workers) == 2


@in_a_loop
async def test_workers_that_do_not_fit_are_asked_of_the_runtime_and_start_once_it_has_a_node(start, caplog):
    caplog.set_level("INFO", "baton")
    limits = AutoscalingConfig(max_context=1, min_generation=3, max_generation=3)
    _, runtime = await start(gpus=3, autoscaling=limits)
    idle = dict.fromkeys(["running", "waiting", "blocks_in_use", "busy_us", "prompts_read", "steps"], 0)
    idle |= {"tokens_generated": 0, "blocks": 8, "state": "ready"}
    runtime.describe = lambda: {"queued": 0, "workers": [vars(member) | idle for member in runtime.view.members]}
    await asyncio.sleep(60)
    assert (len(runtime.living), runtime.wanted_gpus) == (3, [1] * 4)
    runtime.renew_controller()
    await asyncio.sleep(10)
    runtime.add_node(gpus=1)
    await asyncio.sleep(10)
    assert (len(runtime.living), runtime.wanted_gpus) == (4, [])
    decisions = [message for message in caplog.messages if message.startswith("autoscaling")]
    assert [message.endswith("1 wait for Ray to add nodes") for message in decisions[-2:]] == [True, False]
    assert not any(record.levelname == "ERROR" for record in caplog.records if record.name.startswith("baton"))
