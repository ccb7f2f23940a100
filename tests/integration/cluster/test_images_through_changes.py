"""A chat with images under Ray: through a killed worker, a lost router, new weights and sleep."""

import copy
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import Admin, SamplingParams
from tests.support.clusters import served, wait_for
from tests.support.faults import num_recoveries
from tests.support.proxies import breaking, in_order
from tests.support.vision import VISION_FAMILIES, VisionReference, draw_picture, save_vision_model
from tests.support.workloads import bits

pytestmark = pytest.mark.acceptance

PARTS = [
    {"type": "image", "image": draw_picture(0)},
    {"type": "text", "text": "and"},
    {"type": "image", "image": draw_picture(1, 40, 72)},
    {"type": "text", "text": "What differs?"},
]
CHAT = [{"role": "user", "content": PARTS}]
LONG = SamplingParams(n=64, max_tokens=300, ignore_eos=True, seed=0, logprobs=0)
SHORT = replace(LONG, n=1, max_tokens=8)
FLAGS = "--kv-dtype", "float32", "--compute-dtype", "float32", "--kv-blocks", 4096, "--threads", 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "qwen3-vl")


@pytest.fixture(scope="module")
def new_folder(folder, tmp_path_factory):
    """Save the same language model with another tower."""
    new_folder = shutil.copytree(folder, tmp_path_factory.mktemp("new") / "model")
    tensors = load_file(f"{folder}/model.safetensors")
    tensors |= {name: -tensor for name, tensor in tensors.items() if "merger.linear_fc2" in name}
    save_file(tensors, new_folder / "model.safetensors", {"format": "pt"})
    return new_folder


@pytest.fixture(scope="module")
def running(folder):
    with served(folder, *FLAGS, "--max-local-prefill-length", 0) as cluster, Admin(cluster.grpc_address) as admin:
        cluster.admin = admin
        cluster.expected = choices_of(cluster.client.stream_chat(CHAT, LONG))
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    wait_for(lambda: {worker["state"] for worker in running.workers()} == {"ready"}, timeout_s=180)
    running.assert_idle()


def choices_of(stream, on_first=lambda: None):
    """Return each choice's tokens, each with its logprob."""
    choices = {}
    for number, news in enumerate(stream):
        if number == 0:
            on_first()
        for each in news.outputs:
            choices.setdefault(each.index, []).extend(zip(each.token_ids, each.logprobs, strict=True))
    return choices


def test_the_greedy_reply_is_that_of_transformers(cluster, folder):
    reference = VisionReference(folder)
    reply = cluster.client.chat(CHAT, temperature=0, max_tokens=12)
    assert reply.outputs[0].token_ids == reference.greedy(reference.inputs(CHAT), 12)
    assert cluster.total("pixel_bytes_received", "generation") == 0


def test_a_reply_goes_on_at_another_router(cluster):
    cluster.admin.reset_prefix_cache()
    address = cluster.grpc_address
    with breaking(address, 20_000) as lost, in_order([lost, address]) as client, cluster.counting("generation") as grew:
        assert choices_of(client.stream_chat(CHAT, LONG)) == cluster.expected
    assert grew["prompt_tokens_computed"] > 0


def test_a_reply_goes_on_after_its_generation_worker_is_killed(cluster):
    (victim,) = cluster.workers("generation")
    stream = cluster.client.stream_chat(CHAT, LONG)
    assert choices_of(stream, lambda: os.kill(victim["pid"], signal.SIGKILL)) == cluster.expected
    (successor,) = cluster.workers("generation")
    assert (successor["restarts"], successor["tiles_encoded"]) == (victim["restarts"] + 1, 2)


def save_with_a_slow_tower(folder, monkeypatch):
    """Save a tiny Gemma 3 whose tower reads 9,216 patches for the 36 tokens of an image."""
    family = copy.deepcopy(VISION_FAMILIES["gemma3"])
    family.config["vision_config"]["image_size"] = 384
    family.image_processor["size"] = {"height": 384, "width": 384}
    monkeypatch.setitem(VISION_FAMILIES, "gemma3", family)
    return save_vision_model(folder, "gemma3")


