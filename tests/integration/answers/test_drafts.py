"""No drafter changes a bit of an answer: as a chain or a tree, in a tiny pool, through a handoff and a kill."""

import random
from dataclasses import replace

import pytest

from baton import SamplingParams
from baton.engine.speculation.trained import HeadDrafter
from baton.engine.speculation.tree import ROOT
from baton.models.hub import describe
from tests.support.clusters import in_process, run, served
from tests.support.faults import num_recoveries, sever, streamed
from tests.support.heads import Eagle3, reference_drafts, tiny_head
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.workloads import GUIDES, bits, generate_together, random_prompt, random_requests

PROMPT = random_prompt(random.Random(0), 40)
LONG = {"max_tokens": 60, "ignore_eos": True, "seed": 0, "logprobs": 2, "return_generation_logits": True}
FEW_TOKENS = SamplingParams(n=3, allowed_token_ids=[7, 20, 21], temperature=4, frequency_penalty=0.3, **LONG)
REQUESTS = [
    (PROMPT, FEW_TOKENS),
    (PROMPT[:16], replace(FEW_TOKENS, stop_token_sequences=[[20, 21, 7, 7]])),
    (PROMPT[:5], SamplingParams(n=4, repetition_penalty=1.2, **LONG)),
    *((PROMPT[:9], SamplingParams(n=2, seed=0, max_tokens=40, guided_decoding=guide)) for guide in GUIDES),
    *random_requests(seed=5, count=30),
]


@pytest.fixture(
    scope="module",
    params=[
        "suffix",
        "draft",
        "authors",
        "qwen3.5",
        *(pytest.param(each, marks=pytest.mark.acceptance) for each in ("ngram", "deepseek-v3", "glm-5", "gemma4-moe")),
    ],
)
def drafter(request, tiny, tmp_path_factory):
    """A model, the settings for its drafter, and each request's answer without drafts."""
    folder = tmp_path_factory.mktemp("drafter")
    model, settings = tiny, {"speculation": request.param}
    if request.param == "draft":  # the same seed and a little less scale: often right, but not always
        draft = describe(save_tiny_model(folder, initializer_range=0.23))
        settings |= {"draft_model": draft.name, "draft": draft}
    elif request.param == "gemma4-moe":  # both cap their logits, and have two caches with unlike heads
        gemma = FAMILIES[request.param]
        model = describe(save_tiny_model(folder / "model", **gemma))
        draft = describe(save_tiny_model(folder / "draft", initializer_range=0.23, **gemma))
        settings = {"speculation": "draft", "draft_model": draft.name, "draft": draft}
    elif request.param not in ("ngram", "suffix"):
        head = tiny_head(folder, request.param)
        model, settings = head.model, head.settings
    with in_process(model, context=0, enable_prefix_caching=False) as alone:
        return model, settings, [bits(alone.client.generate(*each)) for each in REQUESTS]


@pytest.mark.parametrize(
    "options",
    [
        {"max_draft_branches": 1, "kv_transport": "grpc", "max_batch_size": 8},
        {"max_draft_len": 9, "max_batch_size": 8, "threads": 2, "block_size": 32},
        {"kv_blocks": 16, "max_num_tokens": 20},
    ],
    ids=["chain", "tree", "tiny pool"],
)
def test_drafts_change_no_answer(drafter, options):
    model, settings, expected = drafter
    with in_process(model, **settings, **options) as cluster:
        for index, output in enumerate(generate_together(cluster.client, REQUESTS)):
            same = bits(output) == expected[index]
            assert same, f"another answer for {REQUESTS[index]}"
        assert 0 < cluster.total("drafts_forced") < cluster.total("drafts_accepted") < cluster.total("drafts_proposed")
        assert cluster.total("kv_bytes_received") > 0
        if "kv_blocks" in options:
            assert cluster.total("preemptions", "generation") > 0
        else:
            is_chain = "max_draft_branches" in options or settings["speculation"] == "ngram"
            assert (cluster.total("draft_branches_taken") == 0) == (is_chain or model.architecture.has_state)


@pytest.mark.parametrize("adaptive", [False, True])
def test_the_default_lengths_span_blocks_and_change_no_answer(tiny, baseline, adaptive):
    """The second time, the first reply is in the index."""
    params = replace(FEW_TOKENS, n=2, max_tokens=200, cache_salt="one client")
    expected = bits(baseline.client.generate(PROMPT, params))
    with in_process(tiny, speculation="auto", max_draft_len=31, adaptive_drafts=adaptive) as cluster:
        assert bits(cluster.client.generate(PROMPT, params)) == expected
        with cluster.counting("generation") as grew:
            assert bits(cluster.client.generate(PROMPT, params)) == expected
        assert cluster.total("drafts_proposed") > 0
        assert adaptive or grew["steps"] < 20  # an adaptive worker goes by the clock


