"""TRL is no dependency of Baton, so these tests install it into a folder of their own."""

import os
import re
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.support.clusters import ROOT, served, wait_for
from tests.support.models import REAL_MODEL
from tests.support.packages import overlay

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]

RELEASES = "1.20.0", "1.21.0"
DEPENDENCIES = "datasets==5.2.0", "dill==0.4.1", "multiprocess==0.70.19", "pandas", "pyarrow"  # those that Baton lacks
PLAIN = "--speculation", "none"
STAGED = "--pipeline-parallel-size", 2, "--speculation", "ngram", "--no-adaptive-drafts"


class Run(NamedTuple):
    rewards: list[float]
    gaps: list[float]
    weights: str


def install(release, folder):
    # Under another name, dill takes the folder's modules for the user's own, and `datasets` fails to pickle them.
    environment = overlay(folder / "site-packages", "--no-deps", f"trl=={release}", *DEPENDENCIES)
    path = f"{ROOT}{os.pathsep}{environment['PYTHONPATH']}"
    return environment | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="module")
def latest(tmp_path_factory):
    return install(RELEASES[-1], tmp_path_factory.mktemp("trl"))


@pytest.mark.parametrize("release", RELEASES)
def test_the_tests_of_the_real_trainer_pass(release, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "tests/integration/trainers/test_grpo.py"]
    subprocess.run(command, cwd=ROOT, env=install(release, tmp_path), check=True)  # a skipped file gives 5


def run_example(cluster, environment, *flags, meanwhile=lambda trainer: None):
    command = [sys.executable, ROOT / "examples/trl_grpo.py", "--address", cluster.grpc_address, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as trainer:
        meanwhile(trainer)
        printed = trainer.communicate()[0]
    assert trainer.returncode == 0
    summary = re.search("rewards: (.*)\ngaps: (.*)\nweights: (.*)", printed)
    print(summary[0])
    return Run(*([float(each) for each in summary[line].split()] for line in (1, 2)), summary[3])


def assert_learns(run):
    assert sum(run.rewards[-2:]) > sum(run.rewards[:2]) + 0.3


@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["weights", "adapter"])
def test_trl_learns_with_no_gap_and_ends_with_the_same_weights_on_another_layout_that_loses_a_worker(latest, flags):
    def kill_during_a_rollout(trainer):
        def is_midway():
            return cluster.total("tokens_generated") > 600 and cluster.total("running", "generation") > 8

        (worker,) = cluster.workers("generation")
        wait_for(lambda: trainer.poll() is not None or is_midway(), 1200)
        assert trainer.poll() is None
        os.kill(worker["pid"], signal.SIGKILL)

    with served(REAL_MODEL, "--kv-blocks", 512, "--enable-lora", *PLAIN) as cluster:
        first = run_example(cluster, latest, *flags)
        assert (cluster.total("restarts"), cluster.total("drafts_proposed")) == (0, 0)
    assert first.gaps == [0] * 8
    assert_learns(first)
    with served(REAL_MODEL, "--kv-blocks", 512, "--enable-lora", *STAGED) as cluster:
        assert run_example(cluster, latest, *flags, meanwhile=kill_during_a_rollout) == first
        assert (cluster.total("restarts"), cluster.total("drafts_accepted") > 0) == (1, True)
        assert cluster.total("steps_overlapped") > 0  # one stage worked while the other did
        recoveries = re.findall(r"\nbaton:request_recoveries_total.* (\S+)", cluster.http.get("/metrics").text)
        assert sum(map(float, recoveries)) > 0


def test_trl_learns_without_the_patch_and_shows_a_gap_at_each_step(latest):
    with served(REAL_MODEL, "--kv-blocks", 512) as cluster:
        run = run_example(cluster, latest, "--no-patch")
    assert [gap > 0 for gap in run.gaps] == [True] * 8
    assert_learns(run)
