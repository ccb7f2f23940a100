"""The real controller, over a pretend runtime."""

import asyncio
from dataclasses import replace

import pytest

from baton import BatonError, InvalidRequestError, StartupError, UnavailableError
from baton.config import EngineConfig
from baton.deploy.staging import StoredAdapter
from tests.support.loops import in_a_loop
from tests.support.runtime import failing


@in_a_loop
async def test_a_worker_that_dies_comes_back_with_the_current_weights(start):
    control, runtime = await start()
    await control.update_weights("key", "step-1", "wait")
    runtime.workers[0].kill()
    await asyncio.sleep(5)
    assert [worker.version for worker in runtime.living] == ["step-1", "step-1"]
    assert runtime.members == [("context-0", 0), ("generation-0", 1)]


@in_a_loop
async def test_a_silent_worker_is_replaced_on_another_node_after_three_timeouts(start):
    _, runtime = await start(num_nodes=2, context=0)
    await asyncio.sleep(1)
    (frozen,) = runtime.workers
    frozen.frozen = True
    await asyncio.sleep(14)
    assert runtime.living == [frozen]
    await asyncio.sleep(3)
    (replacement,) = runtime.living
    assert replacement.node_id != frozen.node_id
    await runtime.call("restart", {})  # the runtime still lists the silent node, which is now the emptier one
    assert [worker.node_id for worker in runtime.living] == [replacement.node_id]


@in_a_loop
async def test_a_restart_that_fails_is_tried_again_less_and_less_often(start):
    _, runtime = await start(context=0)
    runtime.on_load = failing()
    runtime.workers[0].kill()
    await asyncio.sleep(20)
    assert (len(runtime.workers), runtime.members) == (1 + 5, [])  # after pauses of 1, 2, 4 and 8 s
    runtime.on_load = failing(only="other")
    await asyncio.sleep(30)
    assert runtime.members == [("generation-0", 1)]


@in_a_loop
async def test_a_router_that_dies_starts_on_its_ports_with_the_current_view(start):
    control, runtime = await start()
    await control.sleep(abort=False)
    (before,) = runtime.view.routers
    runtime.routers[0].kill()
    await asyncio.sleep(5)
    assert runtime.routers[1].views[0].state == "asleep"
    assert runtime.view.routers == (replace(before, pid=runtime.routers[1].pid),)


@pytest.mark.parametrize(("context_engine", "num_started"), [(None, 0), (EngineConfig(max_num_tokens=7), 1)])
@in_a_loop
async def test_a_surplus_worker_switches_roles_only_if_both_have_one_engine(start, context_engine, num_started):
    control, runtime = await start(context=2, context_engine=context_engine)
    await control.scale(context=1, generation=2)
    assert [name for name, _ in runtime.members] == ["context-0", "generation-0", "generation-1"]
    assert (len(runtime.workers), [each.num_loads for each in runtime.living]) == (3 + num_started, [1, 1, 1])


@in_a_loop
async def test_a_surplus_worker_drains_before_it_leaves_and_frees_its_gpus(start):
    control, runtime = await start(gpus=4, generation=2)
    await control.scale(context=None, generation=1)
    draining = {member.id for view in runtime.routers[0].views for member in view.members if member.draining}
    assert (draining, len(runtime.living), len(runtime.reservations)) == ({"generation-1"}, 2, 2)


@pytest.mark.parametrize(("generation", "message"), [(3, "out of memory"), (4, "too few GPUs")])
@in_a_loop
async def test_scaling_adds_all_of_its_workers_or_none(start, generation, message):
    control, runtime = await start(gpus=4)
    before = runtime.living
    runtime.on_load = failing()
    with pytest.raises(BatonError, match=message):
        await control.scale(context=None, generation=generation)
    assert (runtime.living, len(runtime.reservations)) == (before, 2)


@in_a_loop
async def test_an_update_pauses_the_routers_while_the_workers_load(start):
    control, runtime = await start()
    seen = []
    runtime.on_load = lambda *_: seen.append((runtime.view.state, runtime.view.weights_version))
    assert await control.update_weights("key", None, "wait") == "1"
    assert seen == [("paused", "0")] * 2
    assert (runtime.view.state, runtime.view.weights_version) == ("serving", "1")
    first = runtime.view.weights_id
    assert await control.update_weights("other", "1", "wait") == "1"  # as a trainer that has rolled back
    assert (runtime.view.weights_id != first, seen[2:]) == (True, [("paused", "1")] * 2)


@in_a_loop
async def test_weights_that_one_worker_cannot_load_take_all_back(start):
    control, runtime = await start()
    runtime.on_load = lambda worker, version: worker is runtime.workers[1] and failing("bad")(worker, version)
    with pytest.raises(StartupError, match="out of memory"):
        await control.update_weights("key", "bad", "wait")
    await asyncio.sleep(1)
    assert [worker.version for worker in runtime.workers] == ["0", "0"]
    assert (runtime.view.state, runtime.view.weights_version) == ("serving", "0")


@in_a_loop
async def test_weights_that_kill_every_generation_worker_are_not_committed(start):
    control, runtime = await start(context=0)

    def die(worker, version):
        if version == "poison":
            worker.kill()
            raise UnavailableError("its process is gone")

    runtime.on_load = die
    with pytest.raises(BatonError, match="every generation worker died"):
        await control.update_weights("key", "poison", "wait")
    await asyncio.sleep(5)
    assert ([worker.version for worker in runtime.living], runtime.view.weights_version) == (["0"], "0")