def test_a_clients_steps_do_not_show_how_a_strangers_reply_went_on(tiny):
    """The same seed gives the same reply, so one that drafted from the first would take a few steps."""
    params = SamplingParams(max_tokens=100, ignore_eos=True, seed=0, temperature=4)
    with in_process(tiny, speculation="auto", adaptive_drafts=False) as cluster:
        steps = []
        for salt in (None, None, "shared", "shared", None):
            with cluster.counting("generation") as grew:
                cluster.client.generate(PROMPT, params, cache_salt=salt)
            steps.append(grew["steps"])
    assert steps.pop(3) < 30
    assert min(steps) > 90


def through_a_lost_worker(cluster, prompt, params):
    """Returns the reply, whose generation worker has lost its sockets in the middle."""
    params = replace(params, return_timeline=True)
    return streamed(cluster.client, prompt, params, lambda: run(sever(cluster, "generation")), first=24)[0]


def test_a_drafting_stream_that_loses_its_worker_goes_on_with_the_same_bits(drafter):
    model, settings, _ = drafter
    params = replace(FEW_TOKENS, max_tokens=250, return_generation_logits=False)
    with in_process(model, context=0) as alone:
        expected = alone.client.generate(PROMPT, params)
    with in_process(model, generation=2, **settings) as cluster:
        output = through_a_lost_worker(cluster, PROMPT, params)
        assert num_recoveries(output) == 1
        assert bits(output) == bits(expected)
        assert max(worker["drafts_accepted"] for worker in cluster.workers("generation")) > 0


@pytest.mark.parametrize("name", ["speculators", "qwen3.5"])
def test_a_head_drafts_from_the_right_states_after_a_handoff_a_cache_hit_and_a_recovery(tmp_path, monkeypatch, name):
    head = tiny_head(tmp_path, name)
    seen = []
    propose = HeadDrafter.propose

    def recording(self, requests, budget):
        trees = propose(self, requests, budget)
        for each, nodes in zip(requests, trees, strict=True):
            chain, parent = [], ROOT
            while (parent := next((at for at, node in enumerate(nodes) if node.parent == parent), None)) is not None:
                chain.append(nodes[parent].token_id)
            seen.append((self, each.sequence.token_ids.copy(), chain))
        return trees

    monkeypatch.setattr(HeadDrafter, "propose", recording)
    prompt = random_prompt(random.Random(1), 140)
    params = replace(FEW_TOKENS, n=1, max_tokens=300)
    with in_process(
        head.model, generation=2, kv_dtype="float32", compute_dtype="float32", **head.settings, max_draft_len=3
    ) as cluster:
        cluster.client.generate(prompt, max_tokens=1)
        assert num_recoveries(through_a_lost_worker(cluster, prompt, params)) == 1
        assert cluster.total("prompt_tokens_cached", "context") >= 128
    workers = {worker for worker, _, _ in seen}
    assert len(workers) == 2
    for worker in workers:
        own = [(token_ids, chain) for each, token_ids, chain in seen if each is worker and len(chain) == 3]
        checked = own[:: -(-len(own) // 10)]
        num_right = sum(reference_drafts(head, token_ids, 3)[1] == chain for token_ids, chain in checked)
        assert num_right >= max(len(checked) - 1, 1)  # a near tie may fall the other way


@pytest.mark.slow
def test_a_head_on_two_ranks_reads_what_one_compiled_context_worker_kept(tmp_path):
    head = Eagle3(tmp_path)
    params = replace(FEW_TOKENS, n=1, max_tokens=20)
    ranks = {"tensor_parallel_size": 2, "threads": None, "on_context": {"tensor_parallel_size": 1}}
    with in_process(head.model, **ranks) as plain:
        expected = bits(plain.client.generate(PROMPT, params))
    with in_process(head.model, **ranks, **head.settings) as cluster:
        assert bits(cluster.client.generate(PROMPT, params)) == expected
        assert cluster.total("draft_branches_taken") > 0


@pytest.mark.acceptance
def test_tensorrt_llms_config_names_a_head_for_one_role(tmp_path, device):
    head = Eagle3(tmp_path)
    config = tmp_path / "cluster.yaml"
    drafts = f"{{decoding_type: Eagle, max_draft_len: 5, speculative_model_dir: {head.head_folder}}}"
    config.write_text(f"model: {head.folder}\ndevice: {device}\ngeneration_servers:\n  speculative_config: {drafts}\n")
    with served("--config", config, "--max-local-prefill-length", 0) as cluster:
        cluster.client.generate(PROMPT, replace(FEW_TOKENS, n=1, max_tokens=400))
        assert cluster.total("drafts_accepted") > 0 < cluster.total("kv_bytes_received")
