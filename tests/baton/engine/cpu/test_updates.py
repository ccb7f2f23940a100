"""The workers of a machine pack an update once, over an earlier one that none of them maps."""

import errno
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file, save_file

from baton.engine import footprint
from baton.engine.cpu import memory, weight_cache
from baton.engine.cpu.packing import Packer
from baton.engine.runner import Chunk
from baton.models.hub import describe
from baton.storage import pool
from tests.baton.engine.cpu.test_model import all_logits, make_runner
from tests.support.adapters import adapted_model, stored
from tests.support.models import save_tiny_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(footprint, "_LEAST_SHARED_BYTES", 0)
    return tmp_path / "packed"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return [describe(save_tiny_model(tmp_path_factory.mktemp("update"), seed)) for seed in range(1, 6)]


@pytest.fixture
def updates(checkpoints, folder):
    return [replace(each, updates_folder=str(folder)) for each in checkpoints]


@pytest.fixture
def packs(monkeypatch):
    """Count the matrices that are packed."""
    counter = Mock(wraps=Packer._pack)
    monkeypatch.setattr(Packer, "_pack", lambda *arguments: counter(*arguments))
    return counter


def answer(runner):
    return runner.fingerprint, all_logits(runner, list(range(5, 25))).tobytes()


def fresh(model, **settings):
    return answer(make_runner(model, cache_weights=False, **settings))


def files_in(folder):
    return [path for path in folder.iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize(("degree", "compute_dtype"), [(1, "bfloat16"), (2, "float32")])
def test_two_workers_pack_each_update_once_into_the_same_two_files(
    tiny, updates, folder, packs, monkeypatch, degree, compute_dtype
):
    monkeypatch.setattr(pool, "_create", created := Mock(wraps=pool._create))
    workers = [make_runner(tiny, degree=degree, compute_dtype=compute_dtype) for _ in range(2)]
    num_matrices = packs.call_count
    for model in updates:
        expected = fresh(model, compute_dtype=compute_dtype)
        before = answer(workers[0])
        packs.reset_mock()
        with ThreadPoolExecutor(2) as threads:
            commits = list(threads.map(lambda each, model=model: each.stage_weights(model), workers))
        assert packs.call_count == num_matrices > 0
        for worker in workers:
            assert answer(worker) == before
            commits.pop(0)()
            assert answer(worker) == expected
    assert created.call_count == len(files_in(folder)) == 2 * degree
    assert len(list(folder.glob("*.lock"))) <= degree
    packs.reset_mock()
    assert answer(make_runner(model, degree=degree, compute_dtype=compute_dtype)) == expected
    assert packs.call_count == 0, "a worker that starts later maps them too"
    for worker in workers:
        worker.close()


def test_weights_that_a_worker_still_serves_or_has_staged_are_not_overwritten(updates, folder):
    behind, ahead = make_runner(updates[0]), make_runner(updates[0])
    staged = behind.stage_weights(updates[1])
    for model in updates[1:]:
        ahead.stage_weights(model)()
    assert len(files_in(folder)) == 4
    assert answer(behind) == fresh(updates[0])
    staged()
    assert answer(behind) == fresh(updates[1])
    ahead.stage_weights(updates[2])()  # a rollback, to weights that have been overwritten
    assert answer(ahead) == fresh(updates[2])


def test_a_partial_update_packs_only_its_parts_and_keeps_the_file_of_the_others(updates, tmp_path, packs):
    model = updates[0]
    workers = [make_runner(model) for _ in range(2)]
    for index, other in enumerate(updates[1:]):
        some = {name: each for name, each in load_file(other.weight_files[0]).items() if "layers.1.mlp" in name}
        save_file(some, file := tmp_path / f"{index}.safetensors")
        model = replace(model, weight_files=(updates[0].weight_files[0], str(file)))
        packs.reset_mock()
        for worker in workers:
            worker.stage_weights(model)()
        assert packs.call_count == 2
        assert [answer(each) for each in workers] == [fresh(model)] * 2
    assert answer(make_runner(model)) == fresh(model), "a new worker must not take the parts for the whole"


_DIE_WHILE_PACKING = """
import os, pickle, signal, sys
from baton.engine import footprint
from baton.engine.cpu.runner import CpuRunner, Cores, Weights
from baton.engine.cpu.weight_cache import Writer

footprint._LEAST_SHARED_BYTES = 0
Writer.finish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
model, config, caches = pickle.load(sys.stdin.buffer)
CpuRunner(Weights(model), config, Cores(1), caches)
"""


@pytest.mark.slow
def test_the_next_worker_packs_over_what_a_killed_one_has_left(tiny, updates, folder):
    worker = make_runner(tiny)
    given = pickle.dumps((updates[0], worker._config, worker.caches))
    assert subprocess.run([sys.executable, "-c", _DIE_WHILE_PACKING], input=given).returncode == -signal.SIGKILL
    assert [path.suffix for path in files_in(folder)] == [".part"]
    worker.stage_weights(updates[0])()
    assert answer(worker) == fresh(updates[0])
    assert [path.suffix for path in files_in(folder)] == [".v1"]


def test_a_worker_whose_disk_fills_up_packs_its_own_copy(tiny, updates, folder, monkeypatch, caplog):
    worker = make_runner(tiny)
    monkeypatch.setattr(weight_cache.Writer, "_write", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    worker.stage_weights(updates[0])()
    assert answer(worker) == fresh(updates[0])
    assert "No space left" in caplog.text and not files_in(folder)


def test_an_adapter_takes_the_memory_of_one_that_was_dropped(tiny, tmp_path, monkeypatch):
    worker = make_runner(tiny, enable_lora=True)
    monkeypatch.setattr(memory, "allocate", allocate := Mock(wraps=memory.allocate))
    digests = []
    for seed in range(4):
        adapted_model(tiny.name, seed).save_pretrained(tmp_path / str(seed))
        digest, files = stored(tiny, tmp_path / str(seed), tmp_path)
        worker.stage_adapter(digest, files)()
        if digests:
            worker.drop_adapter(digests[-1])
        digests.append(digest)
    assert allocate.call_count == 2
    chunk = Chunk(list(range(5, 25)), 0, [[0, 1]], 20, adapter=digest)
    before = worker.to_host(worker.forward([chunk]))
    worker.stage_adapter(*stored(tiny, tmp_path / "0", tmp_path))()
    assert allocate.call_count == 2
    assert worker.to_host(worker.forward([chunk])).tobytes() == before.tobytes()


def test_no_other_writer_takes_a_file_before_its_own_has_mapped_it(updates, folder, monkeypatch, caplog):
    read = weight_cache.PackedFile.read

    def after_a_rival(file):
        pool.remove_unused(folder)
        return read(file)

    monkeypatch.setattr(weight_cache.PackedFile, "read", after_a_rival)
    worker = make_runner(updates[0])
    assert len(files_in(folder)) == 1 and "has its own" not in caplog.text
    assert answer(worker) == fresh(updates[0])
