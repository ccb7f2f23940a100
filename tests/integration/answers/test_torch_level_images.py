"""A chat with images through the tower and the decoder that GPUs run, from the client on. `tests/gpu` reuses it."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import BatonError, SamplingParams
from baton.engine.torch.tower.parts import DeviceBranch
from baton.models.hub import describe
from tests.support.clusters import in_process, run
from tests.support.torch_ranks import ranks_in_threads, torch_workers
from tests.support.vision import VISION_FAMILIES, VisionReference, draw_picture, save_vision_model
from tests.support.workloads import bits

PARTS = [
    {"type": "image", "image": draw_picture(0, 56, 24)},
    {"type": "text", "text": "and"},
    {"type": "image", "image": draw_picture(1, 24, 48)},
    {"type": "text", "text": "What differs?"},
]
CHAT = [{"role": "user", "content": PARTS}]
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=1, seed=0)
FLOAT32 = {"compute_dtype": "float32", "kv_dtype": "float32"}
each_family = pytest.mark.parametrize(
    "family",
    [name if name == "qwen3-vl" else pytest.param(name, marks=pytest.mark.acceptance) for name in VISION_FAMILIES],
)


@pytest.fixture(autouse=True)
def torch_level(device):
    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(torch_workers())
            stack.enter_context(ranks_in_threads())
        yield


@each_family
def test_the_reply_is_that_of_transformers_and_has_the_same_bits_when_it_is_split(tmp_path, family, device):
    folder = save_vision_model(tmp_path, family)
    model = describe(folder)
    reference = VisionReference(folder)
    inputs = reference.inputs(CHAT)
    with in_process(model, context=0, **FLOAT32) as cluster:
        whole = cluster.client.chat(CHAT, GREEDY)
        num_tiles = cluster.total("tiles_encoded")
    (output,) = whole.outputs
    assert output.token_ids == reference.greedy(inputs, GREEDY.max_tokens)
    first_logprobs = torch.from_numpy(reference.logits(inputs)[-1]).log_softmax(0)
    np.testing.assert_allclose(output.logprobs[0], first_logprobs.max(), atol=1e-3)

    # The generation worker needs a GPU too.
    is_divided = device == "cpu" or torch.cuda.device_count() > 4
    on_context = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2} if is_divided else {}
    with in_process(model, on_context=on_context, max_num_tokens=19, **FLOAT32) as cluster:
        assert bits(cluster.client.chat(CHAT, GREEDY)) == bits(whole)
        assert cluster.total("tiles_encoded", "context") == num_tiles >= 2
        assert cluster.total("kv_bytes_received", "generation") > 0
        assert cluster.total("pixel_bytes_received", "generation") == 0


@pytest.mark.acceptance
def test_an_image_that_finds_no_memory_fails_at_once_and_its_worker_then_takes_a_new_tower(tmp_path, monkeypatch):
    attempts = []

    def run_out_of_memory(*_):
        attempts.append(None)
        raise torch.OutOfMemoryError

    model = describe(save_vision_model(tmp_path / "old", "qwen3-vl"))
    tensors = load_file(model.weight_files[0])
    changed = {name: 1.5 * tensor for name, tensor in tensors.items() if "visual.blocks.0" in name}
    save_file(tensors | changed, tmp_path / "new.safetensors")
    new_model = replace(model, weight_files=(str(tmp_path / "new.safetensors"),))
    one_image = [{"role": "user", "content": PARTS[:2]}]
    with in_process(model, context=0) as cluster, in_process(new_model, context=0) as fresh:
        with monkeypatch.context() as patching, pytest.raises(BatonError, match="too little free memory"):
            patching.setattr(DeviceBranch, "forward", run_out_of_memory)
            cluster.client.chat(one_image, GREEDY)
        assert len(attempts) == 1
        before = bits(cluster.client.chat(one_image, GREEDY))  # the router holds nothing against the request
        run(cluster.backends[0].stage_weights(new_model)())
        assert bits(cluster.client.chat(one_image, GREEDY)) == bits(fresh.client.chat(one_image, GREEDY)) != before
