"""The models and requests whose replies are recorded, and how those replies are obtained.

The inputs are the same bytes on every machine. Torch's random numbers are not, so weights and prompts are taken from
SHAKE-256 here, with arithmetic that IEEE 754 defines exactly.
"""

import hashlib
import json
import platform
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from llvmlite import binding
from safetensors.torch import load_file, save_file

from baton.engine.cpu.kernels.base.dots import HAS_INT8
from baton.models.hub import describe
from tests.support.adapters import adapted_model, load_in_process
from tests.support.clusters import in_process
from tests.support.image_chats import said
from tests.support.models import FAMILIES, REAL_MODEL, VOCAB_SIZE, save_tiny_model
from tests.support.quantized import FORMATS, SIZES, quantize
from tests.support.torch_ranks import torch_workers
from tests.support.vision import save_vision_model

ADAPTER = "adapter"


def any_vector_width():
    """Name the kind of processor for the compiled kernels, which give equal bits with AVX2 and with AVX-512."""
    return f"{platform.system()} {platform.machine()}"


def with_int8():
    """Name the kind of processor for inputs in int8, or return None on one that cannot multiply those."""
    return any_vector_width() if HAS_INT8 else None


def by_torch_build():
    """Name the kind of processor for torch, whose libraries choose their code by the processor's model."""
    release = torch.__version__.partition("+")[0]
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{any_vector_width()} {binding.get_host_cpu_name()}, torch {release} with {capability}"


def _random_words(name, count):
    return np.frombuffer(hashlib.shake_256(name.encode()).digest(2 * count), "<u2")


def _prompt(length):
    """Return token ids that are not special. A longer prompt starts with each shorter one."""
    return (3 + _random_words("prompt", length) % (VOCAB_SIZE - 3)).tolist()


def _picture(width, height):
    return PIL.Image.frombytes("RGB", (width, height), hashlib.shake_256(b"picture").digest(3 * width * height))


def _range_of(tensor_name):
    """Return the range of a tensor's values. It has about the spread that `save_tiny_model` gives that tensor."""
    if "norm" in tensor_name:
        return 0.75, 1.25
    if "A_log" in tensor_name:
        return -6.0, -1.0
    return -0.4375, 0.4375


def _make_portable(file):
    """Replace the values in a safetensors file by ones that depend only on each tensor's name."""
    tensors = {}
    for name, tensor in load_file(file).items():
        low, high = _range_of(name)
        values = low + (high - low) * (_random_words(name, tensor.numel()) / 2**16)
        tensors[name] = torch.from_numpy(values.astype(np.float32)).view(tensor.shape).to(tensor.dtype)
    save_file(tensors, file, {"format": "pt"})


_SHORT = {"max_tokens": 10, "ignore_eos": True, "logprobs": 2}
_GREEDY = _SHORT | {"temperature": 0}
_SAMPLED = _SHORT | {"temperature": 0.9, "seed": 7}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}

