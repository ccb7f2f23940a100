"""One worker on two Ray nodes. The scenario is a process of its own, in namespaces of its own."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from baton import SamplingParams
from baton.admin import Admin
from baton.transport import rpc
from tests.integration.cluster.test_three_nodes import ROOT, baton
from tests.support.adapters import adapted_model
from tests.support.clusters import Cluster, has_ended, wait_for
from tests.support.faults import num_recoveries, status_of, streamed
from tests.support.models import save_tiny_model
from tests.support.ray_nodes import ISOLATED, NODES, can_isolate, cut_off, start_ray
from tests.support.workloads import bits, random_requests

SHORT = random_requests(seed=9, count=12)
_LONG = SamplingParams(n=8, max_tokens=400, ignore_eos=True, logprobs=2, return_timeline=True)
LONG = [([5, 6, 7 + seed] * 9, replace(_LONG, seed=seed)) for seed in range(6)]
OPTIONS = "--device cpu --context 0 --kv-blocks 4096 --enable-lora --speculation none --worker-timeout 5"


@pytest.mark.acceptance
@pytest.mark.skipif(not can_isolate(), reason="needs ip, nsenter and the right to make namespaces")
def test_a_worker_across_two_nodes(tiny_folder, tmp_path):
    other_folder = save_tiny_model(tmp_path / "other", 1)
    adapted_model(tiny_folder).save_pretrained(tmp_path / "adapter")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a short path, for Ray's sockets
        scenario = [sys.executable, "-m", "tests.integration.cluster.test_across_nodes"]
        words = [folder, tiny_folder, other_folder, tmp_path / "adapter"]
        subprocess.run([*ISOLATED, *scenario, *words], check=True, cwd=ROOT)


def up(model, *options):
    printed = baton("up", model, *OPTIONS.split(), *options)
    return Cluster(re.search(r"http://(\S+)", printed)[1], re.search(r"gRPC +(\S+)", printed)[1]), printed


def answers(cluster, requests, model=None):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: bits(streamed(cluster.client, *request, model=model)[0]), requests))


def answers_through(cluster, fault):
    """Cause `fault` once every long reply has begun, and show that each one met it."""
    begun = threading.Barrier(len(LONG), action=fault)
    with ThreadPoolExecutor(len(LONG)) as pool:
        outputs = list(pool.map(lambda request: streamed(cluster.client, *request, on_first=begun.wait)[0], LONG))
    assert all(num_recoveries(output) > 0 for output in outputs)
    return [bits(output) for output in outputs]


def stages_of(cluster):
    """Return the processes of the only worker's stages, once it serves."""
    (worker,) = wait_for(lambda: [each for each in cluster.workers() if each["state"] == "ready"], timeout_s=180)
    return [psutil.Process(stage["pid"]) for stage in worker["stages"]]


def listening_ports(process):
    """Read the table of the process's own network namespace, in which the state 0A stands for listening."""
    sockets = {os.readlink(each) for each in Path(f"/proc/{process.pid}/fd").iterdir() if each.exists()}
    for table in ("tcp", "tcp6"):
        for line in Path(f"/proc/{process.pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_, inode = line.split()[:10]
            if state == "0A" and f"socket:[{inode}]" in sockets:
                yield int(local.rpartition(":")[2], 16)


def change(cluster, other_model, adapter):
    with Admin(cluster.grpc_address) as admin:
        admin.update_weights(other_model)
        admin.load_lora_adapter("tuned", adapter)


def scenario(folder, model, other_model, adapter):
    start_ray(folder)
    os.environ.update(XDG_STATE_HOME=str(folder / "state"))
    one_rank, _ = up(model)
    first = answers(one_rank, SHORT + LONG)
    change(one_rank, other_model, adapter)
    updated = answers(one_rank, SHORT + LONG)
    tuned = answers(one_rank, SHORT, "tuned")
    assert first[: len(SHORT)] != updated[: len(SHORT)] != tuned
    baton("down")

    assert "use --tensor-parallel-size 8 --pipeline-parallel-size 2" in baton(
        "up", model, "--context", 0, "--tensor-parallel-size", 16, fails=True
    )
    cluster, printed = up(model, "-pp", 2)  # each node has one CPU, so the stages spread
    (worker,) = cluster.workers()
    assert sorted(stage["host"] for stage in worker["stages"]) == NODES
    assert "2 stages on" in printed and "not exact" not in printed
    with Admin(cluster.grpc_address) as admin:
        assert admin.status()["workers"][0]["stages"] == worker["stages"]
    assert re.search(rf"stage 0 +{worker['stages'][0]['host']} +{worker['stages'][0]['pid']}", baton("status"))
    stages = stages_of(cluster)
    assert len({os.readlink(f"/proc/{pid}/ns/net") for pid in (1, *(each.pid for each in stages))}) == 3
    addresses = [f"{worker['stages'][0]['host']}:{port}" for port in listening_ports(stages[0])]
    in_the_clear = [rpc.open_channel(address, aio=False) for address in addresses]
    statuses = sorted(status_of(channel, "/baton.v1.PipelineStage/ReadBlocks") for channel in in_the_clear)
    assert statuses == ["UNAVAILABLE", "UNIMPLEMENTED"]  # the stage's server wants TLS, and the other one is Ray's
    assert answers(cluster, SHORT + LONG) == first

    assert answers_through(cluster, stages[0].kill) == first[len(SHORT) :]
    wait_for(lambda: has_ended(stages[1]))

    change(cluster, other_model, adapter)
    assert (answers(cluster, SHORT), answers(cluster, SHORT, "tuned")) == (updated[: len(SHORT)], tuned)
    (state,) = [each.parent for each in folder.glob("state/baton/v1/clusters/*/weights")]
    assert len(list(state.glob("weights-*/*/0.safetensors"))) == 4  # each node has fetched the update and the adapter
    assert cluster.workers()[0]["restarts"] == 1

    stages = stages_of(cluster)
    os.kill(cluster.info()["controller"]["pid"], signal.SIGKILL)
    with Admin(cluster.grpc_address) as admin:
        admin.sleep()
        admin.wake()
    assert (stages_of(cluster), answers(cluster, SHORT, "tuned")) == (stages, tuned)

    stages[1].kill()
    wait_for(lambda: has_ended(stages[0]))  # a stage does not outlive its worker
    wait_for(lambda: cluster.workers()[0]["restarts"] == 2)
    stages_of(cluster)
    lost_node, last_node = (stage["host"] for stage in cluster.workers()[0]["stages"])
    assert answers_through(cluster, lambda: cut_off(lost_node)) == updated[len(SHORT) :]
    assert [stage["host"] for stage in cluster.workers()[0]["stages"]] == [last_node] * 2
    assert answers(cluster, SHORT, "tuned") == tuned

    stages = stages_of(cluster)
    baton("down")
    wait_for(lambda: all(map(has_ended, stages)))
    assert not state.exists()


if __name__ == "__main__":
    scenario(Path(sys.argv[1]), *sys.argv[2:])
