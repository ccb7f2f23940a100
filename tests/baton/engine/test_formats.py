"""Checkpoints that mix formats, and those that a format's own library has written, against their float32 twins."""

import json
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config import EngineConfig
from baton.engine.cpu.packing import Packer
from baton.errors import StartupError, UnsupportedError
from baton.models.architecture import Linear, parts_of
from baton.models.formats.encodings import Encoding, Float8, Mxfp4Rows, Nvfp4
from baton.models.formats.matrix import Matrix
from baton.models.formats.quantization import Quantization
from baton.models.hub import describe
from baton.models.tensors.sharding import whole_bytes
from baton.models.tensors.weights import Weights
from tests.baton.engine.cpu.test_degrees import QUANTIZED_SIZES, TOKENS, check_layouts
from tests.support import quantized
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model
from tests.support.quantized import COMPRESSED_MXFP4, EXPERTS, FORMATS, mixed_groups, modelopt, save_quantized_model
from tests.support.runners import all_logits, relative_error, torch_runner
from tests.support.writers import written_by

FP8, NVFP4 = quantized.write_modelopt_fp8, quantized.write_modelopt_nvfp4
V4 = FAMILIES["deepseek-v4"] | {"hidden_size": 160, "intermediate_size": 64, "q_lora_rank": 32, "o_lora_rank": 64}
V4 |= {"head_dim": 32, "partial_rotary_factor": 0.25}
V4_FP8 = r"attn\.(wq_a|wq_b|wkv|wo_a|wo_b)$|indexer\.wq_b|shared_experts"  # as in DeepSeek's checkpoints
V4_SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}


def check(folder, twin, layouts=((2, 1),)):
    """Both runners equal the twin, every layout has the same bits, and the config alone tells each module's format."""
    model = describe(folder)
    from_config = describe(folder, with_weights=False)
    assert encodings_of(from_config) == encodings_of(model)
    expected = reference_logits(load_reference(twin), TOKENS)
    assert relative_error(check_layouts(model, layouts, kv_dtype="float32")[:40], expected[5:]) < 1e-4
    with torch_runner(model, kv_dtype="float32") as runner:
        assert relative_error(all_logits(runner, TOKENS), expected) < 1e-4
    return model


def encodings_of(model):
    return {linear.module: linear.encoding for linear in parts_of(model.architecture, Linear)}


def kinds_of(model):
    return {type(encoding) for encoding in encodings_of(model).values()} - {Encoding}


def change_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_modelopt_names_each_modules_format_and_all_experts_of_a_layer_at_once(tmp_path):
    layers = {f"model.layers.{layer}.self_attn.{name}_proj": "FP8" for layer in (0, 1) for name in "qkvo"}
    layers |= {"model.layers.1.mlp.experts": "W4A16_NVFP4", "lm_head": "NVFP4"}
    named = {module: {"quant_algo": algorithm} for module, algorithm in layers.items()}
    writers = {"self_attn": FP8, r"layers\.1\.mlp\.experts|lm_head": NVFP4}
    form = modelopt(writers, "MIXED_PRECISION", quantized_layers=named, exclude_modules=["mtp*"])
    model = check(*save_quantized_model(tmp_path, form, spared=(), **EXPERTS))
    assert kinds_of(model) == {Float8, Nvfp4}
    assert isinstance(model.architecture.head.encoding, Nvfp4)


