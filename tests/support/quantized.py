"""Quantized checkpoints, each beside a float32 one with the weights that it stands for.

compressed-tensors and transformers write their own formats. AWQ, GPTQ, and the formats of ModelOpt and DeepSeek V4 are
packed here, a code at a time.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import FAMILIES, save_tiny_model

SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}
EXPERTS = {"family": "qwen3_moe", "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
SPARED = ("lm_head", "embed_tokens", "mlp.gate", "moe.gate")


def compressed_tensors(layout, **weights):
    def write(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        arguments = QuantizationArgs(**weights)
        features, depth = weight.shape
        blocks = {"group": (1, arguments.group_size), "channel": (1, depth), "tensor": (features, depth)}
        block = blocks.get(weights["strategy"], arguments.block_structure)
        highest, lowest = (torch.max_pool2d(each[None].float(), block, ceil_mode=True)[0] for each in (weight, -weight))
        scale, zero = calculate_qparams(-lowest, highest, arguments)
        if weights["strategy"] == "tensor":
            scale, zero = scale.flatten(), zero.flatten()
        compressor = BaseCompressor.get_value_from_registry(layout)
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        state = {"weight": weight, "weight_scale": scale.to(weight.dtype), "weight_zero_point": zero}
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)[
            "weight"
        ]

    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"format": layout, "config_groups": groups, "ignore": ["lm_head"], "quantization_status": "compressed"}
    return write, {"quant_method": "compressed-tensors", **settings}


def compressed_float4(layout, **weights):
    """The library's own decompressor would round the weights to bfloat16."""

    def write(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        is_nvfp4 = layout.startswith("nvfp4")
        arguments = QuantizationArgs(**weights, scale_dtype=torch.float8_e4m3fn if is_nvfp4 else torch.uint8)
        groups = weight.float().view(len(weight), -1, arguments.group_size)
        of_tensor = generate_gparam(groups.min(), groups.max()) if is_nvfp4 else None
        scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), arguments, of_tensor)
        state = {"weight": weight.float(), "weight_scale": scale}
        if is_nvfp4:
            state |= {"weight_global_scale": of_tensor, "input_global_scale": torch.ones(1)}
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        stored = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
        values = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, dtype=torch.float32)
        return stored, dequantize(values, scale.float(), args=arguments, global_scale=of_tensor, dtype=torch.float32)

    weights |= {"type": "float", "num_bits": 4}
    return write, compressed_tensors(layout, **weights)[1]


