"""One answer with images, bit for bit, from the real towers and runners. Counters show that each way was taken."""

import random
from functools import partial

import pytest

from baton.config import EngineConfig
from baton.models.hub import describe
from baton.worker.loaders import describe_draft
from tests.support.clusters import in_process, run, wait_for
from tests.support.faults import num_recoveries, sever
from tests.support.heads import Eagle3, Mtp
from tests.support.images_by_hand import Tile, request_of, start
from tests.support.vision import VISION_FAMILIES, save_vision_model
from tests.support.workloads import bits

# The rows and columns of two tiles. The towers of SmolVLM and Gemma 3 take only one size.
SHAPES = {"smolvlm": [(4, 4)] * 2, "gemma3": [(6, 6)] * 2}
OTHER_SHAPES = [(5, 8), (7, 3)]
IN_CI = "gemma3", "qwen3-vl"
NUM_TILES = 4  # that differ


class Family:
    """A tiny model, some requests, and the reply to each when it is alone, unsplit and uncached."""

    def __init__(self, name, folder):
        self.model = describe(folder)
        tower = self.model.architecture.tower
        shapes = SHAPES.get(name, OTHER_SHAPES) * 2
        first, second, third, fourth = (Tile(seed, *shape, tower.token_side) for seed, shape in enumerate(shapes))
        text = random.Random(0).choices(range(5, 250), k=150)
        common = {"image_id": tower.token_id, "max_tokens": 24, "logprobs": 1}
        # The eight choices of one request overfill a small pool by themselves.
        self.requests = [
            request_of(text[:21], first, text, **common),
            request_of(text[:21], third, text, **common),  # it differs from the first only in its picture
            request_of(text[:3], first, text[:1], second, text[:2], fourth, text[:5], temperature=1, n=8, **common),
            request_of(second, text[:115], use_beam_search=True, n=2, **common),  # long enough to leave early
            request_of(text[:7], fourth, text[:3], prompt_logprobs=1, **common),
            request_of(text[:40], **common),
            request_of(text[:2], third, [7, 8] * 8, allowed_token_ids=[7, 8], **common),  # drafts guess its reply
        ]
        with in_process(self.model, context=0, enable_prefix_caching=False, max_num_tokens=512) as cluster:
            self.expected = [bits(start(cluster, each).result(120)) for each in self.requests]
        assert self.expected[0] != self.expected[1]

    def check(self, cluster):
        replies = [start(cluster, each) for each in self.requests]
        differing = [index for index, reply in enumerate(replies) if bits(reply.result(120)) != self.expected[index]]
        assert differing == []
        cluster.assert_idle()


@pytest.fixture(
    scope="module",
    params=[name if name in IN_CI else pytest.param(name, marks=pytest.mark.acceptance) for name in VISION_FAMILIES],
)
def family(request, tmp_path_factory):
    return Family(request.param, save_vision_model(tmp_path_factory.mktemp("model"), request.param))


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_tokens": 7, "kv_transport": "grpc"},
        pytest.param({"max_num_tokens": 1}, marks=pytest.mark.acceptance),
        pytest.param({"max_num_tokens": 90, "threads": 2, "async_scheduling": True}, marks=pytest.mark.acceptance),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.acceptance),
        pytest.param({"pipeline_parallel_size": 2, "max_num_tokens": 25}, marks=pytest.mark.acceptance),
    ],
    ids=str,
)
def test_batched_split_and_then_cached(family, settings):
    with in_process(family.model, **settings) as cluster:
        family.check(cluster)
        assert cluster.total("tiles_encoded", "context") == NUM_TILES
        assert cluster.total("kv_bytes_received", "generation") > 0
        with cluster.counting() as grew:
            family.check(cluster)
        assert grew["prompt_tokens_cached"] >= 2 * 128
        assert (grew["tiles_encoded"], cluster.total("pixel_bytes_received", "generation")) == (0, 0)


def test_drafted_and_preempted(family):
    settings = {"speculation": "suffix", "kv_blocks": 15, "max_model_len": 240, "enable_prefix_caching": False}
    with in_process(family.model, context=0, **settings) as cluster:
        family.check(cluster)
        assert cluster.total("drafts_accepted") > 0
        assert cluster.total("preemptions") > 0


