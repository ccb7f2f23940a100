import random
from collections import Counter

import numpy as np
import pytest
import torch

from baton.engine.sampling.penalties import Penalties
from baton.engine.torch.routines import CudaRoutines


def as_dict(seen, token_ids):
    seen.read(token_ids)
    assert len(set(seen.token_ids)) == len(seen.token_ids)
    return dict(zip(seen.token_ids, seen.counts, strict=True))


def test_counts_are_those_of_the_whole_sequence_through_growth_and_forks():
    rng = random.Random(0)
    prompt = rng.choices(range(400), k=50)
    branches = [(Penalties(prompt, 2, 0, 0), prompt.copy())]
    for _ in range(300):
        seen, token_ids = rng.choice(branches)
        token_ids += rng.choices(range(400), k=rng.randrange(9))
        assert as_dict(seen, token_ids) == dict.fromkeys(prompt, 0) | Counter(token_ids[50:])
        if rng.random() < 0.02:
            branches.append((seen.fork(), token_ids.copy()))
    assert len(branches) > 2


def test_a_step_reads_only_the_new_tokens():
    seen = Penalties([1, 2], 2, 0, 0)
    seen.read([1, 2, 3])
    assert as_dict(seen, [None, None, None, 2]) == {1: 0, 2: 1, 3: 1}


def test_the_copy_on_a_device_follows_sequences_that_come_pause_fork_and_end():
    rng = random.Random(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    routines = CudaRoutines(50, device)
    routines.reserve(8)
    logits = np.random.default_rng(0).normal(size=(8, 50)).astype(np.float32)
    live = []
    sizes = []
    for _ in range(200):
        if len(live) == 8 or (live and rng.random() < 0.1):
            del live[rng.randrange(len(live))]
        if live and rng.random() < 0.1:
            parent, num_prompt, token_ids = rng.choice(live)
            live.append((parent.fork(), num_prompt, token_ids.copy()))
        elif not live or rng.random() < 0.2:
            prompt = rng.choices(range(50), k=rng.randrange(1, 30))
            live.append((Penalties(prompt, rng.choice([1, 1.3]), rng.uniform(-1, 1), 0.1), len(prompt), prompt))
        sampled = rng.sample(live, rng.randint(1, len(live)))
        expected = logits.copy()
        for row, (each, num_prompt, token_ids) in zip(expected, sampled, strict=False):
            token_ids += rng.choices(range(50), k=rng.randrange(3))
            each.read(token_ids)
            for token_id in set(token_ids):
                count = token_ids[num_prompt:].count(token_id)
                factor = np.float32(each.repetition)
                scaled = row[token_id] / factor if row[token_id] > 0 else row[token_id] * factor
                row[token_id] = scaled - np.float32(each.frequency * count + each.presence * (count > 0))
        routines.load(torch.from_numpy(logits).to(device), list(range(8)), list(range(8)))
        routines.penalize({slot: each for slot, (each, _, _) in enumerate(sampled)})
        assert np.array_equal(routines._work[:8].cpu().numpy(), expected)
        sizes.append(routines._seen._size)
    assert sizes != sorted(sizes), "the columns of ended sequences were never dropped"


def test_an_upload_that_fails_harms_no_later_step(monkeypatch):
    routines = CudaRoutines(4, torch.device("cpu"))
    routines.reserve(2)
    paused, failed = Penalties([0, 1, 2], 2, 0, 0), Penalties([3], 2, 0, 0)

    def penalized(*sequences):
        routines.load(torch.ones(2, 4), [0, 1], [0, 1])
        routines.penalize(dict(enumerate(sequences)))
        return routines._work[: len(sequences)].tolist()

    penalized(paused)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("baton.engine.torch.routines.upload", lambda *_: 1 / 0)
        penalized(failed)
    assert penalized(paused, failed) == [[0.5, 0.5, 0.5, 1], [1, 1, 1, 0.5]]