# Each request is a prompt and its settings.
_OF_THE_SAMPLER = {
    "greedy": (_prompt(21), _GREEDY),
    "temperature": (_prompt(21), _SAMPLED),
    "top-k": (_prompt(21), _SAMPLED | {"temperature": 2.0, "top_k": 5}),
    "top-p": (_prompt(21), _SAMPLED | {"top_p": 0.6}),
    "top-k and top-p": (_prompt(21), _SAMPLED | {"temperature": 2.0, "top_k": 12, "top_p": 0.7}),
    "min-p": (_prompt(21), _SAMPLED | {"min_p": 0.3}),
    "processed logprobs": (_prompt(21), _SAMPLED | {"top_p": 0.8, "logprobs_mode": "processed"}),
    "penalties": (
        _prompt(70),
        _GREEDY
        | {"logit_bias": {20: 9, 21: 9}, "logprobs_mode": "processed"}
        | {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4},
    ),
    "bias and bans": (
        _prompt(5),
        _SAMPLED | {"logit_bias": {30: 50, 31: 7, 32: 7, 33: -100}, "bad_token_ids": [30], "bad": ["??"]},
    ),
    "allowed tokens": (_prompt(5), _SAMPLED | {"allowed_token_ids": list(range(40, 60))}),
    "regex": (_prompt(5), _SAMPLED | {"ignore_eos": False, "guided_decoding": {"regex": "[a-f]{3,5} [0-9]{2}"}}),
    "JSON schema": (_prompt(5), _SAMPLED | {"ignore_eos": False, "guided_decoding": {"json": _SCHEMA}}),
    "stop string": (
        "the quick brown fox",
        _SAMPLED | {"max_tokens": 40, "allowed_token_ids": [67, 68, 69], "stop": ["abc", "cc"], "min_tokens": 3},
    ),
    "three choices": (_prompt(17), _SAMPLED | {"max_tokens": 5, "n": 3}),
    "best of four": (_prompt(17), _SAMPLED | {"max_tokens": 5, "best_of": 4}),
    "beams": (_prompt(17), _SHORT | {"max_tokens": 6, "use_beam_search": True, "n": 3, "length_penalty": 2.0}),
    "prompt logprobs": (_prompt(18), _GREEDY | {"max_tokens": 1, "prompt_logprobs": 2, "echo": True}),
}
# 140 tokens are past each window here, and past the first snapshot of recurrent state.
_OF_A_MODEL = {"greedy": (_prompt(140), _GREEDY), "sampled": (_prompt(3), _SAMPLED)}
_OF_A_PICTURE = {"greedy": ("the quick brown fox", _GREEDY)}
_OF_AN_ADAPTER = {
    "without it": (_prompt(21), _GREEDY),
    "with it": (_prompt(21), _GREEDY | {"model": ADAPTER}),
}
_OF_THE_REAL_MODEL = {
    "greedy": ("The capital of France is", _GREEDY | {"prompt_logprobs": 0}),
    "sampled": ("def fibonacci(n):\n    ", _SAMPLED | {"top_p": 0.9}),
    "characters of several tokens": ("我喜欢在周末和朋友一起", _GREEDY),
}


@dataclass(frozen=True)
class Case:
    """One cluster, and the requests that it answers."""

    requests: dict
    family: str | None = "llama3"  # a key of FAMILIES, or None for the real model
    weight_format: str | None = None  # a key of FORMATS
    engine: dict = field(default_factory=dict)  # by default it computes in float32, since `auto` follows the processor
    # A key of VISION_FAMILIES, in place of `family`, and its picture's size. The model's processor keeps that size,
    # so no release of Pillow can change a pixel.
    with_picture: tuple[str, int, int] | None = None
    processor_kind: Callable[[], str | None] = any_vector_width
    workers: Callable = nullcontext  # a block in which the cluster is loaded


_INT8 = {"compute_dtype": "int8"}
CASES = {
    "sampler": Case(_OF_THE_SAMPLER),
    "adapter": Case(_OF_AN_ADAPTER, engine={"enable_lora": True}),
    "experts-with-fp8-kv": Case(_OF_A_MODEL, "glm-4.5", engine={"kv_dtype": "fp8"}),
    "window-and-sinks": Case(_OF_A_MODEL, "gpt-oss"),
    "latents": Case(_OF_A_MODEL, "deepseek-v3"),
    "recurrent-state": Case(_OF_A_MODEL, "qwen3.5"),
    "mamba2-and-latent-experts": Case(_OF_A_MODEL, "nemotron-3"),
    "sparse-attention": Case(_OF_A_MODEL, "glm-5.2"),
    "compressed-attention-and-streams": Case(_OF_A_MODEL, "deepseek-v4"),
    "capped-logits": Case(_OF_A_MODEL, "gemma4-moe"),
    "nvfp4-by-int8": Case(_OF_A_MODEL, weight_format="modelopt-nvfp4", engine=_INT8, processor_kind=with_int8),
    "four-bits": Case(_OF_A_MODEL, weight_format="awq"),
    "four-bits-by-int8": Case(_OF_A_MODEL, weight_format="awq", engine=_INT8, processor_kind=with_int8),
    "int8": Case(_OF_A_MODEL, engine={"quantization": "int8"}),
    "int8-by-int8": Case(_OF_A_MODEL, engine={"quantization": "int8"} | _INT8, processor_kind=with_int8),
    "bfloat16": Case(_OF_A_MODEL, engine={"compute_dtype": "bfloat16"}),
    "tower-with-rope-axes": Case(_OF_A_PICTURE, with_picture=("qwen3-vl", 40, 24)),
    "tower-with-pooling": Case(_OF_A_PICTURE, with_picture=("gemma4", 120, 84)),
    "tower-in-bfloat16": Case(_OF_A_PICTURE, with_picture=("gemma3", 48, 48), engine={"compute_dtype": "bfloat16"}),
    "plain-torch-kernels": Case(
        {"greedy": (_prompt(21), _GREEDY)},
        # These kernels round queries to the type of the KV, and 16 bits would hide a small change in them.
        engine={"tensor_parallel_size": 2, "context": 0, "kv_dtype": "float32"},
        processor_kind=by_torch_build,
        workers=torch_workers,
    ),
    "SmolLM2-135M": Case(_OF_THE_REAL_MODEL, family=None, engine={"context": 0, "kv_blocks": 32}),
}