def with_drafter(name, drafter, folder):
    """Save a model, and return its folder and the settings for its trained drafter."""
    if drafter == "eagle3":
        head = Eagle3(folder, save=partial(save_vision_model, family=name))
        return head.folder, head.settings
    target = save_vision_model(folder / "model", name)
    if drafter == "mtp":
        return target, Mtp(folder, name, target).settings
    settings = {"speculation": "draft", "draft_model": target}  # it is the model itself, but does not see the images
    return target, settings | {"draft": describe_draft(EngineConfig(**settings), describe(target))}


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("name", "drafter"), [("qwen3-vl", "draft"), ("gemma3", "draft"), ("qwen3-vl", "eagle3"), ("qwen3.5", "mtp")]
)
def test_with_a_trained_drafter(name, drafter, tmp_path):
    folder, settings = with_drafter(name, drafter, tmp_path)
    family = Family(name, folder)
    with in_process(family.model, kv_transport="grpc", max_num_tokens=25, **settings) as cluster:
        family.check(cluster)
        assert cluster.total("drafts_accepted") < cluster.total("drafts_proposed")
        assert cluster.total("drafts_accepted") > 0 or drafter == "mtp"  # a random head of 333 tokens is seldom right
        assert (cluster.total("failed_transfers"), cluster.total("pixel_bytes_received", "generation")) == (0, 0)
    with in_process(family.model, context=0, kv_blocks=15, max_model_len=240, **settings) as cluster:
        family.check(cluster)
        assert min(cluster.total("preemptions"), cluster.total("drafts_proposed")) > 0


@pytest.mark.acceptance
def test_beams_go_on_from_an_image_whose_blocks_left_early(family):
    with in_process(family.model, kv_transport="grpc", max_num_tokens=7) as cluster:
        runner = cluster.backends[0]._engine.runner
        forward = runner.forward
        request = family.requests[3]

        def end_after_a_transfer(chunks, drawn):
            if chunks[0].start + len(chunks[0].token_ids) == len(request.prompt_ids):
                wait_for(lambda: cluster.total("kv_bytes_early"))
            return forward(chunks, drawn)

        runner.forward = end_after_a_transfer
        reply = start(cluster, request).result(120)
        assert (bits(reply) == family.expected[3], num_recoveries(reply)) == (True, 0)
        assert cluster.total("prompt_tokens_computed", "generation") == 0


@pytest.mark.acceptance
def test_from_the_disk_of_an_earlier_cluster(family, tmp_path):
    with in_process(family.model, context=0, kv_cache_dir=tmp_path / "kv") as cluster:
        for request in family.requests[:2]:  # a crowd could evict a snapshot of recurrent state before it is written
            start(cluster, request).result(120)
        cluster.assert_idle()
        wait_for(lambda: cluster.total("disk_blocks_written") and not cluster.total("tier_backlog"))
    with in_process(family.model, context=0, kv_cache_dir=tmp_path / "kv") as cluster:
        for index in range(2):
            assert bits(start(cluster, family.requests[index]).result(120)) == family.expected[index]
        assert cluster.total("disk_blocks_loaded") > 0
        assert cluster.total("pixel_bytes_received") == 0


@pytest.mark.acceptance
@pytest.mark.parametrize("role", ["context", "generation"])
def test_after_a_worker_is_lost(family, role):
    settings = {"enable_prefix_caching": False, "max_num_tokens": 16, "router": {"restart_timeout": 60}}
    request = family.requests[0]
    position = len(request.prompt_ids) + (5 if role == "generation" else -60)
    with in_process(family.model, **settings) as cluster:
        runner = cluster.backends[role == "generation"]._engine.runner
        forward = runner.forward

        def lose_once(chunks, drawn):
            if chunks[0].start >= position:
                runner.forward = forward
                run(sever(cluster, role))
            return forward(chunks, drawn)

        runner.forward = lose_once
        reply = start(cluster, request).result(120)
        assert (bits(reply) == family.expected[0], num_recoveries(reply)) == (True, 1)
        assert cluster.total("tiles_encoded") == 2
