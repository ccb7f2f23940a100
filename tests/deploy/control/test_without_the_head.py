"""The real controller, while its pretend runtime cannot act, as when Ray's head is being started again."""

import asyncio

from baton.config import RouterConfig
from tests.support.loops import in_a_loop
from tests.support.runtime import Runtime


@in_a_loop
async def test_changes_and_new_processes_wait_for_the_head_and_questions_do_not(start):
    control, runtime = await start()
    runtime.describe = lambda: {"queued": 3}
    runtime.has_head.clear()
    scaling = runtime.call("scale", 1, 2)
    runtime.workers[0].kill()
    await asyncio.sleep(500)
    assert await control.status() == {"queued": 3}
    assert len(runtime.workers) == 2 and not scaling.done()
    runtime.has_head.set()
    await scaling
    await asyncio.sleep(5)
    assert runtime.members == [("context-0", 0), ("generation-0", 1), ("generation-1", 0)]
    runtime.assert_in_order()


@in_a_loop
async def test_no_router_hears_of_a_turn_whose_journal_is_not_saved(start):
    _, runtime = await start()
    runtime.on_effect = lambda kind: kind == "before writing the journal" and runtime.has_head.clear()
    sleeping = runtime.call("sleep", False)
    await asyncio.sleep(500)
    assert runtime.view.state == "serving" and not sleeping.done()
    runtime.on_effect = lambda kind: None
    runtime.has_head.set()
    await sleeping
    assert runtime.view.state == "asleep"


@in_a_loop
async def test_a_process_that_cannot_start_without_the_head_is_not_blamed_for_its_silence(start):
    _, runtime = await start()

    def latency_s(process, method):
        if process not in old_processes and not was_lost:
            was_lost.append(True)
            runtime.has_head.clear()
        return 0.001 if runtime.has_head.is_set() or process in old_processes else 501

    old_processes = runtime.workers + runtime.routers
    was_lost = []
    runtime.latency_s = latency_s
    scaling = runtime.call("scale", 1, 2)
    await asyncio.sleep(500)
    assert was_lost
    runtime.has_head.set()
    await scaling
    assert len(runtime.workers) == len(runtime.living) == 3


@in_a_loop
async def test_further_routers_keep_off_a_node_without_cpus(start, monkeypatch):
    add_node = Runtime.add_node
    cpus = iter([4, 0, 4])
    monkeypatch.setattr(Runtime, "add_node", lambda runtime, gpus: add_node(runtime, gpus, next(cpus)))
    _, runtime = await start(num_nodes=3, routers=2, router=RouterConfig(host="0.0.0.0"))
    assert [router.node_id for router in runtime.routers] == ["node-0", "node-2"]
