import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import InvalidRequestError
from baton.deploy import broadcast
from baton.deploy.staging import Staging, WeightSet, files_in, overlaid, read_tensors
from baton.errors import TransferError
from baton.models.hub import describe
from baton.models.tensors.checkpoint import all_finite
from baton.transport.tensors import weight_frames
from baton.transport.uploads import named_arrays
from tests.baton.engine.cpu.test_model import make_runner
from tests.support.models import FAMILIES, MIXTURES, load_reference, save_tiny_model
from tests.support.quantized import COMPRESSED_MXFP4, EXPERTS, save_quantized_model, write_v4_float4, write_v4_fp8


def test_a_weight_that_the_workers_dtype_cannot_hold_is_refused(tiny, tiny_folder, tmp_path):
    tensors = load_file(f"{tiny_folder}/model.safetensors")
    tensors["lm_head.weight"][3, 4] = -1e5
    save_file(tensors, path := tmp_path / "new.safetensors")
    Staging(tmp_path / "wide", tiny.architecture).add_checkpoint(path)
    with pytest.raises(InvalidRequestError, match=r"lm_head\.weight has values past 65504"):
        Staging(tmp_path / "narrow", tiny.architecture, largest=65504).add_checkpoint(path)


def staged_fingerprint(model, tensors, folder):
    """The tensors go as a client sends them, and then as the controller passes them on to another node."""

    async def frames(named):
        for name, tensor in named:
            for frame in weight_frames(name, tensor):
                yield frame

    sent = named_arrays(tensors)
    asyncio.run(Staging(folder / "first", model.architecture).add_frames(frames(sent)))
    passed_on = read_tensors(files_in(folder / "first"))
    asyncio.run(Staging(folder / "second", model.architecture).add_frames(frames(passed_on)))
    return make_runner(replace(model, weight_files=files_in(folder / "second"))).fingerprint


@pytest.mark.parametrize("family", [*MIXTURES, "phi3", "gemma3", "deepseek-v4"])
def test_a_trainers_state_dict_is_the_checkpoint_under_other_names(tmp_path, family):
    model = describe(save_tiny_model(tmp_path / "model", dtype=torch.float32, **FAMILIES[family]))
    tensors = load_reference(model.name).state_dict()
    assert staged_fingerprint(model, tensors, tmp_path) == make_runner(model).fingerprint


@pytest.mark.parametrize("form", ["fp8-blocks", "int4", "modelopt-nvfp4", "int8-channels"])
def test_a_quantized_model_takes_updates_in_its_own_format_alone(tmp_path, form):
    folder, twin = save_quantized_model(tmp_path, form)
    model = describe(folder)
    assert staged_fingerprint(model, load_file(model.weight_files[0]), tmp_path) == make_runner(model).fingerprint
    with pytest.raises(InvalidRequestError, match=r"_proj\.weight"):
        Staging(tmp_path / "floats", model.architecture).add_checkpoint(Path(twin))


def test_an_update_may_have_deepseek_v4s_scales_of_one_byte(tmp_path):
    writers = {"experts": write_v4_float4, "self_attn": write_v4_fp8}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    model = describe(save_quantized_model(tmp_path, (writers, settings), **EXPERTS)[0])
    assert staged_fingerprint(model, load_file(model.weight_files[0]), tmp_path) == make_runner(model).fingerprint


@pytest.mark.parametrize(
    ("form", "end", "value"), [("nvfp4", "weight_global_scale", 0), (COMPRESSED_MXFP4, "weight_scale", 255)]
)
def test_an_update_whose_scales_give_no_numbers_is_refused_before_a_worker_reads_it(tmp_path, form, end, value):
    model = describe(save_quantized_model(tmp_path, form)[0])
    name = f"model.layers.0.mlp.up_proj.{end}"
    save_file({name: torch.full_like(load_file(model.weight_files[0])[name], value)}, tmp_path / "update.safetensors")
    staging = Staging(tmp_path / "staged", model.architecture, is_partial=True)
    with pytest.raises(InvalidRequestError, match=f"{end} has a scale of {value}"):
        staging.add_checkpoint(tmp_path / "update.safetensors")


