"""Seeded requests that draw from every option, and replies in a form that `==` compares bit for bit."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from baton import SamplingParams
from tests.support.models import END_ID, VOCAB_SIZE

GUIDES = [
    {"regex": "[a-f]{3,12}( [0-9]+)?"},
    {"choice": ["the fox", "the forest", "dog"]},
    {"json": {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}},
    {"json_object": True},
    {"grammar": 'start: "(" start ")" | "x"'},
]


def random_prompt(rng, length):
    return [rng.randrange(3, VOCAB_SIZE) for _ in range(length)]


def random_params(rng):
    def sometimes(chance, **options):
        if rng.random() < chance:
            fields.update({name: rng.choice(values) for name, values in options.items()})

    fields = {"seed": rng.randrange(3), "max_tokens": rng.choice([1, 2, 7, 20, 45])}
    if rng.random() < 0.2:
        sometimes(1, use_beam_search=[True], best_of=[2, 3], n=[1, 2], length_penalty=[0, 1, 2.0])
        sometimes(0.5, early_stopping=[True, "never"])
    else:
        sometimes(0.8, temperature=[0, 0, 0.3, 1.4])
        sometimes(0.3, top_k=[-1, 1, 5, 1000])
        sometimes(0.3, top_p=[0, 0.5, 0.95])
        sometimes(0.2, min_p=[0.05])
        sometimes(0.3, n=[1, 2, 3], best_of=[None, 3])
    sometimes(0.3, repetition_penalty=[0.7, 1.3], presence_penalty=[0, 0.5], frequency_penalty=[-1, 0.4])
    sometimes(0.3, logit_bias=[{END_ID: 5}, {7: 100}, {20: 8, 21: 8, 22: -100}])
    sometimes(0.2, bad=[["the"], ["Q R"]], bad_token_ids=[[], [30, 31]])
    sometimes(0.2, min_tokens=[1, fields["max_tokens"]])
    sometimes(0.3, stop=[["e"], ["th", "5"]], include_stop_str_in_output=[False, True])
    sometimes(0.2, stop_token_ids=[[40, 41, 42]], stop_token_sequences=[[[7, 7, 7]]])
    sometimes(0.6, logprobs=[0, 3], logprobs_mode=["raw", "processed"])
    sometimes(0.2, prompt_logprobs=[0, 2], echo=[False, True])
    sometimes(0.6, return_generation_logits=[True], logits_chunk_size=[None, 1, 3])
    sometimes(0.1, return_context_logits=[True])
    if "bad" not in fields:
        sometimes(0.2, guided_decoding=GUIDES)
    if "guided_decoding" not in fields:
        sometimes(0.4, ignore_eos=[True])
    return SamplingParams(**fields)


def random_requests(seed, count):
    rng = random.Random(seed)
    shared = random_prompt(rng, 40)
    requests = []
    for _ in range(count):
        start = shared if rng.random() < 0.3 else []
        requests.append((start + random_prompt(rng, rng.choice([1, 2, 15, 16, 17, 33, 70])), random_params(rng)))
    return requests


def bits(output):
    """All of a reply that must not depend on how it was served."""

    def raw(rows):
        return None if rows is None else (rows.shape, rows.tobytes())

    choices = [replace(each, generation_logits=raw(each.generation_logits)) for each in output.outputs]
    usage = replace(output.usage, cached_tokens=0, weights_version="", timeline=())
    return replace(output, request_id="", outputs=choices, context_logits=raw(output.context_logits), usage=usage)


def generate_together(client, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: client.generate(*request), requests))
