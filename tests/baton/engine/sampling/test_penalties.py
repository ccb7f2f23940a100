import random
from collections import Counter

from baton.engine.sampling.penalties import SeenTokens


def as_dict(seen, token_ids):
    ids, counts = seen.count(token_ids)
    assert len(set(ids)) == len(ids)
    return dict(zip(ids.tolist(), counts.tolist(), strict=True))


def test_counts_are_those_of_the_whole_sequence_through_growth_and_forks():
    rng = random.Random(0)
    prompt = rng.choices(range(400), k=50)
    branches = [(SeenTokens(prompt), prompt.copy())]
    for _ in range(300):
        seen, token_ids = rng.choice(branches)
        token_ids += rng.choices(range(400), k=rng.randrange(9))
        assert as_dict(seen, token_ids) == dict.fromkeys(prompt, 0) | Counter(token_ids[50:])
        if rng.random() < 0.02:
            branches.append((seen.fork(), token_ids.copy()))
    assert len(branches) > 2


def test_a_step_reads_only_the_new_tokens():
    seen = SeenTokens([1, 2])
    seen.count([1, 2, 3])
    assert as_dict(seen, [None, None, None, 2]) == {1: 0, 2: 1, 3: 1}
