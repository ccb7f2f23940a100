"""Recovery, sleep and weight updates on GPUs, under Ray."""

import os
import signal
from dataclasses import replace

import pytest

from baton import SamplingParams
from baton.admin import Admin
from baton.models.hub import describe
from tests.support.clusters import in_process, served
from tests.support.faults import num_recoveries, streamed
from tests.support.models import save_tiny_model
from tests.support.workloads import bits

LONG = SamplingParams(n=8, max_tokens=500, ignore_eos=True, seed=0, logprobs=0)


def test_a_killed_worker_changes_no_bit_and_an_update_in_sleep_equals_a_fresh_cluster(tiny_folder, tmp_path):
    pytest.importorskip("ray")
    pytest.importorskip("fastapi")
    with served(tiny_folder, "--device", "cuda", "--context", 0, "--kv-blocks", 512) as cluster:
        expected = bits(cluster.client.generate([5, 6], LONG))
        pid = cluster.workers()[0]["pid"]
        timed = replace(LONG, return_timeline=True)
        output, _ = streamed(cluster.client, [5, 6], timed, on_first=lambda: os.kill(pid, signal.SIGKILL))
        assert (bits(output) == expected, num_recoveries(output)) == (True, 1)
        with Admin(cluster.grpc_address) as admin:
            admin.sleep()
            admin.update_weights(other := save_tiny_model(tmp_path, seed=1))
            admin.wake()
        updated = bits(cluster.client.generate([5, 6], LONG))
    with in_process(describe(other), context=0, device="cuda", threads=None) as fresh:
        assert expected != updated == bits(fresh.client.generate([5, 6], LONG))
