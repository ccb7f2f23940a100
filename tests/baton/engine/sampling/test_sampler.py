import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from baton import BatonError, InvalidRequestError, SamplingParams
from baton.engine.cpu.routines import CpuRoutines
from baton.engine.sampling import rejection, sampler
from baton.engine.sampling.penalties import Penalties
from baton.engine.sampling.routines import Edits
from baton.engine.sampling.sampler import Draw, Sampler
from tests.support.twins import TorchRoutines

STRATEGIES = [
    {"temperature": 0.7},
    {"top_k": 6},
    {"top_p": 0.8},
    {"temperature": 1.5, "top_k": 10, "top_p": 0.9},
    {"min_p": 0.1},
]


def padded(rows):
    rows = np.array(rows, np.float32, ndmin=2)
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 64)), constant_values=-np.inf)


def sample(logits, draws):
    return Sampler(CpuRoutines(logits.shape[1])).sample(logits, draws)


def filtered(row, params):
    """The distribution by transformers' own warpers, in TensorRT-LLM's order."""
    warpers = [transformers.TemperatureLogitsWarper(params.temperature), transformers.MinPLogitsWarper(params.min_p)]
    warpers += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k > 0 else []
    warpers += [transformers.TopPLogitsWarper(params.top_p)]
    return transformers.LogitsProcessorList(warpers)(None, torch.tensor(row).double()[None])[0].softmax(0).numpy()


def follows(token_ids, probabilities):
    """Pearson's test, with a bound that a right sampler passes all but about once in 100,000."""
    counts = np.bincount(token_ids, minlength=len(probabilities))
    expected = len(token_ids) * probabilities
    possible = expected > 0
    freedom = possible.sum() - 1
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    return not counts[~possible].any() and statistic < freedom + 5 * (2 * freedom) ** 0.5 + 10


def test_a_mixed_batch_equals_the_torch_twin():
    check_a_mixed_batch(sample, 100)


def check_a_mixed_batch(sample, num_rows):
    rng = random.Random(0)
    logits = padded(np.random.default_rng(0).normal(size=(num_rows, 1000)) * np.linspace(0.2, 8, num_rows)[:, None])
    draws = []
    for row in range(num_rows):
        options = rng.choice([*STRATEGIES, {"temperature": 0}, {"top_k": 5000}, {"top_k": 700, "top_p": 0.99}])
        params = SamplingParams(seed=row, logprobs=row % 4, logprobs_mode=rng.choice(["raw", "processed"]), **options)
        history = [rng.randrange(40) for _ in range(60)]
        edits = Edits((np.array([3, 9]), np.float32([4, -2])), [np.array([5])], rng.randbytes(100))
        penalties = Penalties(history[:20], 1.4, 0.3, -0.2)
        penalties.read(history)
        draws.append(Draw(num_rows - 1 - row, params, row % 3, row, *rng.choice([(edits, penalties), ()])))
    for ours, twin in zip(sample(logits, draws), Sampler(TorchRoutines()).sample(logits, draws), strict=True):
        assert ours.token_id == twin.token_id
        assert ours.logprob == pytest.approx(twin.logprob, abs=2e-5)
        assert ours.top_logprobs == (twin.top_logprobs and pytest.approx(twin.top_logprobs, abs=2e-5))


@pytest.mark.parametrize("options", STRATEGIES, ids=str)
@pytest.mark.parametrize("spread", [0.05, 3, 30])
def test_filters_keep_what_transformers_keeps(options, spread):
    row = np.random.default_rng(1).normal(size=5000).astype(np.float32) * spread
    params = SamplingParams(seed=0, **options)
    ours = Sampler(CpuRoutines(5000))
    ours.sample(padded(row), [Draw(0, params, 0, 0)])
    np.testing.assert_allclose(ours.distribution(0)[:5000], filtered(row, params), rtol=1e-4, atol=1e-30)


