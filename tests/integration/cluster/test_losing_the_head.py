"""Ray's head is killed and started again under load, with Redis behind it. Each scenario has namespaces of its own."""

import itertools
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from baton import Client, SamplingParams
from baton.admin import Admin
from baton.models.hub import describe
from tests.support.clusters import BATON, ROOT, Cluster, has_ended, in_process, wait_for
from tests.support.faults import streamed
from tests.support.ray_nodes import ADDRESS, HEAD, ISOLATED, NODES, can_isolate, start_head, start_ray
from tests.support.workloads import bits, random_requests

REQUESTS = random_requests(seed=6, count=30)
LONG = [5, 6], SamplingParams(n=16, max_tokens=500, ignore_eos=True, seed=0, logprobs=0)
KEY = "for-this-test"
PASSWORD = secrets.token_hex()
WITH_REDIS = f"--redis-password={PASSWORD}"
WORKER_TIMEOUT_S = 3
# It is longer than the 60 s that Ray waits by default, and than the 69 s that a starting worker may be silent.
LONG_OUTAGE_S = 80

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not can_isolate(), reason="needs ip, nsenter and the right to make namespaces"),
    pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server on the PATH"),
]


@pytest.mark.parametrize("scenario", ["beside_the_head", "on_the_head"])
def test_no_request_fails_when_rays_head_is_started_again(scenario, tiny_folder):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a short path, for Ray's sockets
        module = [sys.executable, "-u", "-m", "tests.integration.cluster.test_losing_the_head"]
        subprocess.run([*ISOLATED, *module, scenario, folder, tiny_folder], check=True, cwd=ROOT)


class Load:
    """Sends requests without a pause, and compares each reply with that of a cluster that met no fault."""

    def __init__(self, model):
        with in_process(describe(model), context=0, kv_blocks=4096) as cluster:
            self._expected = [bits(cluster.client.generate(*request)) for request in REQUESTS]
            self.expected_long = bits(cluster.client.generate(*LONG))
        self._times = []  # when each request began and ended
        self._senders = []
        self._is_over = threading.Event()

    @contextmanager
    def running(self, addresses):
        with Client(addresses, KEY) as client, ThreadPoolExecutor() as pool:
            self._senders = [pool.submit(self._send, client, first) for first in (0, 10, 20)]
            try:
                self.await_requests()
                yield
                self.await_requests()
            finally:
                self._is_over.set()
            for sender in self._senders:
                sender.result()
        longest_s = max(ended - began for began, ended in self._times)
        print(f"RESULT all {len(self._times)} replies were as expected, and the slowest took {longest_s:.1f} s")

    def _send(self, client, first):
        for index in itertools.count(first):
            if self._is_over.is_set():
                return
            began = time.monotonic()
            assert bits(client.generate(*REQUESTS[index % len(REQUESTS)])) == self._expected[index % len(REQUESTS)]
            self._times.append((began, time.monotonic()))

    def count_since(self, moment):
        """Count the requests that began after `moment`, and have ended. Raise the error of any that failed."""
        for sender in self._senders:
            if sender.done():
                sender.result()
        return sum(began > moment for began, _ in self._times)

    def await_requests(self):
        now = time.monotonic()
        wait_for(lambda: self.count_since(now) >= len(REQUESTS))


