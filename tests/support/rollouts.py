"""A cluster's rollouts, and the batches that trainers make of them."""

import random
from typing import NamedTuple

import torch

from baton import SamplingParams
from baton.trainers import exact
from tests.support.workloads import random_prompt

PAD_ID = 7


class Rollout(NamedTuple):
    token_ids: list[int]  # the prompt's, and then the reply's
    logprobs: list[float]  # the sampler's, of the reply


def roll_out(cluster, lengths=(70, 3, 33), max_tokens=9, temperature=0.7, model=None):
    rollouts = []
    for seed, length in enumerate(lengths):
        prompt = random_prompt(random.Random(seed), length)
        params = SamplingParams(
            seed=seed,
            max_tokens=max_tokens + seed,
            ignore_eos=True,
            temperature=temperature,
            logprobs=0,
            logprobs_mode="raw" if temperature == 1 else "processed",
        )
        (output,) = cluster.client.generate(prompt, params, model=model).outputs
        assert len(output.logprobs) == max_tokens + seed
        rollouts.append(Rollout(prompt + output.token_ids, output.logprobs))
    return rollouts


def padded_logprobs(model, rollouts, temperature=0.7):
    """Pad as TRL does: prompts on the left, and replies on the right. Return each reply's logprobs."""
    longest_prompt = max(len(ids) - len(logprobs) for ids, logprobs in rollouts)
    width = longest_prompt + max(len(each.logprobs) for each in rollouts)
    input_ids = torch.full((len(rollouts), width), PAD_ID)
    mask = torch.zeros_like(input_ids)
    for row, (ids, logprobs) in enumerate(rollouts):
        stop = longest_prompt + len(logprobs)
        input_ids[row, stop - len(ids) : stop] = torch.tensor(ids)
        mask[row, stop - len(ids) : stop] = 1
    device = next(model.parameters()).device
    scores = exact.logprobs(model, input_ids.to(device), mask.to(device), temperature=temperature)
    assert scores.shape == (len(rollouts), width - 1)
    assert not scores.cpu()[(mask[:, 1:] & mask[:, :-1]) == 0].any()
    return [
        row[longest_prompt - 1 :][: len(each.logprobs)].tolist() for row, each in zip(scores, rollouts, strict=True)
    ]


def packed_logprobs(model, rollouts, temperature=0.7):
    """Pack as verl does: one row, whose positions start again with each sequence. Return each reply's logprobs."""
    input_ids = torch.tensor([[token_id for each in rollouts for token_id in each.token_ids]])
    position_ids = torch.cat([torch.arange(len(each.token_ids)) for each in rollouts])[None]
    scores = exact.logprobs(model, input_ids, position_ids=position_ids, temperature=temperature)[0].tolist()
    found = []
    stop = -1
    for ids, logprobs in rollouts:
        stop += len(ids)
        found.append(scores[stop - len(logprobs) : stop])
        assert scores[stop : stop + 1] in ([], [0])  # the next sequence's first token
    return found


def sampled(rollouts):
    return [each.logprobs for each in rollouts]
