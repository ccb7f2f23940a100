"""Restarts under Ray, while a long stream runs and other changes come."""

import os
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil
import pytest

from baton import Admin, SamplingParams
from tests.support.adapters import adapted_model
from tests.support.clusters import BATON, ROOT, served, wait_for
from tests.support.faults import num_recoveries
from tests.support.models import save_tiny_model
from tests.support.workloads import bits

pytestmark = pytest.mark.acceptance

PROMPT = list(range(5, 45))
LONG = SamplingParams(n=64, max_tokens=460, ignore_eos=True, seed=0, logprobs=0, return_timeline=True)
SLOW_S = 300  # for a restart on a busy machine
LOG_LINE = re.compile(r"(context|generation)-\d+: [\w ]+|(\(\w+ pid=\d+\) )?[\d-]+ [\d:,]+ INFO .*|Stopping.*")

# The cluster takes one module from a copy that a test may change. A copy of all would compile the kernels again.
IMPORT_THE_COPY = """
import importlib.util, os, sys

class Finder:
    def find_spec(self, name, *_):
        if name == "baton.models.description":
            return importlib.util.spec_from_file_location(name, os.path.dirname(__file__) + "/description.py")

sys.meta_path.insert(0, Finder())
"""


@contextmanager
def crawling(cluster):
    """Generation workers that have requests run only for a moment now and then, so a stream lasts for minutes."""
    is_over = threading.Event()

    def throttle():
        while not is_over.is_set():
            with Admin(cluster.grpc_address) as admin, suppress(psutil.NoSuchProcess):
                workers = admin.status()["workers"]
                busy = [psutil.Process(each["pid"]) for each in workers if each.get("running")]
                for process in busy:
                    process.suspend()
                is_over.wait(0.5 if busy else 0.05)
                for process in busy:
                    process.resume()

    with ThreadPoolExecutor(1) as pool:
        throttling = pool.submit(throttle)
        try:
            yield
        finally:
            is_over.set()
        throttling.result()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its log must have nothing but Baton's own news, through all its restarts and its end by SIGTERM."""
    folder = tmp_path_factory.mktemp("restarts")
    model = save_tiny_model(folder / "model", num_attention_heads=9, num_key_value_heads=3)  # degree 9 is not exact
    for seed, name in enumerate("abc"):
        adapted_model(model, seed).save_pretrained(folder / name)
    shutil.copy(ROOT / "baton/models/description.py", folder)
    (folder / "sitecustomize.py").write_text(IMPORT_THE_COPY)
    flags = "--kv-blocks", 4096, "--enable-lora", "--max-loras", 1, "--drain-timeout", 1, "--worker-timeout", 20
    flags += "--compute-dtype", "float32"  # rounding to bfloat16 can hide the other bits of a degree that is not exact
    env = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    with (folder / "log").open("w") as log, served(model, *flags, env=env, stderr=log) as cluster:
        cluster.folder = folder
        cluster.admin = Admin(cluster.grpc_address)
        yield cluster
        cluster.process.send_signal(signal.SIGTERM)
        assert cluster.process.wait() == 0
    lines = list(without_rays_aborts((folder / "log").read_text().splitlines()))
    assert [line for line in lines if not LOG_LINE.fullmatch(line) and "resuming after" not in line] == []
    assert any(line.startswith("Stopping") for line in lines)


def without_rays_aborts(lines):
    """Ray's own library can abort on a mutex while it ends a worker that `crawling` has just suspended."""
    aborted = ()  # the prefixes of those processes' lines
    for line in lines:
        prefix, is_abort, _ = line.partition(" [mutex.cc")
        if is_abort:
            aborted += (prefix,)
        if not line.startswith(aborted):
            yield line


@contextmanager
def stream_on_a_replaced_adapter(cluster, pool):
    """Yields the stream, and a second replacement over HTTP that has to wait for it."""
    cluster.admin.load_lora_adapter("policy", cluster.folder / "a", replace=True)
    with crawling(cluster):
        stream = pool.submit(cluster.client.generate, PROMPT, LONG, model="policy")
        wait_for(lambda: cluster.total("running", "generation"))
        cluster.admin.load_lora_adapter("policy", cluster.folder / "b", replace=True)
        body = {"lora_name": "policy", "lora_path": str(cluster.folder / "c"), "load_inplace": True}
        yield stream, pool.submit(cluster.change, "/v1/load_lora_adapter", json=body)


