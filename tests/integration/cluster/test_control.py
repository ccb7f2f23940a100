"""One cluster under Ray is resized, updated, put to sleep and hurt, mostly while it serves.

Each test leaves it serving with one worker of each role, and assumes no more than that.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import BatonError, Client, InvalidRequestError, SamplingParams, UnavailableError
from baton.admin import Admin
from baton.config import EngineConfig
from baton.engine.loading import size_pool
from baton.errors import AuthenticationError
from baton.models.hub import describe
from baton.transport import rpc
from baton.transport.tensors import weight_frames
from baton.transport.uploads import local_upload
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import AdminStub
from tests.support.clusters import BATON, in_process, served, wait_for
from tests.support.faults import status_of
from tests.support.models import REAL_MODEL, save_tiny_model
from tests.support.workloads import bits, random_requests

REQUESTS = random_requests(seed=5, count=24)
ENDLESS = SamplingParams(n=48, max_tokens=500, ignore_eos=True, seed=0)
NORM = "model.norm.weight"
HEAD = "lm_head.weight"


def answers(folder, compute_dtype="auto"):
    """Of a fresh cluster on a checkpoint."""
    with in_process(describe(folder), context=0, compute_dtype=compute_dtype) as fresh:
        return [bits(fresh.client.generate(*request)) for request in REQUESTS]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    dtypes = [torch.bfloat16, torch.bfloat16, torch.float32]
    folders = [
        save_tiny_model(
            tmp_path_factory.mktemp("weights"), seed, dtype, "60KB" if seed == 1 else "1GB", tie_word_embeddings=True
        )
        for seed, dtype in enumerate(dtypes)
    ]
    compute_dtype = size_pool(EngineConfig(device="cpu"), describe(folders[0])).compute_dtype  # no update changes it
    return [(folder, answers(folder, compute_dtype)) for folder in folders]


@pytest.fixture(scope="module")
def running(checkpoints, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = tmp_path_factory.mktemp("config") / "cluster.yaml"
    config.write_text(f"routers: 2\ncluster_tls: true\ncontext_servers:\n  urls: [localhost:{port}]\n")
    state_dir = config.with_name("state")
    shell = os.environ | {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "of-another-ray"}
    shell["RAY_REDIS_ADDRESS"] = "unusable://of-another-ray"  # Ray would not start if it saw this
    with served(checkpoints[0][0], "-c", config, "--kv-blocks", 8192, "--state-dir", state_dir, env=shell) as cluster:
        cluster.state_dir = state_dir
        assert cluster.workers("context")[0]["address"] == f"127.0.0.1:{port}"
        cluster.admin = Admin(cluster.grpc_address)
        cluster.expected = {"0": checkpoints[0][1]}
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    wait_for(lambda: {worker["state"] for worker in running.workers()} == {"ready"})
    running.assert_idle()
    assert_serves(running)


def assert_serves(cluster):
    version = cluster.info()["weights_version"]
    outputs = [cluster.client.generate(*request) for request in REQUESTS[:6]]
    assert {output.usage.weights_version for output in outputs} == {version}
    assert [bits(output) for output in outputs] == cluster.expected[version][:6]


@contextmanager
def under_load(cluster):
    """Clients on every router. Yields a function that waits for more replies. Each must be right for its version."""
    stop = threading.Event()
    outputs = []

    def keep_asking(address, index):
        with Client(address) as client:
            while not stop.is_set():
                index = (index + 1) % len(REQUESTS)
                outputs.append((index, client.generate(*REQUESTS[index])))

    def some_more():
        goal = len(outputs) + 24
        wait_for(lambda: len(outputs) >= goal or any(each.done() for each in clients))
        return {output.usage.weights_version for _, output in outputs}

    addresses = [router["grpc"] for router in cluster.info()["routers"]]
    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(keep_asking, address, 12 * index) for index, address in enumerate(addresses)]
        try:
            some_more()
            yield some_more
            some_more()
        finally:
            stop.set()
    for client in clients:
        client.result()
    for index, output in outputs:
        assert bits(output) == cluster.expected[output.usage.weights_version][index]


def tensors_of(checkpoints):
    return load_file(f"{checkpoints[2][0]}/model.safetensors")


def test_resizing_under_load_changes_no_answer_and_fails_no_request(cluster):
    def scale(context, generation):
        cluster.admin.scale(context, generation)
        workers = cluster.workers()
        assert [each["role"] for each in workers] == ["context"] * context + ["generation"] * generation
        assert all((each["state"], each["restarts"]) == ("ready", restarts.get(each["pid"], 0)) for each in workers)
        return {each["pid"]: each for each in workers}

    restarts = {each["pid"]: each["restarts"] for each in cluster.workers()}
    with under_load(cluster):
        before = scale(2, 2)
        wait_for(lambda: all(each["steps"] for each in cluster.workers()))
        after = scale(1, 3)
        assert after.keys() == before.keys()
        (switched,) = [pid for pid in after if after[pid]["role"] != before[pid]["role"]]
        assert after[switched]["prompt_tokens_computed"] > 0, "its engine was loaded again"
        wait_for(lambda: all(each["tokens_generated"] for each in cluster.workers("generation")))
        switched_back = scale(3, 1).keys() - {pid for pid, each in after.items() if each["role"] == "context"}
        wait_for(
            lambda: all(
                each["prompt_tokens_computed"] > after[each["pid"]]["prompt_tokens_computed"]
                for each in cluster.workers("context")
                if each["pid"] in switched_back
            )
        )
        (taker,) = cluster.workers("generation")
        assert taker["kv_bytes_shared"] == taker["kv_bytes_received"] > 0
        gone = after.keys() - scale(1, 1).keys()
    wait_for(lambda: not any(map(psutil.pid_exists, gone)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "needs a number"),
        ({"generation": 0}, "generation must be from 1"),
        ({"context": 100}, "too many workers"),
        ({"context": "2"}, "context must be an integer"),
        ({"contexts": 2}, "contexts"),
    ],
)
def test_a_bad_size_is_refused(cluster, body, message):
    reply = cluster.change("/scale", json=body)
    assert (reply.status_code, message in reply.text, len(cluster.workers())) == (400, True, 2)


def test_each_reply_under_updates_equals_a_fresh_cluster_on_its_version(cluster, checkpoints):
    first = cluster.info()["weights_version"]
    numbered = str(len(cluster.expected))  # the next number: every version so far is in there
    cluster.expected |= {numbered: checkpoints[1][1], "étape 2": checkpoints[2][1]}
    tensors = tensors_of(checkpoints)
    with under_load(cluster) as some_more:
        assert cluster.change("/update_weights", json={"checkpoint": checkpoints[1][0]}).json() == {
            "weights_version": numbered
        }
        some_more()
        cluster.admin.update_weights(tensors | {HEAD: tensors["model.embed_tokens.weight"]}, "étape 2")
        assert some_more() == {first, numbered, "étape 2"}
    assert cluster.complete("the", max_tokens=1)["weights_version"] == "étape 2"


@pytest.mark.parametrize("is_local", [True, False], ids=["uploaded", "streamed"])
def test_a_truncated_or_misshapen_update_changes_nothing(cluster, checkpoints, tmp_path, monkeypatch, is_local):
    if not is_local:
        monkeypatch.setattr("baton.admin.local_upload", lambda _: nullcontext())
    good = tensors_of(checkpoints)
    before = cluster.info()["weights_version"]
    save_file(good, cut := tmp_path / "cut.safetensors")
    cut.write_bytes(cut.read_bytes()[:-100])
    for source, message in [
        (list(good.items())[:-1], "lacks 1 of"),
        (good | {NORM: good[NORM][:-1]}, r"has shape \(71,\), but the model's has \(72,\)"),
        (good | {NORM: good[NORM].double()}, "float64"),
        (good | {NORM: good[NORM] * torch.nan}, "not finite"),
        (good | {HEAD: good["model.embed_tokens.weight"] + 1}, "but they differ"),
        ({f"policy.{name}": each for name, each in good.items()}, "no tensor 'policy.model"),
        ([*good.items(), (NORM, good[NORM])], "given twice"),
        (good | {"late": [1.0]}, "late must be a torch tensor"),
        (cut, "cannot read"),
        (tmp_path / "nothing", "no safetensors"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            cluster.admin.update_weights(source)
    with pytest.raises(InvalidRequestError, match="version must be a string"):
        cluster.admin.update_weights(good, 12)

    frames = [frame for name, each in good.items() for frame in weight_frames(name, each.numpy())]
    for damage, message in [(lambda data: data[:-4], "missing its last frame"), (lambda data: data[::-1], "checksum")]:
        parts = [pb.UpdateWeightsRequest(update={}), *(pb.UpdateWeightsRequest(tensor=frame) for frame in frames)]
        parts[-1].tensor.frame.data = damage(parts[-1].tensor.frame.data)
        with pytest.raises(InvalidRequestError, match=message), rpc.raising_errors():
            cluster.admin._stub.UpdateWeights(iter(parts))
    assert cluster.info()["weights_version"] == before


@pytest.mark.parametrize("abort", [False, True])
def test_running_requests_finish_on_the_old_weights_or_abort(cluster, checkpoints, abort):
    old, new = cluster.info()["weights_version"], f"abort-{abort}"
    cluster.expected[new] = checkpoints[2][1]
    whole = cluster.client.generate([5, 6], ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(cluster.client.generate, [5, 6], ENDLESS)
        wait_for(lambda: cluster.total("running", "generation"))
        cluster.admin.update_weights(checkpoints[2][0], new, mode="abort" if abort else "wait")
        output = reply.result()
    assert output.usage.weights_version == old
    for ours, theirs in zip(output.outputs, whole.outputs, strict=True):
        assert ours.token_ids == theirs.token_ids[: len(ours.token_ids)]
        assert (ours.finish_reason, 0 < len(ours.token_ids) < 500) == (("abort", True) if abort else ("length", False))


def test_a_worker_killed_mid_update_leaves_one_version_serving(cluster, checkpoints):
    cluster.expected["survivor"] = checkpoints[1][1]
    with ThreadPoolExecutor(2) as pool:
        reply = pool.submit(cluster.client.generate, [5, 6], ENDLESS)  # it keeps the update waiting
        wait_for(lambda: cluster.total("running", "generation"))
        victim = cluster.workers("context")[0]
        updating = pool.submit(cluster.admin.update_weights, checkpoints[1][0], "survivor")
        wait_for(lambda: cluster.info()["state"] == "paused")
        os.kill(victim["pid"], signal.SIGKILL)
        assert (updating.result(), reply.result().usage.completion_tokens) == ("survivor", 48 * 500)
    assert_serves(cluster)
    restarted = [("ready", victim["restarts"] + 1)]
    wait_for(lambda: [(each["state"], each["restarts"]) for each in cluster.workers("context")] == restarted)
    wait_for(lambda: assert_serves(cluster) or cluster.total("steps", "context"))


def test_a_frozen_worker_is_named_at_once(cluster):
    """Four calls that each waited for its timeout would outlast the three timeouts after which it is replaced."""
    before = cluster.workers("context")[0]
    frozen = psutil.Process(before["pid"])
    frozen.suspend()
    try:
        assert cluster.http.get("/metrics").status_code == 200
        listings = [cluster.workers(), cluster.admin.status()["workers"], cluster.workers(), cluster.workers()]
    finally:
        frozen.resume()
    for workers in listings:
        assert [each["state"] for each in workers] == ["unreachable", "ready"]
        assert workers[0]["pid"] == before["pid"]


def test_a_partial_update_whose_stream_is_cut_off_changes_nothing(cluster, checkpoints):
    def parts():
        yield pb.UpdateWeightsRequest(update={"partial": True}, change_id="cut off")
        for frame in weight_frames(NORM, tensors_of(checkpoints)[NORM].numpy()):
            yield pb.UpdateWeightsRequest(tensor=frame)
        is_cut_off.wait()

    is_cut_off = threading.Event()
    before = cluster.admin.update_weights(checkpoints[0][0], "before the cut")
    cluster.expected[before] = checkpoints[0][1]
    kept = set(store_of(cluster).glob("*"))
    stub = AdminStub(rpc.client_channel(cluster.grpc_address, ""))
    call = stub.UpdateWeights.future(parts(), metadata=[*cluster.as_admin.items()])
    wait_for(lambda: any(list(each.glob("*")) for each in set(store_of(cluster).glob("*")) - kept))
    call.cancel()
    is_cut_off.set()
    wait_for(lambda: set(store_of(cluster).glob("*")) == kept or cluster.info()["weights_version"] != before)
    with pytest.raises(UnavailableError, match="nothing was changed"):
        cluster.admin._await_change("cut off")


def store_of(cluster):
    (store,) = cluster.state_dir.glob("v1/clusters/*/*/weights")
    return store


def test_updated_weights_lie_in_a_private_state_folder(cluster, checkpoints):
    cluster.expected["stored"] = checkpoints[1][1]
    cluster.admin.update_weights(checkpoints[1][0], "stored")
    assert list(store_of(cluster).glob(f"*/{NORM}.safetensors"))
    assert store_of(cluster).parent.stat().st_mode & 0o077 == 0


def test_an_update_with_a_field_that_is_gone_is_refused(cluster, checkpoints):
    update = pb.WeightUpdate.FromString(b"\x10\x01")  # field 2, true
    update.checkpoint = checkpoints[1][0]
    with pytest.raises(InvalidRequestError, match="no field number 2"):
        cluster.admin._change(lambda stub: stub.UpdateWeights(iter([pb.UpdateWeightsRequest(update=update)])))
    assert "abort" in cluster.change("/update_weights", json={"checkpoint": "x", "abort": True}).text


def test_admin_calls_need_the_key_that_the_cluster_made(cluster):
    (path,) = re.findall(r"The admin key is in (\S+)", cluster.printed)
    assert Path(path).read_text().strip() == cluster.admin_key not in cluster.printed
    assert Path(path).stat().st_mode & 0o077 == 0
    assert cluster.http.post("/sleep").status_code == 401
    with Admin(cluster.grpc_address, "wrong") as admin, pytest.raises(AuthenticationError):
        admin.sleep()
    with Admin(cluster.grpc_address.replace("127.0.0.1", "localhost")) as admin:
        admin.reset_prefix_cache()
    assert f"Open {str(cluster.http.base_url).rstrip('/')} in a browser" in cluster.printed


def test_the_private_ray_needs_its_token_whatever_the_shell_says(cluster):
    family = psutil.Process(cluster.process.pid).children(recursive=True)
    (head,) = [each for each in family if each.name() == "gcs_server"]
    (port,) = {each.laddr.port for each in head.net_connections() if each.status == "LISTEN"}
    for token in ("", "of-another-ray"):
        channel = rpc.client_channel(f"127.0.0.1:{port}", token)
        assert status_of(channel, "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo") == "UNAUTHENTICATED"


def test_vllms_calls_for_sleep(cluster, checkpoints):
    def is_sleeping():
        return cluster.http.get("/is_sleeping").json()

    cluster.expected["woken"] = checkpoints[0][1]
    assert is_sleeping() == {"is_sleeping": False}
    assert cluster.change("/sleep?level=2&mode=abort").status_code == 200
    assert cluster.change("/wake_up?tags=weights").status_code == 200
    assert is_sleeping() == {"is_sleeping": True}
    cluster.admin.update_weights(checkpoints[0][0], "woken")
    assert cluster.change("/wake_up?tags=kv_cache").status_code == 200
    assert is_sleeping() == {"is_sleeping": False}
    for query in ("/sleep?level=0", "/sleep?mode=keep", "/wake_up?tags=cuda_graph", "/scale?context=2"):
        refusal = cluster.change(query)
        assert (refusal.status_code, re.split("[?=]", query)[1] in refusal.text) == (400, True)


def test_an_upload_that_is_torn_or_abandoned_leaves_no_file(cluster):
    store = store_of(cluster)
    before = cluster.info()["weights_version"]
    kept = set(store.glob("*"))
    with Admin(cluster.grpc_address) as admin, local_upload(admin._stub) as upload:
        (Path(upload.folder) / "0.safetensors").write_bytes(b"torn")
        with pytest.raises(InvalidRequestError, match="cannot read"):
            admin._change(
                lambda stub: stub.UpdateWeights(iter([pb.UpdateWeightsRequest(update={"upload": upload.key})]))
            )
    with local_upload(cluster.admin._stub) as upload:
        assert set(store.glob("*")) == kept | {Path(upload.folder)}
    wait_for(lambda: set(store.glob("*")) == kept)
    assert cluster.info()["weights_version"] == before


def test_an_update_that_mixes_dtypes_loads_also_in_sleep(cluster, checkpoints):
    tensors = load_file(f"{checkpoints[0][0]}/model.safetensors")
    for name in ("model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.up_proj.weight"):
        tensors[name] = tensors[name].float()
    cluster.expected["mixed"] = checkpoints[0][1]
    cluster.admin.sleep()
    cluster.admin.update_weights(tensors, "mixed")
    cluster.admin.wake()


def test_sleep_update_wake(cluster, checkpoints):
    cluster.expected["dreamt"] = checkpoints[0][1]
    assert cluster.change("/release_memory").status_code == 200
    assert {each["state"] for each in cluster.admin.status()["workers"]} == {"asleep"}
    assert cluster.http.get("/health").json() == {"status": "ok", "state": "asleep"}
    with pytest.raises(UnavailableError, match="asleep"):
        cluster.client.generate([5])
    cluster.admin.wake()
    assert_serves(cluster)
    cluster.admin.sleep()
    cluster.admin.update_weights(checkpoints[0][0], "dreamt")
    assert cluster.info()["state"] == "asleep"
    cluster.admin.wake()
    assert (cluster.info()["weights_version"], cluster.total("blocks_cached")) == ("dreamt", 0)


def test_a_router_restarts_on_its_ports_and_strands_nothing(cluster):
    first, second = cluster.info()["routers"]
    stream = cluster.client.stream([5, 6], ENDLESS)
    next(stream)
    os.kill(first["pid"], signal.SIGKILL)
    with pytest.raises(UnavailableError):
        list(stream)
    with Admin(second["grpc"]) as other:
        wait_for(lambda: not any(each["blocks_in_use"] for each in other.status()["workers"]))
        wait_for(lambda: other.status()["routers"][0]["pid"] != first["pid"])
    assert cluster.info()["routers"][0] | {"pid": 0} == first | {"pid": 0}
    wait_for(lambda: status_of(rpc.client_channel(first["grpc"]), "/baton.v1.Inference/GetModelInfo") == "OK")
    cluster.client = Client(first["grpc"])


def pids(cluster):
    info = cluster.info()
    return {each["pid"] for each in [*info["workers"], *info["routers"], info["controller"]]}


def test_serving_outlives_the_controller_and_the_next_one_takes_over(cluster):
    before = cluster.info()["controller"]
    others = pids(cluster) - {before["pid"]}
    with under_load(cluster) as some_more:
        os.kill(before["pid"], signal.SIGKILL)
        assert cluster.change("/reset_prefix_cache").status_code == 200  # the router waits for the next controller
        some_more()
        assert cluster.info()["controller"]["epoch"] == before["epoch"] + 1
    assert pids(cluster) == others | {cluster.info()["controller"]["pid"]} != others | {before["pid"]}
    cluster.admin.sleep()
    assert cluster.http.get("/ready").status_code == 503
    cluster.admin.wake()
    assert cluster.http.get("/ready").status_code == 200


@pytest.mark.acceptance
def test_a_restart_under_load_replaces_every_process_and_fails_no_request(cluster):
    def restart(*words):
        return subprocess.run(
            [*BATON, "restart", "--router", cluster.grpc_address, *words], capture_output=True, text=True
        )

    before = pids(cluster)
    assert "--kv-dtype cannot change in a restart" in restart("--kv-dtype", "float32").stderr
    with under_load(cluster):
        result = restart("--kv-blocks", "8200")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Restarting: 1 of 2 workers are new" in result.stdout
    assert (pids(cluster) & before, [each["blocks"] for each in cluster.workers()]) == (set(), [8200] * 2)
    wait_for(lambda: not any(map(psutil.pid_exists, before)))


@pytest.mark.acceptance
def test_a_restart_stops_and_says_why_if_a_worker_does_not_come_up(cluster):
    before = pids(cluster)
    with under_load(cluster), pytest.raises(BatonError, match=r"generation-\d did not start: --kv-blocks 2000000000"):
        cluster.admin.restart(kv_blocks=2 * 10**9)
    assert pids(cluster) == before


def test_status_and_scale_work_through_a_router(cluster):
    printed = subprocess.check_output([*BATON, "status", "--router", cluster.grpc_address, "--json"])
    assert [each["pid"] for each in json.loads(printed)["workers"]] == [each["pid"] for each in cluster.workers()]
    table = subprocess.check_output([*BATON, "scale", "--context", "0", "--router", cluster.grpc_address], text=True)
    (worker,) = cluster.workers()  # after a restart, its id need not be generation-0
    assert (worker["role"], worker["id"] in table, "context-" in table) == ("generation", True, False)
    cluster.admin.scale(context=1)


@pytest.mark.parametrize("number", [signal.SIGHUP, pytest.param(signal.SIGTERM, marks=pytest.mark.acceptance)])
def test_sigterm_and_a_closed_terminal_drain_and_leave_no_file(tiny_folder, number):
    def as_in_a_terminal():  # under nohup, the server would go on ignoring SIGHUP
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    process = {"start_new_session": True, "preexec_fn": as_in_a_terminal}
    with served(tiny_folder, "--context", 0, "--kv-blocks", 8192, **process) as cluster:
        locks = [Path(each.path) for each in psutil.Process(cluster.process.pid).open_files()]
        folders = {each.parent for each in locks if each.name.startswith("launcher")}
        stream = cluster.client.stream([5, 6], ENDLESS)
        next(stream)
        frozen = psutil.Process(cluster.workers("generation")[0]["pid"])
        frozen.suspend()  # so that the request is still running
        os.killpg(cluster.process.pid, number)  # as `timeout` does
        wait_for(lambda: cluster.http.get("/health").status_code == 503)
        refusal = cluster.http.post("/v1/completions", json={"prompt": "the"})
        frozen.resume()
        assert (refusal.status_code, "shutting down" in refusal.text) == (503, True)
        assert list(stream)[-1].usage.completion_tokens == 48 * 500
        assert cluster.process.wait() == 0
        assert ([each.exists() for each in folders], cluster.admin_key) == ([False, False], None)


@pytest.mark.acceptance
def test_weights_that_changed_on_disk_are_not_served_under_the_old_version(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints[0][0], tmp_path / "model")
    with served(folder, "--context", 0) as cluster, Admin(cluster.grpc_address) as admin:
        admin.sleep()
        shutil.copy(f"{checkpoints[2][0]}/model.safetensors", folder)
        with pytest.raises(BatonError, match="not the weights that the cluster started with"):
            admin.wake()
        cluster.expected = {admin.update_weights(folder): checkpoints[2][1]}
        admin.wake()
        assert_serves(cluster)


@pytest.mark.acceptance
def test_weights_that_every_generation_worker_dies_of_are_not_committed(checkpoints):
    def kill_whatever_loads(updating):
        while not updating.done():
            for process in psutil.Process(cluster.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if process.cmdline()[:1] in (["ray::WorkerHost.stage"], ["ray::WorkerHost.load"]):
                        process.kill()

    with served(checkpoints[0][0], "--context", 0) as cluster, ThreadPoolExecutor(1) as pool:
        with Admin(cluster.grpc_address) as admin:
            kill_whatever_loads(updating := pool.submit(admin.update_weights, checkpoints[2][0]))
        assert "every generation worker died" in str(updating.exception())
        cluster.expected = {"0": checkpoints[0][1]}
        assert_serves(cluster)


@pytest.mark.acceptance
def test_a_load_that_outlasts_the_worker_timeout_loses_no_worker(tiny_folder, tmp_path):
    """With an empty cache, the kernels compile."""
    with served(tiny_folder, "--worker-timeout", 1, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}) as cluster:
        assert (cluster.total("restarts"), cluster.complete("the", max_tokens=1)["object"]) == (0, "text_completion")


@pytest.mark.acceptance
def test_sleep_gives_the_memory_back():
    def megabytes():
        return sum(psutil.Process(each["pid"]).memory_full_info().pss for each in cluster.workers()) >> 20

    with served(REAL_MODEL) as cluster, Admin(cluster.grpc_address) as admin:
        request = list(range(2000)), SamplingParams(max_tokens=8, seed=0)
        before = bits(cluster.client.generate(*request))
        awake = megabytes()
        admin.sleep()
        asleep = megabytes()
        admin.wake()
        assert bits(cluster.client.generate(*request)) == before
    print(f"the workers took {awake} MiB awake and {asleep} MiB asleep")
    assert awake - asleep > 2 * 135 * 1.5  # two copies of 135 million weights, at 12 bits