@in_a_loop
async def test_a_replaced_adapter_leaves_once_its_own_requests_have_ended(start):
    control, runtime = await start(engine=EngineConfig(enable_lora=True, max_loras=2))
    await control.load_adapter("policy", StoredAdapter("a", "a"), True)
    stream = runtime.router.begin_stream("policy")
    for digest in "bcd":
        await control.load_adapter("policy", StoredAdapter(digest, digest), True)
    await asyncio.sleep(5)
    assert [worker.adapters for worker in runtime.living] == [{"a", "d"}] * 2
    stream.state = "ended"
    await asyncio.sleep(1)
    assert [worker.adapters for worker in runtime.living] == [{"d"}] * 2


@in_a_loop
async def test_a_worker_that_could_not_fetch_an_adapter_is_replaced(start):
    control, runtime = await start(engine=EngineConfig(enable_lora=True))
    unlucky = runtime.workers[0]

    def fetch(worker):
        if worker is unlucky:
            raise UnavailableError("the connection was lost")

    runtime.on_adapters = fetch
    await control.load_adapter("policy", StoredAdapter("a", "a"), False)
    await asyncio.sleep(5)
    assert ([worker.adapters for worker in runtime.living], unlucky.alive) == ([{"a"}] * 2, False)


@in_a_loop
async def test_an_update_in_sleep_is_loaded_on_waking(start):
    control, runtime = await start()
    await control.sleep(abort=False)
    await control.update_weights("key", "dreamt", "wait")
    assert ([worker.version for worker in runtime.workers], runtime.view.state) == ([None, None], "asleep")
    with pytest.raises(InvalidRequestError, match="wake it before scaling"):
        await control.scale(context=2, generation=None)
    assert await control.wake() == "dreamt"
    assert ([worker.version for worker in runtime.workers], runtime.view.state) == (["dreamt"] * 2, "serving")


@in_a_loop
async def test_stopping_drains_and_leaves_no_process_reservation_or_file(start, tmp_path):
    control, runtime = await start(gpus=2)
    await control.stop()
    await asyncio.sleep(60)
    assert (runtime.view.state, runtime.routers[0].alive) == ("draining", False)
    assert (runtime.living, runtime.reservations, tmp_path.exists()) == ([], {}, False)


@pytest.mark.parametrize(("gpus", "same_processes"), [(0, True), (4, True), (3, False)])
@in_a_loop
async def test_scaling_that_fails_while_it_adds_leaves_the_cluster_as_it_was(start, gpus, same_processes):
    control, runtime = await start(gpus=gpus, context=2, context_engine=EngineConfig(max_num_tokens=7))
    members = runtime.members
    before = runtime.living
    runtime.on_load = lambda worker, version: worker is runtime.workers[3] and failing()(worker, version)
    with pytest.raises(StartupError, match="out of memory"):
        await control.scale(context=1, generation=2)
    await asyncio.sleep(1)
    assert (runtime.members, runtime.living == before) == (members, same_processes)


@in_a_loop
async def test_scaling_that_fails_switches_no_role(start):
    control, runtime = await start(context=2)
    members = runtime.members
    runtime.on_load = failing()
    with pytest.raises(StartupError, match="out of memory"):
        await control.scale(context=1, generation=3)
    await asyncio.sleep(1)
    assert runtime.members == members


@in_a_loop
async def test_the_living_routers_share_every_worker(start, monkeypatch):
    _, runtime = await start(routers=2)
    living, lost = runtime.routers
    spawn = runtime.spawn
    monkeypatch.setattr(runtime, "spawn", lambda *_, **__: lost)  # its node is gone
    lost.kill()
    await asyncio.sleep(5)
    assert living.views[-1].num_living_routers == 1
    monkeypatch.setattr(runtime, "spawn", spawn)
    await asyncio.sleep(40)
    assert living.views[-1].num_living_routers == 2


@in_a_loop
async def test_every_change_is_logged(start, caplog):
    control, _ = await start(context=2)
    caplog.set_level("INFO", "baton")
    await control.scale(context=0, generation=2)
    await control.update_weights("key", "new", "wait")
    await control.sleep(abort=False)
    await control.wake()
    await control.stop()
    assert caplog.messages == [
        "scaling from 2 context and 1 generation workers",
        "worker context-0 is now generation-1",
        "worker context-1 is draining",
        "worker context-1 has left",
        "scaled to 0 context and 2 generation workers",
        "updating the weights from version '0' to 'new'",
        "the weights are now version 'new'",
        "the cluster is asleep",
        "the cluster is awake",
        "the cluster is draining, and then stops",
    ]


@in_a_loop
async def test_names_are_looked_up_and_folders_removed_off_the_loop(start, monkeypatch):
    loop = asyncio.get_running_loop()
    run = loop.run_in_executor
    names = []
    monkeypatch.setattr(loop, "run_in_executor", lambda _, work: names.append(work.args[0].__name__) or run(_, work))
    control, _ = await start(context_urls=("127.0.0.1:9000",))
    await control.stop()
    assert names == ["gethostbyname", "rmtree"]
