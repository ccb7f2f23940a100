"""Every family and format against transformers: on the compiled model, on the Triton kernels and on two ranks."""

import random

import numpy as np
import pytest
import torch

from baton.engine import torch_loading
from baton.models.hub import describe
from tests.baton.engine.cpu import test_model as compiled
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model
from tests.support.quantized import EXPERTS, FORMATS, SPARED, save_quantized_model
from tests.support.runners import all_logits, torch_runner
from tests.support.workloads import random_prompt
from tests.support.wrappers import WITH_VISION

TOKENS = random_prompt(random.Random(0), 45)
QUANTIZED = {
    **{form: (form, {}) for form in FORMATS},
    **{f"{form}-experts": (form, EXPERTS) for form in ("fp8-blocks", "int4", "awq", "modelopt-nvfp4", "mixed")},
    "awq-fused": ("awq", {"family": "phi3", "pad_token_id": 0, "num_attention_heads": 4}),
    "gptq-biases": ("gptq", {"attention_bias": True, "mlp_bias": True}),
    "int4-narrow-heads": ("int4", {"num_attention_heads": 8, "head_dim": 12}),
    "int4-head-but-no-keys": ("int4", {"spared": ("embed_tokens", "k_proj")}),
    "gpt-oss-mxfp4": ("mxfp4", {}),
    "deepseek-fp8": ("fp8-cut-blocks", FAMILIES["deepseek-v3"]),
    "glm-5.2-fp8": ("fp8-cut-blocks", FAMILIES["glm-5.2"] | {"spared": (*SPARED, "weights_proj")}),
    "nemotron-fp8": ("fp8-tensor", FAMILIES["nemotron-h"] | {"spared": (*SPARED, "embeddings")}),
    "qwen3-next-fp8": ("fp8-cut-blocks", FAMILIES["qwen3-next"] | {"spared": (*SPARED, "_proj_ba", "_gate")}),
    "deepseek-v4-fp8": (
        "fp8-cut-blocks",
        FAMILIES["deepseek-v4"] | {"spared": (*SPARED, ".gate", "head", "embed", "ape", "fn", "tid2eid")},
    ),
    "qwen3.5-fp8": ("fp8-cut-blocks", FAMILIES["qwen3.5-moe"] | {"spared": (*SPARED, "_proj_a", "_proj_b", "_gate")}),
}
# Starting ranks takes seconds, so CI takes a few cases that divide differently, and `make acceptance` the others.
ON_RANKS_IN_CI = {
    "olmo2",
    "awq-fused",
    "fp8-cut-blocks",
    "gpt-oss-mxfp4",
    "deepseek-v3",
    "qwen3.5-moe",
}
# So does the interpreter. The kernels' own tests have every kind of part, and every format.
ON_TRITON_IN_CI = {"llama3", "gemma3", "olmo2", "awq-fused", "gpt-oss-mxfp4", "deepseek-v3"}
CASES = [*FAMILIES, *QUANTIZED, *WITH_VISION]


def in_ci(names):
    return [pytest.param(each, marks=[] if each in names else pytest.mark.acceptance) for each in CASES]


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    """A model and its right logits."""
    folder = tmp_path_factory.mktemp("model")
    if request.param in QUANTIZED:
        form, settings = QUANTIZED[request.param]
        ours, theirs = save_quantized_model(folder, form, **settings)
    elif request.param in FAMILIES:
        ours = theirs = save_tiny_model(folder, **FAMILIES[request.param])
    else:
        ours = theirs = WITH_VISION[request.param](folder)
    model = describe(ours)
    assert model.architecture.is_quantized == (request.param in QUANTIZED)
    return model, reference_logits(load_reference(theirs), TOKENS)


@pytest.mark.parametrize("case", CASES, indirect=True)
def test_the_compiled_model_matches(case):
    model, expected = case
    ours = compiled.all_logits(compiled.make_runner(model, kv_dtype="float32"), TOKENS)
    np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", in_ci(ON_TRITON_IN_CI), indirect=True)
def test_the_triton_kernels_match(case):
    pytest.importorskip("triton")
    model, expected = case
    device = {"device": "cuda", "compute_dtype": "float32"} if torch.cuda.is_available() else {}
    with torch_runner(model, torch_loading.CUDA_KERNELS, kv_dtype="float32", **device) as runner:
        np.testing.assert_allclose(all_logits(runner, TOKENS), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", in_ci(ON_RANKS_IN_CI), indirect=True)
def test_two_ranks_match_and_have_the_fingerprint_of_one(case):
    model, expected = case
    with torch_runner(model, kv_dtype="float32", tensor_parallel_size=2) as runner:
        assert len(runner.children.processes) == 1
        np.testing.assert_allclose(all_logits(runner, TOKENS), expected, atol=1e-3)
        assert runner.fingerprint == compiled.make_runner(model).fingerprint
