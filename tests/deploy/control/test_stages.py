"""Workers of several stages, over the pretend runtime."""

import asyncio
from dataclasses import replace

import pytest

from baton import InvalidRequestError, StartupError
from baton.config import AutoscalingConfig, EngineConfig
from baton.deploy.control.journal import Journal
from baton.deploy.control.processes import encoding
from baton.models.stages import Stage
from tests.support import runtime as pretend
from tests.support.loops import in_a_loop

TWO_STAGES = EngineConfig(pipeline_parallel_size=2)
TWO_OF_TWO = replace(TWO_STAGES, tensor_parallel_size=2)


def nodes_of_stages(runtime):
    """For each living worker, from its first stage to its last."""
    return [[each.node_id for each in (*worker.stages, worker)] for worker in runtime.living]


@in_a_loop
async def test_each_stage_has_a_process_and_its_own_gpus(start):
    _, runtime = await start(num_nodes=2, gpus=2, context=0, engine=TWO_OF_TWO)
    assert nodes_of_stages(runtime) == [["node-1", "node-0"]]
    assert sorted(runtime.reservations.values()) == [("node-0", 2), ("node-1", 2)]
    assert [stage.host for stage in runtime.view.members[0].stages] == ["10.0.0.1", "10.0.0.0"]
    runtime.assert_in_order()
    await runtime.ask("stop")
    assert (runtime.stages[0].alive, runtime.stages[0].has_cleaned_up, runtime.reservations) == (False, True, {})


@pytest.mark.parametrize("lost", ["stages", "workers"])
@in_a_loop
async def test_the_loss_of_any_process_replaces_all_of_a_workers(start, lost):
    _, runtime = await start(num_nodes=2, gpus=2, context=0, engine=TWO_OF_TWO)
    await runtime.ask("update_weights", "key", "step-1", "wait")
    reservations = dict(runtime.reservations)
    getattr(runtime, lost)[0].kill()
    await asyncio.sleep(5)
    assert [each.alive for each in runtime.stages + runtime.workers] == [False, True, False, True]
    assert (runtime.members, runtime.living[0].version) == ([("generation-0", 1)], "step-1")
    assert runtime.reservations == reservations
    runtime.assert_in_order()


@pytest.mark.parametrize("engine_fails_first", [False, True])
@in_a_loop
async def test_a_worker_leaves_the_node_on_which_its_stage_fell_silent(start, engine_fails_first):
    _, runtime = await start(num_nodes=3, gpus=2, context=0, engine=TWO_OF_TWO)
    runtime.stages[0].frozen = True
    if engine_fails_first:
        await asyncio.sleep(3)
        runtime.workers[0].kill()
    await asyncio.sleep(100)
    assert nodes_of_stages(runtime) == [["node-2", "node-0"]]
    runtime.assert_in_order()


@in_a_loop
async def test_a_worker_waits_for_a_node_in_place_of_the_one_that_its_stage_has_lost(start):
    _, runtime = await start(num_nodes=2, gpus=2, context=0, engine=TWO_OF_TWO)
    runtime.add_node(gpus=1)
    runtime.lose_node("node-1")
    await asyncio.sleep(60)
    assert runtime.living == []
    runtime.add_node(gpus=2)
    await asyncio.sleep(60)
    assert nodes_of_stages(runtime) == [["node-3", "node-0"]]
    runtime.assert_in_order()


@in_a_loop
async def test_all_stages_get_the_pool_that_the_smallest_holds(start):
    _, runtime = await start(num_nodes=2, context=0, engine=EngineConfig(pipeline_parallel_size=3, threads=2))
    assert nodes_of_stages(runtime) == [["node-1", "node-0", "node-0"]]  # a node has four CPUs
    (worker,) = runtime.living
    first, *others = Stage.all(3)
    assert [vars(each).get("sized_stages") for each in (*worker.stages, worker)] == [[first], None, others]
    assert [(each.is_beside_worker, each.num_local_stages) for each in worker.placed] == [(False, 1), (True, 2)]
    assert worker.config.kv_blocks == worker.stages[0].KV_BLOCKS < worker.KV_BLOCKS


@pytest.mark.parametrize("change", [("scale", 1, 2), ("restart", {"pipeline_parallel_size": 3})])
@in_a_loop
async def test_no_stage_is_left_over_whenever_the_controller_is_lost(start, change):
    for index in range(20):
        _, runtime = await start(num_nodes=2, gpus=3, engine=TWO_STAGES)
        calling = runtime.call(*change)
        await asyncio.sleep(0.0005 + index * 0.003)
        runtime.renew_controller()
        await asyncio.sleep(30)
        calling.result()
        runtime.assert_in_order()
        assert sum(map(len, nodes_of_stages(runtime))) == 6


