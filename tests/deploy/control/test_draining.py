"""What a real router reports about a worker that drains."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from baton import SamplingParams
from tests.support.clusters import in_process, run, wait_for
from tests.support.faults import held_steps
from tests.support.workloads import random_prompt


@pytest.mark.parametrize("is_unlike", [False, True])
def test_the_only_generation_worker_outstays_its_timeout_if_its_successor_is_unlike(tiny, monkeypatch, is_unlike):
    async def is_needed(router):
        (member,) = router.view.members
        router.follow(replace(router.view, members=(replace(member, draining=True, has_unlike_successor=is_unlike),)))
        return bool(router.report().busy_workers)

    with in_process(tiny, 0, 1, {"drain_timeout": 0}) as cluster, ThreadPoolExecutor(1) as pool:
        with held_steps(monkeypatch):
            prompt = random_prompt(random.Random(0), 50)
            reply = pool.submit(cluster.client.generate, prompt, SamplingParams(max_tokens=20, ignore_eos=True))
            wait_for(lambda: cluster.total("running"))
            assert run(is_needed(cluster.router)) == is_unlike
        assert len(reply.result().outputs[0].token_ids) == 20
        wait_for(lambda: not run(is_needed(cluster.router)))