def test_modelopts_patterns_are_spelled_as_the_checkpoints_tensors_are(tmp_path):
    """Mixtral's `block_sparse_moe` has another name in the model. The first pattern does not match layer 1."""
    excluded = ["lm_head", "model.layers.0.block_sparse_moe*", "*.self_attn.o_proj"]
    form = modelopt({r"[qkv]_proj|1\.block_sparse_moe": NVFP4}, "NVFP4", exclude_modules=excluded)
    folder, _ = save_quantized_model(tmp_path, form, **FAMILIES["mixtral"] | quantized.SIZES)
    assert encodings_of(describe(folder, with_weights=False)) == encodings_of(describe(folder))


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_modelopts_tensors_tell_each_modules_format_if_the_config_names_only_one(tmp_path, algorithm):
    form = modelopt({"[qk]_proj|up_proj": FP8, "": NVFP4}, algorithm)
    folder, twin = save_quantized_model(tmp_path, form)
    assert kinds_of(describe(folder)) == {Float8, Nvfp4}
    check_matrices(folder, twin)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "modelopt", "quant_algo": "nvfp4", "kv_cache_scheme": {"type": "float", "num_bits": 8}},
        {"producer": {"name": "modelopt"}, "quant_algo": "NVFP4", "kv_cache_scheme": "FP8"},
        {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"},
        {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}},
    ],
)
def test_modelopts_other_spellings_in_a_config(settings):
    assert isinstance(Quantization.of(settings).encoding, Nvfp4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_algo": "NVFP4", "kv_cache_scheme": "NVFP4"}, "kv_cache_scheme"),
        ({"quant_algo": "NVFP4", "kv_cache_scheme": {"type": "float", "num_bits": 4}}, "kv_cache_scheme"),
        ({"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 4}}}}, "quant_algo"),
    ],
)
def test_a_config_of_modelopt_with_another_kv_or_without_an_algorithm_is_refused(settings, named):
    with pytest.raises(UnsupportedError, match=named):
        Quantization.of({"quant_method": "modelopt", **settings})


@pytest.mark.parametrize("end", ["pre_quant_scale", "svdquant_lora_a", "k_bias"])
def test_modelopts_tensors_that_would_change_the_answer_are_not_skipped(tmp_path, end):
    def write(weight):
        stored, widened = NVFP4(weight)
        return stored | {end: torch.ones(weight.shape[1])}, widened

    folder, _ = save_quantized_model(tmp_path, modelopt({"k_proj": write}, "NVFP4"))
    with pytest.raises(StartupError, match=rf"k_proj\.{end}"):
        describe(folder, reads_kv_scales=False)


def test_nvfp4s_scales_may_be_zero_or_subnormal(tmp_path):
    def write(weight):
        stored, _ = NVFP4(weight)
        scale_bytes = torch.randint(8, stored["weight_scale"].shape, generator=torch.Generator().manual_seed(0))
        of_tensor = weight.float().abs().max() * 16
        scales = scale_bytes * 2.0**-9 * of_tensor  # FP8's bytes 0 to 7 count in steps of that size
        pairs, widened = quantized.round_to_float4(weight, scales)
        in_fp8 = scale_bytes.to(torch.uint8).view(torch.float8_e4m3fn)
        return {"weight": pairs, "weight_scale": in_fp8, "weight_scale_2": of_tensor}, widened

    check(*save_quantized_model(tmp_path, modelopt(write, "NVFP4")), layouts=[])


def test_experts_of_one_layer_that_differ_are_refused_from_the_config_alone(tmp_path):
    form = modelopt(NVFP4, "NVFP4", exclude_modules=["lm_head", "model.layers.1.mlp.experts.3.*"])
    folder, _ = save_quantized_model(tmp_path, form, **EXPERTS)
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.experts\.\*.*one for each expert"):
        describe(folder, with_weights=False)


def test_compressed_tensors_gives_each_config_group_its_modules(tmp_path):
    form = mixed_groups(down_proj="int8-groups", self_attn="int8-channels", others="nvfp4")
    assert len(set(encodings_of(check(*save_quantized_model(tmp_path, form))).values())) == 4


def test_modules_that_share_a_matmul_keep_their_own_formats(tmp_path, monkeypatch):
    folder, twin = save_quantized_model(tmp_path, "mixed", **EXPERTS | QUANTIZED_SIZES)
    monkeypatch.setattr(Matrix, "widened", Mock(side_effect=AssertionError))
    check(folder, twin, layouts=[(2, 1), (8, 1)])


def test_each_expert_and_each_module_may_shuffle_its_groups_in_its_own_way(tmp_path):
    patterns = [r"experts\.1\.", r"experts\.4\.", "v_proj", ""]
    writers = {pattern: partial(quantized.write_shuffled_gptq, seed=seed) for seed, pattern in enumerate(patterns)}
    check(*save_quantized_model(tmp_path, (writers, FORMATS["gptq-shuffled"][1]), **EXPERTS))


def test_compressed_tensors_groups_in_the_order_of_activations(tmp_path):
    """The library no longer writes `actorder: group`. It packs the weights, whose columns then move with their ids."""
    write, settings = FORMATS["int4-asymmetric"]

    def write_shuffled(weight):
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        stored, widened = write(weight[:, order])
        places = order.argsort()
        packed = pack_to_int32(unpack_from_int32(stored["weight_packed"], 4, weight.shape)[:, places], 4)
        return stored | {"weight_packed": packed, "weight_g_idx": (places // 32).int()}, widened[:, places]

    group = settings["config_groups"]["group_0"]
    groups = {"group_0": group | {"weights": group["weights"] | {"actorder": "group"}}}
    folder, twin = save_quantized_model(tmp_path, (write_shuffled, settings | {"config_groups": groups}))
    assert check_matrices(folder, twin).group_ids is not None


def test_compressed_tensors_mxfp4(tmp_path):
    assert check_matrices(*save_quantized_model(tmp_path, COMPRESSED_MXFP4)).values.dtype.name == "float4_e2m1fn"


def check_matrices(folder, twin):
    """Compare some rows and columns of each matrix, which needs no kernel. Return the last that is quantized."""
    weights = Weights(describe(folder))
    expected = load_file(Path(twin, "model.safetensors"))
    part = slice(3, 40), slice(24, 90)
    for linear in parts_of(weights.model.architecture.branches, Linear):
        matrix = weights.matrix(linear, *part)
        np.testing.assert_array_equal(matrix.widened().values, expected[f"{linear.module}.weight"][part])
    return matrix


@pytest.mark.parametrize(
    ("experts", "kind"),
    [
        (quantized.write_v4_float4, Mxfp4Rows),
        (NVFP4, Nvfp4),
        pytest.param(quantized.write_v4_fp8, Float8, marks=pytest.mark.acceptance),
    ],
    ids=["deepseek", "nvidia", "sglang"],
)
def test_deepseek_v4_as_it_is_published(tmp_path, experts, kind):
    settings = dict(V4_SETTINGS)
    if kind is Nvfp4:
        settings |= {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4"} for layer in range(3)},
            "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"],
        }
    writers = {V4_FP8: quantized.write_v4_fp8, r"\.experts\.": experts}
    folder, twin = save_quantized_model(tmp_path, (writers, settings), **V4)
    if kind is not Float8:
        change_config(folder, expert_dtype="fp4")
    assert load_file(Path(folder, "model.safetensors"))["model.layers.1.attn.wo_a.scale"].dtype == torch.float8_e8m0fnu
    assert kinds_of(check(folder, twin, layouts=[(2, 2)])) == {Float8, kind}


@pytest.mark.parametrize("form", ["modelopt-nvfp4", "int8-groups", "gptq-shuffled"])
def test_a_cpu_holds_the_stored_size_and_the_estimate_knows_it(tmp_path, form):
    model = describe(save_quantized_model(tmp_path, form, hidden_size=192, intermediate_size=256)[0])
    up = model.architecture.branches[1].body.up
    stored = sum(each.nbytes for name, each in load_file(model.weight_files[0]).items() if name.startswith(up.module))
    packer = Packer(EngineConfig(compute_dtype="int8"), model.architecture)
    held = packer.pack([Weights(model).matrix(up)], np.arange(up.features), np.arange(up.depth)).packed.data.nbytes
    assert held == pytest.approx(stored, rel=0.06)  # the rest is a scale or a zero for each of these short rows
    assert whole_bytes(up, 2) == pytest.approx(held, rel=0.03)


def as_nan_exponents(scales):
    return torch.full(scales.shape, 255, dtype=torch.uint8).view(scales.dtype)


@pytest.mark.parametrize(
    ("form", "end", "spoil", "named"),
    [
        ("modelopt-nvfp4", "weight_scale", lambda each: (each.float() * np.nan).to(each.dtype), "not numbers"),
        ("modelopt-nvfp4", "weight_scale_2", lambda each: each * np.inf, "weight_scale_2 of inf"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "weight_global_scale of 0"),
        ("gptq-shuffled", "g_idx", lambda each: each + 1, "32 columns into each group"),
        ("nvfp4", "weight_global_scale", None, "no tensor .*weight_global_scale"),
        ("modelopt-nvfp4", "weight_scale_2", None, "down_proj.weight.* not float8"),  # its other names are FP8's
        ((quantized.write_v4_fp8, V4_SETTINGS), "scale", as_nan_exponents, "not numbers"),
        (COMPRESSED_MXFP4, "weight_scale", as_nan_exponents, "not numbers"),
    ],
)
def test_scales_and_groups_that_would_give_nonsense_are_refused(tmp_path, form, end, spoil, named):
    folder, _ = save_quantized_model(tmp_path, form)
    file = Path(folder, "model.safetensors")
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    name = f"model.layers.1.mlp.down_proj.{end}"
    good = tensors.pop(name)
    save_file(tensors | ({name: spoil(good)} if spoil else {}), file)
    with pytest.raises(StartupError, match=named):
        model = describe(folder)
        Weights(model).matrix(model.architecture.branches[3].body.down)


@pytest.mark.parametrize("form", ["modelopt-nvfp4", "int8-channels", "gptq-shuffled"])
def test_random_weights_come_in_these_formats_too(tmp_path, form):
    model = describe(save_quantized_model(tmp_path, form)[0], with_weights=False)
    with torch_runner(model) as runner:
        logits = all_logits(runner, TOKENS[:4])
    assert model.architecture.is_quantized and np.isfinite(logits).all() and logits.std() > 0.1


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("recipe", "names"),
    [
        ("modelopt:FP8", {"Float8"}),
        ("modelopt:NVFP4", {"Nvfp4"}),
        ("modelopt:W4A16_NVFP4", {"Nvfp4"}),
        ("modelopt:MIXED_PRECISION", {"Float8", "Nvfp4"}),
        ("gptqmodel:symmetric", {"Gptq"}),
        ("gptqmodel:asymmetric", {"Gptq"}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_the_library_itself_writes(tmp_path, tmp_path_factory, recipe, names):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_attention_heads": 8}
    folder, twin = written_by(recipe, save_tiny_model(tmp_path / "floats", **sizes), tmp_path_factory)
    model = check(folder, twin, layouts=[(2, 1), (8, 1)])
    assert {kind.__name__ for kind in kinds_of(model)} == names
    attention = model.architecture.mixers[0]
    if recipe.startswith("gptqmodel"):
        assert (np.diff(Weights(model).matrix(attention.out).group_ids) < 0).any()
        return
    if "MIXED" in recipe:
        assert (Weights(model).kv_scales(attention.kv_scales) > 0).all()
    Path(folder, "hf_quant_config.json").unlink()  # the config says the same
    assert describe(folder).architecture == model.architecture
