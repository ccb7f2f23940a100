"""The 89 real configs in NVIDIA's `aiconfigurator-core`, against `baton inspect` and against transformers' models."""

import shutil
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from baton.config import EngineConfig
from baton.deploy.inspection.report import inspect_model
from baton.engine.footprint import sized_for_pool
from baton.models import configs, families, hub
from baton.models.architecture import Linear, changed
from baton.models.caches import caches_of
from baton.models.formats.encodings import Encoding
from baton.models.images.vision import with_tower
from baton.models.tensors.inventory import Inventory
from tests.support.packages import overlay

pytestmark = pytest.mark.acceptance

REFUSED = {  # each with the `model_type` that no family has
    "MiniMaxAI--MiniMax-M3": "minimax_m3",
    "nvidia--MiniMax-M3-NVFP4": "minimax_m3_vl",
    "meta-llama--Llama-4-Maverick-17B-128E-Instruct": "llama4",
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": "llama4",
    "moonshotai--Kimi-K3": "kimi_k3",
    "nvidia--Llama-3_3-Nemotron-Super-49B-v1": "nemotron-nas",
    "stepfun-ai--Step-3.7-Flash": "step3p7",
    "stepfun-ai--Step-3.7-Flash-FP8": "step3p7",
}
NOT_IN_TRANSFORMERS = {"XiaomiMiMo--MiMo-7B-Base"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A folder for each model, with its config files under their usual names."""
    package = tmp_path_factory.mktemp("package")
    overlay(package, "--no-deps", "aiconfigurator-core==0.12.0")
    models = tmp_path_factory.mktemp("models")
    for file in (package / "aiconfigurator_core" / "model_configs").glob("*.json"):
        end = next(end for end in (configs.MODELOPT_FILE, "config.json") if file.name.endswith(end))
        folder = models / file.name.removesuffix(f"_{end}")
        folder.mkdir(exist_ok=True)
        shutil.copy(file, folder / end)
    found = {folder.name: folder for folder in sorted(models.iterdir())}
    assert len(found) == 89
    return found


def test_all_but_the_listed_ones_are_served(folders):
    reports = {name: inspect_model(str(folder), None, EngineConfig()) for name, folder in folders.items()}
    assert {name for name, report in reports.items() if not report.is_served} == REFUSED.keys()
    for name, model_type in REFUSED.items():
        assert f"model_type to {model_type!r}" in reports[name].lines[1]


def on_the_meta_device(folder):
    """Transformers' own model, in floats, from the class that config.json names."""
    config = configs.read_config(folder)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        return next(each[type(config)] for each in classes if type(config) in each)(config)


def differences(inventory, tensors):
    """List the tensors that Baton does not expect, those of another shape, and those that it expects in vain."""
    found = set()
    faults = []
    for name, tensor in tensors.items():
        if stored := inventory.find(name, tuple(tensor.shape)):
            found |= {piece.name for piece in stored.pieces}
            if not stored.spec.fits(tuple(tensor.shape)):
                faults.append(f"{name} has shape {tuple(tensor.shape)}, not {stored.spec.shape}")
        elif not inventory.is_unused(name):
            faults.append(f"{name} is not expected")
    return faults + [f"{name} is missing" for name in sorted(inventory.required - found)]


def test_the_tensors_are_those_of_transformers_in_memory_and_as_it_saves_them(folders):
    faults = {}
    compared = set()  # quantized variants repeat their original
    for name in sorted(folders.keys() - REFUSED.keys() - NOT_IN_TRANSFORMERS):
        ours = changed(with_any_tower(folders[name]), Linear, in_floats)
        if ours in compared:
            continue
        compared.add(ours)
        theirs = on_the_meta_device(folders[name])
        inventory = Inventory(ours)
        tensors = theirs.state_dict()
        if found := differences(inventory, tensors) + differences(inventory, revert_weight_conversion(theirs, tensors)):
            faults[name] = found[:3]
    assert not faults
    assert len(compared) > 40
    assert sum(bool(each.tower) for each in compared) > 10


@pytest.mark.parametrize("max_num_tokens", [None, 1])
def test_gemmas_largest_tile_fits_every_pool_that_holds_its_prompt(folders, max_num_tokens):
    """Gemma 4's processor gives an image at most 1,120 tokens, and Gemma 3's gives it 256."""
    models = [with_any_tower(folder) for name, folder in folders.items() if "gemma" in name.lower()]
    models = [model for model in models if model.tower and model.sees_whole_tiles]
    assert models
    for model, affordable_blocks in product(models, [72, 100, 1000, 5000, 20_000, 10**6]):
        config = EngineConfig(device="cpu", max_num_tokens=max_num_tokens)
        config = sized_for_pool(config, model, affordable_blocks, has_draft=False)
        for cache in caches_of(model, config):
            assert cache.policy.peak_blocks_in_chunks(config.max_model_len, 1120) <= cache.num_blocks


def with_any_tower(folder):
    """The package has no files of image processors, without which a start would leave the tower out."""
    model = hub.configured_architecture(folder)
    config = configs.read_config(folder)
    has_tower = config.model_type in getattr(families.by_model_type()[config.model_type], "IMAGE_PROCESSORS", ())
    return with_tower(config, model) if has_tower else model


def in_floats(linear):
    return replace(linear, encoding=Encoding())
