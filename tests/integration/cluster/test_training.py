"""A trainer's cluster under Ray: adapters, updates in place, and replies that go on under new weights."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import Admin, InvalidRequestError, SamplingParams
from baton.client import generate_request
from baton.errors import NotFoundError
from baton.models.hub import describe
from baton.outputs import collect
from baton.transport import wire
from baton.transport.resuming import Resumer, Routers
from tests.support.adapters import ATTENTION, adapted_model
from tests.support.clusters import in_process, served, wait_for
from tests.support.models import reference_logits, save_tiny_model
from tests.support.workloads import bits, random_requests

REQUESTS = random_requests(seed=6, count=8)
PROMPT = list(range(5, 55))
LONG = SamplingParams(n=24, max_tokens=440, ignore_eos=True, seed=0, logprobs=0)
SHORT = SamplingParams(max_tokens=4, ignore_eos=True, seed=0, return_generation_logits=True)


@pytest.fixture(scope="module")
def references(tiny_folder):
    return {"red": adapted_model(tiny_folder), "blue": adapted_model(tiny_folder, 1, r=16, target_modules=ATTENTION)}


@pytest.fixture(scope="module")
def running(tiny_folder, references, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name, model in references.items():
        model.save_pretrained(folder / name)
    flags = "--lora-modules", "red=red", f"blue={folder / 'blue'}", "--max-loras", 3, "--max-local-prefill-length", 0
    with served(
        tiny_folder, *flags, "--kv-blocks", 4096, "--kv-dtype", "float32", "--compute-dtype", "float32", cwd=folder
    ) as cluster:
        cluster.admin = Admin(cluster.grpc_address)
        cluster.folder = folder
        yield cluster


@pytest.fixture
def cluster(running, tiny_folder):
    """Each test leaves it with the first weights, and the two adapters."""
    yield running
    wait_for(lambda: {worker["state"] for worker in running.workers()} == {"ready"})
    running.assert_idle()
    running.admin.update_weights(tiny_folder, "0")


def answers(cluster, **fields):
    return [bits(cluster.client.generate(*request, **fields)) for request in REQUESTS]


@contextmanager
def fresh(model, tensors, folder):
    save_file(tensors, folder / "fresh.safetensors")
    model = replace(model, weight_files=(str(folder / "fresh.safetensors"),))
    with in_process(model, context=0, kv_dtype="float32", compute_dtype="float32", kv_blocks=4096) as cluster:
        yield cluster


def assert_adapted(cluster, name, reference):
    (output,) = cluster.client.generate(PROMPT, SHORT, model=name).outputs
    expected = reference_logits(reference, PROMPT + output.token_ids[:-1])[-4:]
    np.testing.assert_allclose(output.generation_logits, expected, atol=1e-3)


def kill(cluster, role):
    """Returns what waits for its successor."""
    (victim,) = cluster.workers(role)
    os.kill(victim["pid"], signal.SIGKILL)
    successor = [("ready", victim["restarts"] + 1)]
    return lambda: wait_for(lambda: [(each["state"], each["restarts"]) for each in cluster.workers(role)] == successor)


def test_a_request_picks_an_adapter_which_shares_a_batch_but_no_block(cluster, references):
    models = [None, "red", "blue"]
    assert [cluster.client.generate(PROMPT, SHORT, model=each).usage.cached_tokens for each in models] == [0] * 3
    assert [cluster.client.generate(PROMPT, SHORT, model=each).usage.cached_tokens for each in models] == [48] * 3
    digest = cluster.client.model_info().adapters["red"]
    assert cluster.client.generate(PROMPT, SHORT, cache_salt=f"{digest}:").usage.cached_tokens == 0
    for name, reference in references.items():
        assert_adapted(cluster, name, reference)
    alone = [answers(cluster, model=each) for each in models]
    assert alone[0] != alone[1] != alone[2]
    assert cluster.change("/reset_prefix_cache").status_code == 200
    assert cluster.total("blocks_cached") == 0
    with ThreadPoolExecutor(24) as pool, cluster.counting("generation") as grew:
        together = [[pool.submit(cluster.client.generate, *each, model=model) for each in REQUESTS] for model in models]
        assert [[bits(each.result()) for each in replies] for replies in together] == alone
    assert grew["kv_bytes_received"] > 0


def test_an_adapter_saved_with_the_embeddings_and_a_chat_template_loads_and_uses_it(cluster, references, tmp_path):
    references["red"].save_pretrained(tmp_path, save_embedding_layers=True)
    (tmp_path / "chat_template.jinja").write_text("{% for each in messages %}the {{ each.content }}{% endfor %}")
    cluster.admin.load_lora_adapter("chatty", tmp_path)
    chat = {"model": "chatty", "messages": [{"role": "user", "content": "river"}]}
    tokenized = [cluster.http.post("/tokenize", json=body).json() for body in (chat, {"prompt": "the river"})]
    assert_adapted(cluster, "chatty", references["red"])
    cluster.admin.unload_lora_adapter("chatty")
    assert tokenized[0]["tokens"] == tokenized[1]["tokens"]
    (tmp_path / "chat_template.jinja").write_text("{% for")
    with pytest.raises(InvalidRequestError, match="chat template of adapter"):
        cluster.admin.load_lora_adapter("broken", tmp_path)


def test_adapters_are_listed_loaded_and_unloaded_over_http(cluster, references):
    def post(verb, **body):
        reply = cluster.change(f"/v1/{verb}_lora_adapter", json=body)
        return reply.status_code, reply.text

    def listed():
        return [(each["id"], "parent" in each) for each in cluster.http.get("/v1/models").json()["data"]][1:]

    path = str(cluster.folder / "blue")
    assert post("load", lora_name="grün", lora_path=path)[0] == 200
    assert listed() == [("red", True), ("blue", True), ("grün", True)]
    fields = {"max_tokens": 3, "seed": 0, "logprobs": 1, "return_tokens_as_token_ids": True, "return_token_ids": True}
    reply = cluster.complete(PROMPT, model="grün", **fields)
    (choice,) = reply["choices"]
    assert (reply["model"], [choice]) == ("grün", cluster.complete(PROMPT, model="blue", **fields)["choices"])
    assert choice["logprobs"]["tokens"] == [f"token_id:{each}" for each in choice["token_ids"]]
    for body, message in [
        ({"lora_name": "fourth", "lora_path": path}, "--max-loras is 3"),
        ({"lora_name": "red", "lora_path": path}, "is loaded already"),
        ({"lora_name": "red", "lora_path": "/nowhere", "load_inplace": True}, "has no adapter_config.json"),
        ({"lora_name": cluster.client.model_info().model, "lora_path": path}, "own name"),
        ({"lora_name": "red"}, "lora_path is missing"),
    ]:
        status, text = post("load", **body)
        assert (status, message in text) == (400, True), text
    assert [post("unload", lora_name="grün")[0] for _ in range(2)] == [200, 404]
    assert listed() == [("red", True), ("blue", True)]
    with pytest.raises(NotFoundError, match="with the adapters 'red', 'blue'"):
        cluster.client.generate(PROMPT, model="grün")
    assert_adapted(cluster, "blue", references["blue"])


@pytest.mark.parametrize("is_local", [True, False], ids=["uploaded", "streamed"])
def test_an_adapter_is_replaced_from_memory_while_a_reply_finishes_on_the_old(
    cluster, references, monkeypatch, is_local
):
    def load(reference):
        tensors = peft.get_peft_model_state_dict(reference)
        cluster.admin.load_lora_adapter("policy", tensors, reference.peft_config["default"], replace=True)

    if not is_local:
        monkeypatch.setattr("baton.admin.local_upload", lambda _: nullcontext())
    params = replace(LONG, n=8)
    load(references["red"])
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(cluster.client.generate, PROMPT, params, model="policy")
        wait_for(lambda: cluster.total("running", "generation"))
        load(references["blue"])
        assert not reply.done()
        assert_adapted(cluster, "policy", references["blue"])
        assert bits(reply.result()) == bits(cluster.client.generate(PROMPT, params, model="red"))
    cluster.admin.unload_lora_adapter("policy")


def test_partial_updates_and_adapters_reach_a_worker_that_was_killed_meanwhile(cluster, tiny, tmp_path):
    tensors = load_file(tiny.weight_files[0])
    other = load_file(describe(save_tiny_model(tmp_path / "other", seed=1, dtype=torch.float32)).weight_files[0])
    adapted = answers(cluster, model="red")
    pids = [each["pid"] for each in cluster.workers()]
    for part, prefix in [("layers.0.self_attn", "_orig_mod."), ("mlp", "module."), ("lm_head", "")]:
        some = {name: each for name, each in other.items() if part in name}
        tensors |= some
        if part == "lm_head":
            assert [each["pid"] for each in cluster.workers()] == pids
            wait_for_successor = kill(cluster, "context")
        cluster.admin.update_weights({prefix + name: each for name, each in some.items()}, "again", partial=True)
        with fresh(tiny, tensors, tmp_path) as expected:
            right = answers(expected)
        assert answers(cluster) == right
    new_adapted = answers(cluster, model="red")
    wait_for_successor()
    wait_for(lambda: answers(cluster) == right and cluster.total("steps", "context"))
    assert answers(cluster, model="red") == new_adapted != adapted
    cluster.admin.sleep()
    cluster.admin.wake()
    assert (answers(cluster), answers(cluster, model="red")) == (right, new_adapted)
    with pytest.raises(InvalidRequestError, match="has none of the model's tensors"):
        cluster.admin.update_weights({}, partial=True)


def continuation(cluster, known):
    """Of a fresh cluster, from these tokens of each choice."""
    request = generate_request(PROMPT, LONG)
    request.resume.weights_version = request.resume.weights_id = "0"
    for index, (token_ids, logprobs) in enumerate(known):
        request.resume.choices.add(index=index, token_ids=token_ids, logprobs=logprobs)
    pieces = wire.PieceReader().read(cluster.client._stubs[0].Generate(request))
    return [(each.token_ids, each.logprobs) for each in sorted(pieces[:-1], key=lambda each: each.index)]


@pytest.mark.parametrize("lost", [None, "worker", "router"])
def test_a_kept_reply_goes_on_as_a_fresh_cluster_would_from_its_tokens(cluster, tiny, tmp_path, lost):
    tensors = load_file(describe(save_tiny_model(tmp_path / "other", seed=1)).weight_files[0])
    old = cluster.client.generate(PROMPT, LONG)
    resumer = Resumer(generate_request(PROMPT, LONG), Routers(1), whole=False)
    stream = cluster.client._stubs[0].GenerateStream(resumer.next_call()[1])
    pieces = resumer.read(next(stream))
    if lost == "worker":
        kill(cluster, "generation")
    assert cluster.admin.update_weights(tensors, "kept", mode="keep") == "kept"
    for message in stream:
        pieces += resumer.read(message)
        if lost == "router" and message.HasField("resume"):
            stream.cancel()
            again = cluster.client._stubs[0].GenerateStream(resumer.next_call()[1])
            pieces += [piece for each in again for piece in resumer.read(each)]
            break
    reply = collect("", pieces)
    assert reply.usage.weights_version == "0"
    known = []
    for ours, theirs in zip(reply.outputs, old.outputs, strict=True):
        ((position, version),) = ours.weights_changes
        known.append((theirs.token_ids[:position], theirs.logprobs[:position]))
        assert (version, 0 < position < 440, ours.token_ids != theirs.token_ids) == ("kept", True, True)
    with fresh(tiny, tensors, tmp_path) as expected:
        assert [(each.token_ids, each.logprobs) for each in reply.outputs] == continuation(expected, known)


@pytest.mark.acceptance
def test_a_new_controller_knows_the_adapters(cluster, references):
    before = cluster.info()["controller"]
    os.kill(before["pid"], signal.SIGKILL)
    wait_for(lambda: cluster.info()["controller"]["epoch"] > before["epoch"])
    kill(cluster, "generation")()
    assert_adapted(cluster, "blue", references["blue"])
