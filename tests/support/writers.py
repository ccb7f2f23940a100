"""Quantize a checkpoint with a format's own library: `python -m tests.support.writers RECIPE SOURCE FOLDER`.

It writes FOLDER/quantized, and FOLDER/twin, which has the library's own dequantized weights in float32. Both libraries
patch transformers as they are imported, so the tests run this in a process of its own.
"""

import copy
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
import transformers

from tests.support.packages import overlay

# Each library, with those of its requirements that Baton lacks. The others would replace our torch and transformers.
_PACKAGES = {
    "modelopt": (
        *("nvidia-modelopt==0.49.0", "omegaconf==2.4.0", "antlr4-python3-runtime==4.9.3", "pulp==3.3.2"),
        *("ninja", "nvidia-ml-py", "scipy"),
    ),
    "gptqmodel": (
        *("gptqmodel==7.7.0", "defuser==0.0.28", "device-smi==0.5.7", "logbar==0.4.15", "pypcre==0.6.4"),
        *("tokenicer==0.0.14", "torchao==0.18.0", "datasets==5.2.0", "dill==0.4.1", "multiprocess==0.70.19"),
        *("ninja", "pandas", "pyarrow", "threadpoolctl"),
    ),
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_ROOT = Path(__file__).parents[2]


@cache
def _environment_with(library, parent):
    return overlay(parent / library, "--no-deps", "--no-compile", *_PACKAGES[library]) | _OFFLINE


def written_by(recipe, source, tmp_path_factory):
    """Return both folders. A recipe is the library's module, a colon, and one of its formats."""
    environment = _environment_with(recipe.partition(":")[0], tmp_path_factory.getbasetemp())
    folder = tmp_path_factory.mktemp("written")
    subprocess.run([sys.executable, "-m", __name__, recipe, source, folder], cwd=_ROOT, env=environment, check=True)
    return str(folder / "quantized"), str(folder / "twin")


def calibration(source, count, length):
    vocab_size = transformers.AutoConfig.from_pretrained(source).vocab_size
    return torch.randint(vocab_size, (count, length), generator=torch.Generator().manual_seed(0))


def save_twin(source, folder, weights):
    """`weights` has the dequantized matrices, by their modules' names."""
    twin = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert weights and "lm_head" not in weights
    for name, weight in weights.items():
        twin.get_submodule(name).weight.data = weight.float().contiguous()
    twin.save_pretrained(folder / "twin")
    for target in ("twin", "quantized"):
        for file in Path(source).glob("tokenizer*"):
            shutil.copy(file, folder / target)


def modelopt_recipe(name):
    import modelopt.torch.quantization as mtq

    if name != "MIXED_PRECISION":
        return copy.deepcopy(getattr(mtq, {"W4A16_NVFP4": "W4A16_NVFP4_CFG"}.get(name, f"{name}_DEFAULT_CFG")))
    recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    for kind in ("weight", "input"):
        recipe["quant_cfg"].append({"quantizer_name": f"*self_attn*{kind}_quantizer", "cfg": {"num_bits": (4, 3)}})
    recipe["quant_cfg"].append({"quantizer_name": "*layers.0.mlp.down_proj*", "enable": False})
    recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    return recipe


def with_modelopt(recipe, source, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, modelopt_recipe(recipe), lambda each: each(calibration(source, 1, 64)))
    export_hf_checkpoint(model, export_dir=folder / "quantized")
    stored = load_file(folder / "quantized" / "model.safetensors")
    weights = {}
    for module in [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]:
        values, scale = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
        if values.dtype == torch.uint8:
            tensor = NVFP4QTensor(torch.Size([len(values), 2 * values.shape[1]]), torch.float32, values)
            scales = {"scale": scale, "double_scale": stored[f"{module}.weight_scale_2"], "block_sizes": {-1: 16}}
            weights[module] = tensor.dequantize(**scales)
        else:
            weights[module] = FP8QTensor(values.shape, torch.float32, values).dequantize(scale=scale)
    save_twin(source, folder, weights)


def with_gptqmodel(recipe, source, folder):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # its default for two cores is 1, which it then refuses
    os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"  # or it spends minutes compiling C++
    os.chdir(folder)  # it leaves its logs in the current folder
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    settings = {"desc_act": True, "act_group_aware": False, "sym": recipe == "symmetric"}
    config = QuantizeConfig(bits=4, group_size=32, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(source, config)
    rows = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in calibration(source, 4, 256)]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(str(folder / "quantized"))
    loaded = GPTQModel.load(str(folder / "quantized"), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    weights = {}
    for name, module in loaded.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[name] = module.dequantize_weight().T
    save_twin(source, folder, weights)


if __name__ == "__main__":
    library, _, recipe = sys.argv[1].partition(":")
    source, folder = (Path(each).absolute() for each in sys.argv[2:])
    folder.mkdir(exist_ok=True)
    {"modelopt": with_modelopt, "gptqmodel": with_gptqmodel}[library](recipe, str(source), folder)
