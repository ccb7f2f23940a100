"""Packed weights on disk."""

import errno
import os
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from baton.engine import footprint
from baton.engine.cpu import weight_cache
from baton.engine.cpu.packing import Packer
from baton.errors import StartupError
from baton.models.hub import describe
from tests.baton.engine.cpu.test_model import all_logits, make_runner
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.quantized import EXPERTS, save_quantized_model


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(footprint, "_LEAST_SHARED_BYTES", 0)
    return lambda: sorted((tmp_path / "cache" / "baton" / "weights").glob("*.[vp]*"))


@pytest.mark.parametrize(
    "name", ["llama-biases", "deepseek-v3", "qwen3.5", "nemotron-h", "awq", "mxfp4", "mixed", "gptq-shuffled"]
)
def test_a_second_worker_packs_nothing_and_has_the_same_bits(tmp_path, files, monkeypatch, name):
    folder = (
        save_tiny_model(tmp_path, **FAMILIES[name])
        if name in FAMILIES
        else save_quantized_model(tmp_path, name, **EXPERTS)[0]
    )
    model = describe(folder)
    own = make_runner(model, cache_weights=False)
    first = make_runner(model)
    monkeypatch.setattr(Packer, "_pack", Mock(side_effect=AssertionError))
    for runner in (first, make_runner(model)):
        assert runner.fingerprint == own.fingerprint
        np.testing.assert_array_equal(all_logits(runner), all_logits(own))
    (file,) = files()
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:999] + b"?" + data[1000:]]
)
def test_a_damaged_file_is_written_again(tiny, files, damage):
    make_runner(tiny)
    (file,) = files()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    np.testing.assert_array_equal(all_logits(make_runner(tiny)), all_logits(make_runner(tiny, cache_weights=False)))
    assert file.read_bytes() == whole


def test_changed_weights_or_options_have_another_file_and_only_the_last_few_stay(tiny_folder, tmp_path, files):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    tensors = load_file(f"{tiny_folder}/model.safetensors")
    make_runner(describe(str(folder)), quantization="int8")
    for count in (2, 3, 4, 4):
        model = describe(str(folder))
        np.testing.assert_array_equal(
            all_logits(make_runner(model)), all_logits(make_runner(model, cache_weights=False))
        )
        assert len(files()) == count
        tensors["lm_head.weight"][5, 5] += 1
        save_file(tensors, folder / "model.safetensors")


def test_a_full_disk_is_a_warning(tiny, files, monkeypatch, caplog):
    monkeypatch.setattr(
        weight_cache.msgpack, "packb", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    )
    np.testing.assert_array_equal(all_logits(make_runner(tiny)), all_logits(make_runner(tiny, cache_weights=False)))
    assert "No space left" in caplog.text and not files()


def test_an_update_is_not_packed_into_the_cache_folder(tiny, tmp_path, files):
    make_runner(replace(tiny, updates_folder=str(tmp_path / "update")))
    assert (len(list((tmp_path / "update").glob("*.v1"))), files()) == (1, [])


def test_a_checkpoint_that_is_saved_over_meanwhile_is_not_kept(tiny_folder, tmp_path, files, monkeypatch):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    monkeypatch.setattr(weight_cache.PackedFile, "read", lambda _: os.utime(folder / "model.safetensors", (1, 1)))
    with pytest.raises(StartupError, match="changed while"):
        make_runner(describe(str(folder)))
    assert not files()


def test_the_files_of_a_models_ranks_count_as_one_model():
    paths = []
    for model, num_ranks in enumerate([1, 8, 1, 3, 1]):
        of_ranks = [weight_cache.PackedFile(None, num_ranks, rank, model) for rank in range(num_ranks)]
        paths.append([file.path for file in of_ranks])
        for file in of_ranks:
            file.read_or_write(0, lambda _: None)
            os.utime(file.path, (model + 1, model + 1))
    assert [[path.exists() for path in each] for each in paths] == [[False], [True] * 8, [True], [True] * 3, [True]]