def test_an_update_is_judged_as_a_checkpoint_is_when_it_loads(tmp_path):
    folder, _ = save_quantized_model(tmp_path, "gptq")
    model = describe(folder).architecture
    tensors = load_file(f"{folder}/model.safetensors")
    module = "model.layers.0.self_attn.o_proj"
    cases = [("bias", torch.zeros(96).half(), None), ("bias", torch.ones(96).half(), "no tensor")]
    for index, (end, tensor, named) in enumerate([*cases, ("g_idx", tensors[f"{module}.g_idx"].flip(0), "desc_act")]):
        save_file(tensors | {f"{module}.{end}": tensor}, tmp_path / "update.safetensors")
        with pytest.raises(InvalidRequestError, match=named) if named else nullcontext():
            Staging(tmp_path / str(index), model).add_checkpoint(tmp_path / "update.safetensors")


def test_a_partial_update_keeps_only_the_folders_that_still_give_a_tensor(tiny, tiny_folder, tmp_path):
    tensors = load_file(f"{tiny_folder}/model.safetensors")
    first, second, *rest = tensors
    weights = WeightSet()
    for key, names, kept in [("a", [first], "a"), ("b", [second], "ab"), ("c", [first], "bc"), ("d", rest, "bcd")]:
        assert weights.has_first_files
        (tmp_path / key).mkdir()
        save_file({f"_orig_mod.{name}": tensors[name] for name in names}, tmp_path / key / "0.safetensors")
        weights = overlaid(weights, "version", key, tmp_path, tiny.architecture)
        assert weights.keys == tuple(kept)
    assert not weights.has_first_files


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_finite_values_are_told_from_the_others_by_their_bits(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    assert all_finite(np.array([0, -0.0, largest, -largest], dtype))
    assert not any(all_finite(np.array([1, bad, -1], dtype)) for bad in (np.inf, -np.inf, np.nan, -np.nan))


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_broadcast_brings_each_receiver_the_files_or_an_error(tiny_folder, tmp_path, monkeypatch, is_damaged):
    monkeypatch.setattr(broadcast, "_PART_BYTES", 100_000)
    folder = Path(shutil.copytree(tiny_folder, tmp_path / "sent"))
    whole = (folder / "model.safetensors").read_bytes()
    announced, listener = broadcast.announce(folder, "127.0.0.1", 2)
    if is_damaged:
        (folder / "model.safetensors").write_bytes(whole[::-1])
    for rank in "12":
        (tmp_path / rank).mkdir()
    with ThreadPoolExecutor(2) as pool:
        ends = [pool.submit(broadcast.receive, announced, rank, "127.0.0.1", tmp_path / str(rank)) for rank in (1, 2)]
        broadcast.send(announced, listener, folder)
    if is_damaged:
        assert all("damaged" in str(each.exception()) for each in ends)
    else:
        assert [each.result() for each in ends] == [None] * 2
        assert all((tmp_path / rank / "model.safetensors").read_bytes() == whole for rank in "12")


def test_a_broadcast_gives_up_on_a_receiver_that_stops_halfway(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(broadcast, "_PATIENCE", timedelta(seconds=2))
    announced, listener = broadcast.announce(Path(tiny_folder), "127.0.0.1", 1)
    has_ended = threading.Event()

    def join_and_hang():
        with broadcast._joined(announced, 1, "127.0.0.1"):
            has_ended.wait()
            raise InterruptedError

    with ThreadPoolExecutor(1) as pool:
        pool.submit(join_and_hang)
        with pytest.raises(TransferError, match="the broadcast failed"):
            broadcast.send(announced, listener, Path(tiny_folder))
        has_ended.set()