def test_an_abort_gets_past_a_replacement_that_waits_for_a_stream(cluster):
    with ThreadPoolExecutor(2) as pool, stream_on_a_replaced_adapter(cluster, pool) as (stream, replacing):
        assert cluster.change("/wake_up").status_code == 200
        assert not replacing.done()
        cluster.admin.sleep(abort=True)
    assert {each.finish_reason for each in stream.result().outputs} == {"abort"}
    assert replacing.result().status_code == 200
    cluster.admin.wake()


def test_a_restart_to_a_description_with_a_new_field_keeps_a_stream_its_adapter_and_other_callers(cluster):
    cluster.admin.load_lora_adapter("policy", cluster.folder / "a", replace=True)
    expected = bits(cluster.client.generate(PROMPT, LONG, model="policy"))
    with (cluster.folder / "description.py").open("a") as source:
        source.write('    notes: tuple[str, ...] = __import__("dataclasses").field(default_factory=tuple)\n')
        source.write('open(__file__ + ".was-imported", "w").close()\n')
    with ThreadPoolExecutor(3) as pool:
        with stream_on_a_replaced_adapter(cluster, pool) as (stream, replacing):
            words = *BATON, "restart", "--router", cluster.grpc_address
            restarting = pool.submit(subprocess.run, words, capture_output=True, text=True)
            wait_for(lambda: cluster.admin.status()["restart"]["state"] == "running", SLOW_S)
            cluster.admin.scale(context=0)
            wait_for(lambda: "old router-0" in cluster.admin.status()["restart"]["progress"] or stream.done(), SLOW_S)
            cluster.admin.unload_lora_adapter("policy")  # another view, for both routers
            assert (stream.done(), replacing.done()) == (False, False)
        assert (bits(stream.result()), num_recoveries(stream.result())) == (expected, 1)
        assert replacing.result().status_code == 200
        result = restarting.result()
    assert (result.returncode, result.stderr) == (0, "")
    assert (cluster.folder / "description.py.was-imported").exists()
    assert "waiting for the requests on the old router-0\n" in result.stdout


def test_a_stream_moves_to_other_ranks_and_stages_with_the_same_bits(cluster):
    cluster.admin.scale(context=0)
    expected = bits(cluster.client.generate(PROMPT, LONG))
    with ThreadPoolExecutor(1) as pool:
        with crawling(cluster):
            stream = pool.submit(cluster.client.generate, PROMPT, LONG)
            wait_for(lambda: cluster.total("running"))
            cluster.admin.restart(tensor_parallel_size=3, pipeline_parallel_size=2)
        assert (bits(stream.result()), num_recoveries(stream.result())) == (expected, 1)
    assert cluster.total("ranks") == 6
    cluster.admin.restart(tensor_parallel_size=1, pipeline_parallel_size=1)


def test_a_stream_keeps_its_arithmetic_through_a_restart_to_a_degree_that_is_not_exact(cluster):
    cluster.admin.scale(context=0)
    expected = bits(cluster.client.generate(PROMPT, LONG))
    short = replace(LONG, n=1, max_tokens=40)
    on_one_rank = bits(cluster.client.generate(PROMPT, short))
    with ThreadPoolExecutor(2) as pool:
        with crawling(cluster):
            stream = pool.submit(cluster.client.generate, PROMPT, LONG)
            wait_for(lambda: cluster.total("running"))
            restarting = pool.submit(cluster.admin.restart, tensor_parallel_size=9)
            wait_for(lambda: "old generation" in cluster.info()["restart"]["progress"] or restarting.done(), SLOW_S)
            on_nine_ranks = bits(cluster.client.generate(PROMPT, short))
            threading.Event().wait(3)  # past --drain-timeout, after which any other stream would move
            assert (stream.done(), len(cluster.workers())) == (False, 2)
        assert (bits(stream.result()), num_recoveries(stream.result())) == (expected, 0)
        restarting.result()
    assert on_nine_ranks != on_one_rank