def test_penalties_follow_their_formulas():
    params = SamplingParams(seed=0)
    ours = Sampler(CpuRoutines(5))
    penalties = Penalties([0, 1], 2.0, 0.5, 0.25)
    penalties.read([0, 1, 1, 2, 2, 2, 3])
    ours.sample(padded([2, -1, 4, 1, 1]), [Draw(0, params, 0, 0, penalties=penalties)])
    expected = np.exp([2 / 2, -1 * 2 - 0.5 - 0.25, 4 / 2 - 0.5 - 0.75, 1 / 2 - 0.5 - 0.25, 1])
    np.testing.assert_allclose(ours.distribution(0)[:5], expected / expected.sum(), rtol=1e-6)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}], ids=str)
def test_greedy_ties_go_to_the_lowest_id(options):
    row = np.zeros(200)
    row[[70, 71, 150]] = 3
    draws = [Draw(0, SamplingParams(seed=seed, **options), 0, 0) for seed in range(20)]
    assert {each.token_id for each in sample(padded(row), draws)} == {70}


def test_a_bad_row_fails_alone():
    logits = padded([[0, 1, np.nan], [0, 1, np.inf], [-np.inf] * 3, [0, 90, 0]])
    for temperature in (0, 1):
        params = SamplingParams(seed=0, temperature=temperature, logprobs=1)
        nan, infinite, empty, good = sample(logits, [Draw(row, params, 0, 0) for row in range(4)])
        assert (type(nan), type(infinite), type(empty)) == (BatonError, BatonError, InvalidRequestError)
        assert good.token_id == 1


def test_each_strategy_is_sampled_in_one_call():
    calls = Counter()

    class Counting(CpuRoutines):
        def draw(self, strategy, slots, settings):
            calls[strategy] += 1
            super().draw(strategy, slots, settings)

    options = [
        {"temperature": t, "top_k": k, "top_p": p} for t in (0, 0.5, 2) for k in (0, 3, 9) for p in (0.3, 0.8, 1)
    ]
    Sampler(Counting(3)).sample(padded([1, 2, 3]), [Draw(0, SamplingParams(seed=0, **each), 0, 0) for each in options])
    assert list(calls.values()) == [1] * 5


ROW = np.random.default_rng(2).normal(size=90).astype(np.float32)


def many_draws(params, drafts=None):
    draws = [Draw(0, params, index % 7, index // 7, draft=drafts and drafts[index]) for index in range(20_000)]
    return [each.token_id for each in sample(padded(ROW), draws)]


@pytest.mark.parametrize("options", STRATEGIES, ids=str)
def test_draws_follow_the_distribution_unless_biased(options, monkeypatch):
    params = SamplingParams(seed=5, **options)
    assert follows(many_draws(params), filtered(ROW, params))
    fair = sampler.uniform
    monkeypatch.setattr(sampler, "uniform", lambda *key: fair(*key) ** 1.15)
    assert not follows(many_draws(params), filtered(ROW, params))


@pytest.mark.parametrize("certain", [False, True])
def test_rejection_sampling_keeps_the_distribution_unless_biased(certain, monkeypatch):
    params = SamplingParams(seed=6, top_p=0.9)
    rng = np.random.default_rng(3)
    proposal = np.pad(rng.dirichlet(np.ones(90)), (0, 38))
    drafts = [rejection.Draft(int(token_id), proposal) for token_id in rng.choice(128, 20_000, p=proposal)]
    if certain:
        drafts = [rejection.Draft(int(ROW.argmax()))] * 20_000
    token_ids = many_draws(params, drafts)
    assert follows(token_ids, filtered(ROW, params))
    assert token_ids != many_draws(params)
    fair = rejection.resolve
    monkeypatch.setattr(rejection, "resolve", lambda p, draft, accept, redraw: fair(p, draft, accept * 0.6, redraw))
    assert not follows(many_draws(params, drafts), filtered(ROW, params))