@in_a_loop
async def test_a_new_controller_watches_the_stages_that_it_finds(start):
    _, runtime = await start(context=0, engine=TWO_STAGES)
    runtime.renew_controller()
    await asyncio.sleep(10)
    assert [stage.alive for stage in runtime.stages] == [True]
    runtime.stages[0].kill()
    await asyncio.sleep(10)
    assert runtime.members == [("generation-0", 1)]
    runtime.assert_in_order()


@in_a_loop
async def test_a_journal_from_before_stages_is_taken_over(start):
    _, runtime = await start(gpus=2)
    journal = encoding.decode(runtime.read("journal"), Journal)
    fingerprints = vars(journal).pop("first_fingerprints")
    vars(journal)["fingerprints"] = {("0", "processor", 1): fingerprints["0", "processor"]}
    for record in journal.workers:
        record.node = replace(record.node)  # the two workers share one
        del vars(record)["earlier_stages"], vars(record.node)["memory_bytes"]
        for name in ("num_stages", "cpus", "weight_bytes"):
            del vars(record.demand)[name]
    runtime.write("journal", encoding.encode(journal))
    runtime.renew_controller()
    await asyncio.sleep(10)
    assert encoding.decode(runtime.read("journal"), Journal).first_fingerprints == fingerprints
    runtime.workers[0].kill()
    await asyncio.sleep(10)
    assert sorted(restarts for _, restarts in runtime.members) == [0, 1]
    runtime.assert_in_order()


@in_a_loop
async def test_a_worker_keeps_its_stages_when_it_switches_roles_and_frees_them_when_it_leaves(start):
    _, runtime = await start(gpus=6, context=2, engine=TWO_STAGES)
    await runtime.ask("scale", 0, 2)
    assert (len(runtime.stages), len(runtime.living), len(runtime.reservations)) == (3, 2, 4)
    runtime.assert_in_order()


@in_a_loop
async def test_the_autoscaler_asks_for_the_gpus_of_each_stage(start):
    autoscaling = AutoscalingConfig(min_generation=2, max_generation=2, max_context=0, min_context=0)
    _, runtime = await start(gpus=4, context=0, engine=TWO_OF_TWO, autoscaling=autoscaling)
    idle = dict.fromkeys(["running", "waiting", "blocks_in_use", "steps", "busy_us", "prompts_read"], 0)
    idle |= {"tokens_generated": 0, "blocks": 8, "state": "ready"}
    runtime.describe = lambda: {"queued": 0, "workers": [vars(member) | idle for member in runtime.view.members]}
    await asyncio.sleep(60)
    assert runtime.wanted_gpus == [2] * 4


@in_a_loop
async def test_a_layout_that_cannot_be_is_refused_before_any_process_starts(start):
    with pytest.raises(InvalidRequestError, match="use --tensor-parallel-size 2 --pipeline-parallel-size 2"):
        await start(num_nodes=2, gpus=2, context=0, engine=EngineConfig(tensor_parallel_size=4))
    with pytest.raises(StartupError, match="--pipeline-parallel-size is 5, but the model has only 4 layers"):
        await start(context=0, engine=EngineConfig(pipeline_parallel_size=5))


@pytest.mark.parametrize(("of_stages", "expected"), [("bfloat16", "bfloat16"), ("float32", "float32")])
@in_a_loop
async def test_the_first_processes_fix_a_compute_dtype_that_suits_them_all(start, monkeypatch, of_stages, expected):
    """A worker that comes later keeps to it, whatever its own processor would choose."""

    def choose(kind, dtype):
        settled = {"device": "cpu", "compute_dtype": dtype, "kv_blocks": 8, "max_model_len": 128}
        monkeypatch.setattr(kind, "size", lambda _, config, *others: replace(config, **settled))

    choose(pretend.Stage, of_stages)
    choose(pretend.Worker, "bfloat16")
    _, runtime = await start(num_nodes=4, gpus=2, context=0, engine=TWO_OF_TWO)
    for kind in (pretend.Stage, pretend.Worker):
        choose(kind, "float32" if expected == "bfloat16" else "bfloat16")
    runtime.renew_controller()
    await runtime.ask("scale", 0, 2)
    assert [worker.config.compute_dtype for worker in runtime.living] == [expected] * 2