def baton(*words, inside=()):
    result = subprocess.run([*inside, *BATON, *map(str, words)], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def on_node(entry):
    """Return the words that run a command on the first of `NODES`, where it sees no other node's raylet.

    Ray finds a command's node by looking through the processes, and prefers the head if it sees that too.
    """
    raylets = [each for each in psutil.process_iter() if each.name() == "raylet" and not has_ended(each)]
    others = [each for each in raylets if f"--node_ip_address={NODES[0]}" not in each.cmdline()]
    hiding = "".join(f"mount -t tmpfs none /proc/{each.pid} && " for each in others)
    return [*entry, "unshare", "--mount", "sh", "-c", f'{hiding} exec "$@"', "sh"]


def start_ray_on_redis(folder):
    """Redis listens only on the head's loopback address. Ray gets the variables of docs/cluster-files.md."""
    assert os.getpid() == 1, "this must run inside ISOLATED"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (folder / "redis.conf").write_text(f"bind 127.0.0.1\nport 6380\nrequirepass {PASSWORD}\nloglevel warning\n")
    redis = psutil.Popen(["redis-server", "redis.conf"], cwd=folder, env=os.environ | {"LC_ALL": "C"})
    wait_for(lambda: any(each.status == "LISTEN" for each in redis.net_connections()))
    os.environ.update(
        RAY_REDIS_ADDRESS="127.0.0.1:6380",
        RAY_external_storage_namespace="baton-1",
        RAY_gcs_rpc_server_reconnect_timeout_s="600",
        XDG_STATE_HOME=str(folder / "state"),
        BATON_API_KEY=KEY,
        BATON_ADMIN_KEY=f"{KEY}-admin",
    )
    return start_ray(folder, WITH_REDIS)


def deploy(model, inside=()):
    options = ["--device", "cpu", "--kv-blocks", 4096, "--worker-timeout", WORKER_TIMEOUT_S, "--threads", 1]
    routers = ["--host", "0.0.0.0", "--routers", 2, "--max-local-prefill-length", 0]
    baton("up", model, *options, *routers, "--address", ADDRESS, inside=inside)
    routers = json.loads(baton("status", "--json", "--address", ADDRESS, inside=inside))["routers"]
    cluster = Cluster(routers[-1]["http"], routers[-1]["grpc"])
    cluster.http.headers["authorization"] = f"Bearer {KEY}"
    return cluster, [router["grpc"] for router in routers]


def processes_of(cluster):
    info = cluster.info()
    return {each["id"]: each["pid"] for each in info["workers"] + info["routers"]} | {"controller": info["controller"]}


def find_gcs():
    """This sees only the processes of the scenario, which has a process namespace of its own."""
    assert os.getpid() == 1
    return next((each for each in psutil.process_iter() if each.name() == "gcs_server" and not has_ended(each)), None)


def kill_head_node():
    """Kill all that Ray runs on the head, which shares its network namespace with this process and with Redis."""
    assert os.getpid() == 1
    killed = []
    for each in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            is_here = os.readlink(f"/proc/{each.pid}/ns/net") == os.readlink("/proc/1/ns/net")
            if is_here and each.pid != 1 and each.name() != "redis-server":
                each.kill()
                killed.append(each)
    wait_for(lambda: all(map(has_ended, killed)))
    # With this file, `ray start` would take the other nodes' processes for a head that still runs.
    Path(os.environ["RAY_TMPDIR"], "ray/ray_current_cluster").unlink()


@contextmanager
def outage(name, cluster, load, kill):
    """Call `kill` in the middle of a stream, and show that requests were served before any GCS ran again."""
    killed_at = []

    def on_first():
        kill()
        wait_for(lambda: not find_gcs())
        killed_at.append(time.monotonic())

    output, _ = streamed(cluster.client, *LONG, on_first=on_first)
    assert bits(output) == load.expected_long
    with cluster.counting("generation") as growth:
        load.await_requests()
    assert growth["kv_bytes_received"] > 0
    yield killed_at[0]
    num_requests = load.count_since(killed_at[0])
    assert not find_gcs()
    print(f"RESULT {name}: {num_requests} requests began and ended in {time.monotonic() - killed_at[0]:.0f} s")


@contextmanager
def without_gcs(cluster, load):
    """Kill the GCS alone. After the block, start it again with the command line that Ray gave it."""
    gcs = find_gcs()
    words = gcs.cmdline()
    environment = gcs.environ()
    with outage("without the GCS", cluster, load, gcs.kill) as killed_at:
        yield killed_at
    subprocess.Popen(words, env=environment)


def await_new_process(cluster, name, old_pid):
    wait_for(lambda: processes_of(cluster).get(name) not in (None, 0, old_pid), 180)


def beside_the_head(folder, model):
    """`baton up` runs on another node, so the head has none of Baton's processes, and none of them may be replaced."""
    entry = start_ray_on_redis(folder)[NODES[0]]
    load = Load(model)
    cluster, addresses = deploy(model, on_node(entry))
    assert [address.rpartition(":")[0] for address in addresses] == NODES

    def scale(context, generation):
        counts = ["--context", context, "--generation", generation]
        printed = baton("scale", *counts, "--address", ADDRESS, inside=on_node(entry))
        assert len(re.findall(r"context-\d", printed)) == context
        assert len(re.findall(r"generation-\d", printed)) == generation

    with load.running(addresses[0]):  # with one address, the client hides no fault of a router
        before = processes_of(cluster)
        with without_gcs(cluster, load):
            assert "generation-0" in baton("status", "--router", addresses[0])
        scale(1, 2)
        assert processes_of(cluster).items() > before.items()

        # The head is lost with a worker still starting. Then another worker dies, and an admin call arrives.
        before = processes_of(cluster)
        with ThreadPoolExecutor() as pool, Admin(addresses[0]) as admin:
            growing = pool.submit(admin.scale, context=2)
            wait_for(lambda: "context-1" in processes_of(cluster))
            with outage("without the head node", cluster, load, kill_head_node) as killed_at:
                os.kill(before["generation-1"], signal.SIGKILL)
                while time.monotonic() < killed_at + LONG_OUTAGE_S:
                    load.await_requests()
                    # The controller's own event loop serves this call, and passes it on to the workers.
                    pool.submit(admin.reset_prefix_cache).result(timeout=20)
                assert not growing.done()
            start_head(folder, WITH_REDIS)
            growing.result(timeout=180)
        await_new_process(cluster, "generation-1", before.pop("generation-1"))
        assert processes_of(cluster).items() > before.items()
        scale(1, 2)

        # The journal has outlived two heads, so a new controller adopts the processes, and replaces one that dies.
        before = processes_of(cluster)
        controller = before.pop("controller")
        os.kill(controller["pid"], signal.SIGKILL)
        await_new_process(cluster, "controller", controller)
        os.kill(before["generation-0"], signal.SIGKILL)
        await_new_process(cluster, "generation-0", before.pop("generation-0"))
        assert processes_of(cluster).items() > before.items()
    cluster.assert_idle()
    baton("down", "--address", ADDRESS, inside=on_node(entry))


def on_the_head(folder, model):
    """The controller and the first router are lost with the head node. A client with both routers goes on."""
    start_ray_on_redis(folder)
    load = Load(model)
    cluster, addresses = deploy(model)
    assert addresses[0].startswith(f"{HEAD}:")
    with load.running(addresses):
        before = processes_of(cluster)
        with outage("without the head node and its router", cluster, load, kill_head_node):
            pass
        start_head(folder, WITH_REDIS)
        await_new_process(cluster, "controller", before.pop("controller"))
        await_new_process(cluster, "router-0", before.pop("router-0"))
        assert "generation-1" in baton("scale", "--generation", 2, "--address", ADDRESS)
        assert processes_of(cluster).items() > before.items()
        with Client(addresses[0], KEY) as client:
            assert bits(client.generate(*LONG)) == load.expected_long
    baton("down", "--address", ADDRESS)


if __name__ == "__main__":
    scenarios = {"beside_the_head": beside_the_head, "on_the_head": on_the_head}
    scenarios[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
