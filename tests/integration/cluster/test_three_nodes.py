"""`baton up` on a Ray cluster of three nodes. The scenario is a process of its own, in namespaces of its own."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pytest

from baton import SamplingParams
from baton.admin import Admin
from baton.config.files.reading import load_config
from baton.models.hub import describe
from baton.transport import rpc
from tests.support.clusters import BATON, Cluster, has_ended, in_process, wait_for
from tests.support.faults import num_recoveries, status_of, streamed
from tests.support.models import save_tiny_model
from tests.support.ray_nodes import ADDRESS, HEAD, ISOLATED, NODES, can_isolate, cut_off, start_ray
from tests.support.workloads import bits, generate_together, random_requests

ROOT = Path(__file__).parents[3]
REQUESTS = random_requests(seed=6, count=30)
LONG = [5, 6], SamplingParams(n=64, max_tokens=500, ignore_eos=True, seed=0, logprobs=0, return_timeline=True)


@pytest.mark.acceptance
@pytest.mark.skipif(not can_isolate(), reason="needs ip, nsenter and the right to make namespaces")
def test_three_nodes(tiny_folder, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a short path, for Ray's sockets
        scenario = [sys.executable, "-m", "tests.integration.cluster.test_three_nodes"]
        subprocess.run([*ISOLATED, *scenario, folder, tiny_folder, save_tiny_model(tmp_path, 1)], check=True, cwd=ROOT)


def baton(*words, fails=False):
    result = subprocess.run(
        [*BATON, *map(str, words), "--address", ADDRESS], capture_output=True, text=True, check=False
    )
    assert result.returncode == fails, result.stderr
    return result.stderr if fails else result.stdout


def on_one_machine(folder, requests):
    with in_process(describe(folder), context=0, kv_blocks=4096) as cluster:
        return [bits(cluster.client.generate(*request)) for request in requests]


def host(worker):
    return worker["address"].rpartition(":")[0]


def check_two_nodes_of_gpus():
    """The shipped config's workers get their placement groups, and a process in each sees its own GPUs."""
    from baton.deploy.ray.remote import joined

    with joined(ADDRESS):
        import ray

        from baton.deploy.control.nodes import Demand, gpus_for, place
        from baton.deploy.ray.actors import spawn
        from baton.deploy.ray.runtime import RayRuntime

        class Probe:
            def look(self):
                return ray.util.get_node_ip_address(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")

        config = load_config(ROOT / "deploy/configs/two-nodes.yaml", {})
        roles = ["context"] * config.context + ["generation"] * config.generation
        runtime = RayRuntime("probes")
        demands = [Demand(role, gpus_for(config.engine_of(role), runtime.nodes())) for role in roles]
        nodes = [node for (node,) in place(demands, runtime.nodes())]
        names = [asyncio.run(runtime.reserve_gpus(node, each.gpus)) for node, each in zip(nodes, demands, strict=True)]
        groups = list(map(ray.util.get_placement_group, names))
        probes = [spawn(Probe, node_id=node.id, group=group) for node, group in zip(nodes, groups, strict=True)]
        seen = ray.get([probe.look.remote() for probe in probes])
        runtime.end_all_but([], [])
    assert [len(gpus) for _, gpus in seen] == [config.engine_of(role).tensor_parallel_size for role in roles]
    assert Counter((ip, gpu) for ip, gpus in seen for gpu in gpus) == {(n, str(g)): 1 for n in NODES for g in range(8)}


def check_what_may_move(last_node):
    """It starts where it is told, and again elsewhere when that node is lost. The controller is such an actor."""
    from baton.deploy.ray.remote import joined

    with joined(ADDRESS):
        import ray

        from baton.deploy.ray.actors import spawn

        class Probe:
            def look(self):
                return ray.util.get_node_ip_address()

        (node_id,) = [each["NodeID"] for each in ray.nodes() if each["NodeManagerAddress"] == last_node]
        probes = [spawn(Probe, node_id=node_id, may_move=True, max_restarts=-1, max_task_retries=-1) for _ in range(6)]
        assert ray.get([probe.look.remote() for probe in probes]) == [last_node] * 6
        cut_off(last_node)
        assert ray.get(probes[0].look.remote(), timeout=180) == HEAD


def scenario(folder, model, other_model):
    start_ray(folder)
    assert "run `baton up`" in baton("status", fails=True)
    assert "5 new workers need 20, and 16 are free" in baton(
        "up", model, "--context", 4, "--tensor-parallel-size", 4, fails=True
    )
    check_two_nodes_of_gpus()

    settings = {"model": model, "device": "cpu", "kv_transport": "grpc", "kv_blocks": 4096, "worker_timeout": 2}
    (folder / "cluster.yaml").write_text("".join(f"{name}: {value}\n" for name, value in settings.items()))
    assert "--no-cluster-tls" in baton("up", "-c", folder / "cluster.yaml", "--kv-transport", "nixl", fails=True)
    os.environ.update(XDG_STATE_HOME=str(folder / "state"))
    printed = baton("up", "-c", folder / "cluster.yaml")
    cluster = Cluster(re.search(r"http://(\S+)", printed)[1], re.search(r"gRPC +(\S+)", printed)[1])
    assert "deployed already" in baton("up", model, fails=True)
    context, generation = json.loads(baton("status", "--json"))["workers"]
    assert {host(context), host(generation)} == set(NODES)
    in_the_clear = rpc.open_channel(context["address"], aio=False)
    assert status_of(in_the_clear, "/baton.v1.Worker/GetStatus") == "UNAVAILABLE"
    assert [bits(each) for each in generate_together(cluster.client, REQUESTS)] == on_one_machine(model, REQUESTS)
    assert cluster.total("kv_bytes_received") > cluster.total("kv_bytes_shared") == 0

    with Admin(cluster.grpc_address) as admin:
        admin.update_weights(other_model)  # workers on other nodes fetch them from the controller
    (state,) = folder.glob("state/baton/v1/clusters/*")
    assert len(list(state.glob("weights-*/*/0.safetensors"))) == 2
    shutil.rmtree(state / "weights")  # as on a node that is new to the controller
    os.kill(cluster.info()["controller"]["pid"], signal.SIGKILL)
    wait_for(lambda: list(state.glob("weights/*/0.safetensors")))
    output, _ = streamed(cluster.client, *LONG, on_first=lambda: cut_off(host(generation)))
    assert [bits(output)] == on_one_machine(other_model, [LONG])
    assert num_recoveries(output) == 1
    assert [host(each) for each in cluster.workers()] == [host(context)] * 2

    assert "context-" not in baton("scale", "--context", 0)
    assert "Restarting: 0 of 1 workers are new" in baton("restart")
    members = [psutil.Process(each["pid"]) for each in cluster.info()["workers"] + cluster.info()["routers"]]
    baton("down")
    assert not state.exists()
    wait_for(lambda: all(map(has_ended, members)))
    assert "run `baton up`" in baton("status", fails=True)
    check_what_may_move(host(context))


if __name__ == "__main__":
    scenario(Path(sys.argv[1]), *sys.argv[2:])