def round_to_float4(weight, scales):
    """Bytes [features, depth / 2] with the first code in the low bits, and the weights that they give."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    scales = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight.float() / scales)[..., None] - values).abs().argmin(-1)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8), values[codes] * scales


def write_modelopt_nvfp4(weight):
    peaks = weight.float().view(len(weight), -1, 16).abs().amax(2)
    of_tensor = peaks.max() / (6 * 448)
    scales = (peaks / 6 / of_tensor).to(torch.float8_e4m3fn)
    pairs, widened = round_to_float4(weight, scales.float() * of_tensor)
    return {
        "weight": pairs,
        "weight_scale": scales,
        "weight_scale_2": of_tensor,
        "input_scale": torch.ones(()),
    }, widened


def write_modelopt_fp8(weight):
    scale = weight.float().abs().max() / 448
    values = (weight.float() / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.ones(())}, values.float() * scale


def write_v4_float4(weight):
    scales = (weight.float().view(len(weight), -1, 32).abs().amax(2) / 6).log2().ceil().exp2()
    pairs, widened = round_to_float4(weight, scales)
    return {"weight": pairs.view(torch.int8), "scale": scales.to(torch.float8_e8m0fnu)}, widened


def write_v4_fp8(weight):
    peaks = torch.max_pool2d(weight[None].float().abs(), 128, ceil_mode=True)[0]
    scales = (peaks / 448).log2().ceil().exp2()
    of_each = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    values = (weight.float() / of_each).to(torch.float8_e4m3fn)
    return {"weight": values, "scale": scales.to(torch.float8_e8m0fnu)}, values.float() * of_each


def modelopt(write, algorithm, **settings):
    """Its settings go into a file of their own."""
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]} | settings
    return write, {"producer": {"name": "modelopt"}, "quantization": settings}


def fp8_blocks(block):
    def write(weight):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
        stored = {name[2:]: each for name, each in Fp8Quantize(quantizer).convert({"m.weight": [weight]}).items()}
        return stored, stored["weight"].float() * torch.kron(stored["weight_scale_inv"], torch.ones(block))

    return write, {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}


def round_to_codes(weight, group_size):
    """Codes [features, depth], scales and zeros [features, groups], and the weights that they give."""
    groups = weight.float().view(len(weight), -1, group_size)
    lowest = groups.amin(2, keepdim=True).clamp(max=0)
    scales = ((groups.amax(2, keepdim=True) - lowest) / 15).half()
    zeros = (-lowest / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    return codes.flatten(1).int(), scales[..., 0], zeros[..., 0].int(), ((codes - zeros) * scales).flatten(1)


def _words(codes, order=range(8)):
    """Each eight codes of a row in an int32, from its lowest bits up."""
    return sum(codes[:, column::8] << 4 * place for place, column in enumerate(order))


def write_awq(weight, group_size):
    codes, scales, zeros, widened = round_to_codes(weight, group_size)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(codes.T, order), "scales": scales.T, "qzeros": _words(zeros.T, order)}, widened


def write_gptq(weight, group_size, zero_offset):
    codes, scales, zeros, widened = round_to_codes(weight, group_size)
    stored = {"qweight": _words(codes).T, "scales": scales.T, "qzeros": _words((zeros.T - zero_offset) % 16)}
    return stored | {"g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // group_size}, widened


def write_shuffled_gptq(weight, seed=0):
    """As with `desc_act`, the columns are grouped in another order than that in which they are stored."""
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
    codes, scales, zeros, widened = round_to_codes(weight[:, order], 32)
    places = order.argsort()
    stored = {"qweight": _words(codes[:, places]).T, "scales": scales.T, "qzeros": _words((zeros.T - 1) % 16)}
    return stored | {"g_idx": (places // 32).int()}, widened[:, places]


def _gptq(version, zero_offset):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "checkpoint_format": version}
    return partial(write_gptq, group_size=32, zero_offset=zero_offset), settings


_FP8 = partial(compressed_tensors, "float-quantized", type="float", num_bits=8)
FOUR_BITS = partial(compressed_tensors, "pack-quantized", type="int", num_bits=4)
COMPRESSED_MXFP4 = compressed_float4("mxfp4-pack-quantized", strategy="group", group_size=32)
FORMATS = {
    "fp8-blocks": fp8_blocks((16, 32)),
    "fp8-cut-blocks": _FP8(strategy="block", block_structure=[128, 128]),
    "fp8-channels": _FP8(strategy="channel"),
    "fp8-tensor": _FP8(strategy="tensor"),
    "int4": FOUR_BITS(strategy="group", group_size=32),
    "int4-asymmetric": FOUR_BITS(strategy="group", group_size=32, symmetric=False),
    "int4-channels": FOUR_BITS(strategy="channel"),
    "awq": (partial(write_awq, group_size=32), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "gptq": _gptq("gptq", 1),
    "gptq-v2": _gptq("gptq_v2", 0),
    "gptq-shuffled": (write_shuffled_gptq, _gptq("gptq", 1)[1] | {"desc_act": True}),
    "int8-channels": compressed_tensors("int-quantized", type="int", num_bits=8, strategy="channel"),
    "int8-groups": compressed_tensors("pack-quantized", type="int", num_bits=8, strategy="group", group_size=32),
    "nvfp4": compressed_float4("nvfp4-pack-quantized", strategy="tensor_group", group_size=16),
    "modelopt-nvfp4": modelopt(write_modelopt_nvfp4, "NVFP4", group_size=16),
    "modelopt-fp8": modelopt(write_modelopt_fp8, "FP8"),
}
FORMATS["fbgemm"] = FORMATS["fp8-channels"][0], {"quant_method": "fbgemm_fp8"}  # the same tensors


def mixed_groups(**forms):
    """One compressed-tensors checkpoint of several forms, by the parts of names that they are for."""
    groups = {}
    for part, form in forms.items():
        settings = FORMATS[form][1]
        targets = ["Linear"] if part == "others" else [f"re:.*{part}.*"]
        groups[part] = settings["config_groups"]["group_0"] | {"targets": targets, "format": settings["format"]}
    writers = {"" if part == "others" else part: FORMATS[form][0] for part, form in forms.items()}
    return writers, settings | {"format": "mixed-precision", "config_groups": groups}


# Keys differ from the queries and values that they share a matmul with, and ups from gates.
FORMATS["mixed"] = mixed_groups(k_proj="fp8-channels", up_proj="int8-channels", others="nvfp4")


def quantize(source, folder, form, spared=SPARED):
    """Writes the quantized copy of a checkpoint. Returns the weights that it stands for.

    A form has one writer, or writers by expressions of modules' names. The first that matches writes a module.
    """
    writers, settings = form
    writers = writers if isinstance(writers, dict) else {"": writers}
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    stored = {}
    widened = {}
    for name, tensor in load_file(Path(source) / "model.safetensors").items():
        module = name.removesuffix(".weight")
        write = next((each for pattern, each in writers.items() if re.search(pattern, module)), None)
        if write and tensor.ndim == 2 and not module.endswith(spared):
            parts, widened[name] = write(tensor)
            stored |= {f"{module}.{end}": part.contiguous() for end, part in parts.items()}
        else:
            stored[name] = tensor
            widened[name] = tensor.float()
    save_file(stored, folder / "model.safetensors")
    _declare(folder, settings)
    return {name: tensor.contiguous() for name, tensor in widened.items()}


def save_quantized_model(folder, form, spared=SPARED, **settings):
    """Returns the folders of the quantized model and of its float32 twin."""
    if form == "mxfp4":
        return save_mxfp4_model(folder, **settings)
    twin = save_tiny_model(folder / "twin", **SIZES | settings)
    widened = quantize(twin, folder / "quantized", FORMATS[form] if isinstance(form, str) else form, spared)
    save_file(widened, folder / "twin" / "model.safetensors", {"format": "pt"})
    return str(folder / "quantized"), twin


def save_mxfp4_model(folder, **settings):
    """gpt-oss as it is published, with random codes. Transformers says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    twin = save_tiny_model(folder / "twin", **FAMILIES["gpt-oss"] | SIZES | settings)
    shutil.copytree(twin, folder / "quantized")
    widened = {name: tensor.float() for name, tensor in load_file(folder / "twin" / "model.safetensors").items()}
    stored = {name: tensor.bfloat16() for name, tensor in widened.items()}
    for name in [name for name in stored if name.endswith("_proj")]:
        num_experts, depth, features = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(
            256, (num_experts, features, depth // 32, 16), dtype=torch.uint8
        )
        scales = stored[f"{name}_scales"] = torch.randint(122, 125, blocks.shape[:3], dtype=torch.uint8)
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(stored, folder / "quantized" / "model.safetensors")
    save_file(widened, folder / "twin" / "model.safetensors", {"format": "pt"})
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _declare(folder / "quantized", {"quant_method": "mxfp4", "modules_to_not_convert": spared})
    return str(folder / "quantized"), twin


def _declare(folder, settings):
    if "quantization" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
        return
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def around_every_fp8():
    """Float32s on, between and just off the middles of all FP8 values, and some past them."""
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    middles = (values[1:] + values[:-1]) / 2
    beyond = torch.tensor([460, 470, 1e9, torch.inf, torch.nan, 1e-9, 1e-40])
    floats = torch.cat([values, middles, middles.nextafter(values[1:]), middles.nextafter(values[:-1]), beyond])
    return torch.cat([floats, -floats]).numpy()