def _save_model(case, folder):
    sizes = SIZES if case.weight_format else {}
    floats = folder / "floats"
    if case.with_picture:
        save_vision_model(floats, case.with_picture[0])
    else:
        save_tiny_model(floats, **FAMILIES[case.family] | sizes)
    _make_portable(floats / "model.safetensors")
    if not case.weight_format:
        return str(floats)
    quantize(floats, folder / "quantized", FORMATS[case.weight_format])
    return str(folder / "quantized")


def _load_adapter(cluster, model, folder):
    adapted_model(model.name).save_pretrained(folder / ADAPTER)
    _make_portable(folder / ADAPTER / "adapter_model.safetensors")
    load_in_process(cluster, model, folder / ADAPTER)


def _digest(value):
    return hashlib.sha256(value if isinstance(value, bytes) else json.dumps(value).encode()).hexdigest()[:16]


def _bytes_of(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def _inputs_digest(case, model):
    """Return a digest of what goes in, so that a changed input is not mistaken for changed arithmetic."""
    if case.family is None:
        return _digest([case.requests, case.engine, model.commit])
    tensors = load_file(Path(model.name) / "model.safetensors")
    weights = {name: _digest(_bytes_of(tensors[name])) for name in sorted(tensors)}
    vocabulary = sorted(json.loads(model.tokenizer_json)["model"]["vocab"].items())
    return _digest([case.requests, case.engine, weights, vocabulary])


def _as_json(reply):
    """Return a reply's bits. JSON keeps every bit of a float, and a digest stands for the long lists."""
    choices = [
        {
            "token_ids": each.token_ids,
            "text": each.text,
            "finish": [each.finish_reason, each.stop_reason],
            "score": each.score,
            "logprobs": each.logprobs,
            "top_logprobs": _digest(each.top_logprobs),
        }
        for each in reply.outputs
    ]
    if not reply.prompt_logprobs:
        return {"choices": choices}
    return {
        "choices": choices,
        "prompt_logprobs": reply.prompt_logprobs,
        "prompt_top_logprobs": _digest(reply.prompt_top_logprobs),
    }


def _reply(client, case, prompt, settings):
    if not case.with_picture:
        return client.generate(prompt, **settings)
    return client.chat([said("user", _picture(*case.with_picture[1:]), prompt)], **settings)


def answer(case, folder):
    """Serve a case's requests through the public client, and return what a record keeps of them."""
    model = describe(REAL_MODEL if case.family is None else _save_model(case, folder))
    with case.workers(), in_process(model, **{"compute_dtype": "float32"} | case.engine) as cluster:
        if case.engine.get("enable_lora"):
            _load_adapter(cluster, model, folder)
        replies = {
            name: _as_json(_reply(cluster.client, case, prompt, settings))
            for name, (prompt, settings) in case.requests.items()
        }
    return {"inputs": _inputs_digest(case, model), "replies": replies}
