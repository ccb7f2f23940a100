"""Chats with pictures through a split cluster, against transformers' own processor and model in float32."""

from pathlib import Path

import numpy as np
import pytest

from baton.models.hub import describe
from tests.support.clusters import in_process, served
from tests.support.image_chats import said
from tests.support.vision import REAL_VISION_MODEL, VISION_FAMILIES, VisionReference, draw_picture, save_vision_model

NUM_TOKENS = 16
SIZES = [(640, 480), (96, 96), (1920, 1080), (300, 900), (1000, 130), (511, 513), (33, 21), (2400, 600), (200, 750)]
PICTURES = [draw_picture(seed, *size) for seed, size in enumerate([*SIZES, SIZES[0]])]
# Each turn is a role and its parts. A number stands for one of the pictures.
CHATS = [
    [("user", 0, "What is in this picture?")],
    [("user", 9, "What is in this picture?")],  # its tokens are those of the first chat
    [("user", "Describe the colours.", 1)],
    [("user", 2, "How many shapes are there?")],
    [("user", 3, 4, "How do the two pictures differ?")],
    [("system", "Answer briefly."), ("user", "Look: ", 5, " What is the largest shape?")],
    [("user", 6, "What is this?"), ("assistant", "Some shapes."), ("user", "And these?", 7, " and ", 8)],
]


def with_pictures(turns):
    return [(role, [PICTURES[each] if isinstance(each, int) else each for each in parts]) for role, *parts in turns]


def as_transformers_takes(turns):
    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}

    return [{"role": role, "content": list(map(part, parts))} for role, parts in turns]


def greedy_reply(reference, inputs):
    """Return transformers' tokens and their logprobs. No end id stops it."""
    made = reference.model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=NUM_TOKENS,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return made.sequences[0, -NUM_TOKENS:].tolist(), [row.log_softmax(-1).max().item() for row in made.logits]


def check_every_chat(cluster, reference):
    replies = set()
    with cluster.counting("context") as of_context, cluster.counting("generation") as of_generation:
        for turns in map(with_pictures, CHATS):
            messages = [said(role, *parts) for role, parts in turns]
            settings = {"max_tokens": NUM_TOKENS, "ignore_eos": True, "temperature": 0, "logprobs": 0}
            (choice,) = cluster.client.chat(messages, return_token_ids=True, **settings).outputs
            inputs = reference.inputs(as_transformers_takes(turns))
            assert choice.message["prompt_token_ids"] == inputs["input_ids"][0].tolist()

            token_ids, logprobs = greedy_reply(reference, inputs)
            assert choice.token_ids == token_ids
            np.testing.assert_allclose(choice.logprobs, logprobs, atol=2e-3)
            replies.add(tuple(choice.logprobs))
    assert len(replies) == len(CHATS)
    assert of_context["tiles_encoded"] >= len(PICTURES)
    assert of_generation["kv_bytes_received"] > 0 == of_generation["pixel_bytes_received"]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_tiny_checkpoint_gives_transformers_greedy_tokens(tmp_path, family):
    folder = save_vision_model(tmp_path, family)
    with in_process(describe(folder), compute_dtype="float32", kv_dtype="float32") as cluster:
        check_every_chat(cluster, VisionReference(folder))


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_the_real_model_gives_transformers_greedy_tokens():
    with served(REAL_VISION_MODEL, "--compute-dtype", "float32", "--kv-dtype", "float32") as cluster:
        folder = Path(describe(REAL_VISION_MODEL).weight_files[0]).parent
        check_every_chat(cluster, VisionReference(folder))
