"""`make gpu-report`, as far as it goes without a GPU."""

import sys
import threading
from itertools import chain
from pathlib import Path

import pytest
import transformers

from benchmarks.gpu import kernels, peer, report, tower
from tests.support.runners import torch_runner
from tests.support.torch_towers import with_real_tower


def test_every_file_of_gpu_tests_is_in_one_part():
    files = (Path(__file__).parents[1] / "gpu").glob("test_*.py")
    assert sorted(chain(*report.TESTS.values())) == sorted(file.stem.removeprefix("test_") for file in files)


def test_verify_follows_the_tests_and_is_skipped_without_ray(monkeypatch):
    assert list(report.PARTS)[len(report.TESTS)] == "verify"
    assert report.reason_to_skip("verify") is None
    monkeypatch.setitem(sys.modules, "ray", None)
    assert [part for part in report.PARTS if report.reason_to_skip(part)] == ["verify"]


@pytest.mark.parametrize(
    ("ending", "limit_s", "outcome"),
    [("pass", 60, "passed"), ("exit(3)", 60, "failed"), ("time.sleep(600)", 2, "timed out")],
)
def test_a_part_leaves_its_log_however_it_ends(tmp_path, ending, limit_s, outcome):
    log = tmp_path / "part.log"
    assert report.run_part(["-c", f"import time; print('so far'); {ending}"], log, limit_s) == outcome
    assert log.read_text() == "so far\n"


def test_the_profile_lists_a_steps_kernels(tiny):
    with torch_runner(tiny) as runner:
        head, *rows = kernels.times_by_kernel(runner, num_streams=2, num_known=20, num_new=1)
    times = [float(row.split()[0]) for row in rows]
    assert head.startswith("2 x 1 tokens after 20")
    assert times == sorted(times, reverse=True)
    assert len(times) == kernels.SHOWN
    assert times[0] > 0


def test_the_peer_marks_each_step_of_a_static_cache(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.name)
    model.generation_config.eos_token_id = None
    assert len(peer.generate(model, 2, 9, 5, {"temperature": 0.8, "top_p": 0.9})) == 5


def test_a_towers_operations_are_counted_and_steps_are_timed_beside_another_thread():
    of_a_layer = 1024 * 768 * (4 * 768 + 2 * 3072) + 2 * 1024**2 * 768
    assert tower.operations(with_real_tower("smolvlm-256m").architecture.tower, 64) == 2 * 12 * of_a_layer
    other_has_run = threading.Event()
    assert len(tower.times_beside_s(other_has_run.wait, other_has_run.set, 3)) == 3