def test_a_reply_is_the_same_if_its_context_worker_is_killed_while_it_encodes(tmp_path, monkeypatch):
    album = [{"role": "user", "content": [{"type": "image", "image": draw_picture(seed)} for seed in range(10)]}]
    params = replace(SHORT, return_timeline=True)
    flags = "--threads", 1, "--kv-blocks", 256, "--no-enable-prefix-caching"
    with served(save_with_a_slow_tower(tmp_path, monkeypatch), *flags) as cluster, ThreadPoolExecutor() as threads:
        reply = threads.submit(cluster.client.chat, album, params)
        wait_for(lambda: cluster.total("tiles_encoded", "context"))
        (victim,) = cluster.workers("context")
        os.kill(victim["pid"], signal.SIGKILL)
        assert victim["tiles_wanted"] > 0
        assert num_recoveries(reply.result()) == 1
        assert cluster.total("tiles_encoded") == 10

        wait_for(lambda: {worker["state"] for worker in cluster.workers()} == {"ready"}, timeout_s=180)
        assert bits(cluster.client.chat(album, params)) == bits(reply.result())
        cluster.assert_idle()


def test_a_worker_wakes_with_its_encoder_and_an_empty_cache(cluster):
    before = choices_of(cluster.client.stream_chat(CHAT, SHORT))
    cluster.admin.sleep()
    cluster.admin.wake()
    assert cluster.total("encoder_cache_bytes") == 0
    assert choices_of(cluster.client.stream_chat(CHAT, SHORT)) == before
    assert cluster.total("tiles_encoded") == 2


def last_logprob_in(reference, choice):
    """Return the logprob that transformers gives a choice's last token."""
    *earlier, last = (token_id for token_id, _ in choice)
    inputs = reference.inputs(CHAT)
    for name, value in {"input_ids": earlier, "attention_mask": 1, "mm_token_type_ids": 0}.items():
        inputs[name] = torch.cat([inputs[name], torch.tensor(value).expand(1, len(earlier))], dim=1)
    return torch.from_numpy(reference.logits(inputs)[-1]).log_softmax(0)[last].item()


def test_a_kept_reply_has_its_images_encoded_by_the_new_tower(cluster, folder, new_folder):
    tensors = load_file(new_folder / "model.safetensors")
    longest = replace(LONG, n=128, allowed_token_ids=list(range(5, 250)))  # transformers would refuse an image's id

    with cluster.counting("generation") as grew:
        stream = cluster.client.stream_chat(CHAT, longest)
        kept = choices_of(stream, lambda: cluster.admin.update_weights(tensors, "new", mode="keep"))
    assert grew["tiles_encoded"] == 2
    old, new = VisionReference(folder), VisionReference(new_folder)
    _, logprob = kept[0][-1]
    assert last_logprob_in(old, kept[0]) != pytest.approx(logprob, abs=1e-3) == last_logprob_in(new, kept[0])
    # The context worker had the old tower's embeddings.
    reply = cluster.client.chat(CHAT, temperature=0, max_tokens=12)
    assert reply.outputs[0].token_ids == new.greedy(new.inputs(CHAT), 12)
    cluster.admin.update_weights(folder, "0")


def test_a_tower_from_disk_has_a_fresh_starts_bits_and_outlasts_an_update_of_text(cluster, folder, new_folder):
    def reply_of(serving):
        return choices_of(serving.client.stream_chat(CHAT, SHORT))

    with served(new_folder, *FLAGS, "--context", 0) as fresh:
        expected = reply_of(fresh)
    before = reply_of(cluster)
    cluster.admin.update_weights(str(new_folder), "from disk")
    assert before != reply_of(cluster) == expected

    tensors = load_file(f"{folder}/model.safetensors")
    cluster.admin.update_weights({name: each for name, each in tensors.items() if "visual" not in name}, "of text")
    cluster.admin.sleep()
    cluster.admin.wake()  # the workers read all their weights again, the tower's from the earlier update
    assert reply_of(cluster) == expected
    cluster.admin.update_weights(folder, "as at first")
    assert reply_of(cluster) == before
