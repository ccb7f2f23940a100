"""Roles of unlike layouts under `baton serve`, and a restart that changes a layout."""

import psutil
import pytest

from baton import Admin
from tests.support.clusters import has_ended, served, wait_for
from tests.support.workloads import bits, generate_together, random_requests

pytestmark = pytest.mark.acceptance

REQUESTS = random_requests(seed=4, count=10)


def layouts(cluster):
    return {worker["role"]: len(worker.get("stages", [worker])) for worker in cluster.workers()}


def test_a_restart_changes_the_layouts_and_no_answer(tiny_folder, baseline, tmp_path):
    expected = [bits(each) for each in generate_together(baseline.client, REQUESTS)]
    config = tmp_path / "cluster.yaml"
    config.write_text("context_servers: {pipeline_parallel_size: 2}\ngeneration_servers: {tensor_parallel_size: 2}")
    options = "--kv-blocks", 512, "--device", "cpu", "--max-local-prefill-length", 0
    with served(tiny_folder, "-c", config, *options) as cluster:
        assert layouts(cluster) == {"context": 2, "generation": 1}
        assert "not exact" not in cluster.printed
        assert [bits(each) for each in generate_together(cluster.client, REQUESTS)] == expected
        assert cluster.total("kv_bytes_received") > 0
        old_stage = psutil.Process(cluster.workers("context")[0]["stages"][0]["pid"])

        with Admin(cluster.grpc_address) as admin:
            admin.restart(pipeline_parallel_size=2, tensor_parallel_size=2)
        assert layouts(cluster) == {"context": 2, "generation": 2}
        assert has_ended(old_stage)
        assert [bits(each) for each in generate_together(cluster.client, REQUESTS)] == expected

        stages = [psutil.Process(stage["pid"]) for worker in cluster.workers() for stage in worker["stages"]]
    wait_for(lambda: all(map(has_ended, stages)))
