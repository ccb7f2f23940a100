"""What the drafters without weights propose, and which of it the budget checks."""

import random

import pytest

from baton.config import EngineConfig
from baton.engine.core.tables import Sequence
from baton.engine.speculation.budget import Budget
from baton.engine.speculation.drafters import DraftRequest, NgramDrafter
from baton.engine.speculation.suffix import SuffixDrafter
from baton.engine.speculation.tree import ROOT, Node, Odds, branches_of, likeliest
from baton.params import SamplingParams
from baton.requests.builder import Request


def request_of(prompt_ids, salt=None, adapter=""):
    return Request("id", prompt_ids, SamplingParams(cache_salt=salt), adapter=adapter)


def paths(drafter, request, reply=(), depth=3, choice=0, notes=None, forced=()):
    """From the root to each leaf, in the order in which the leaves were proposed."""
    sequence = Sequence([*request.prompt_ids, *reply], choice)
    asked = DraftRequest(
        request, sequence, depth, Odds(drafter.priors), {} if notes is None else notes, list(forced), 99
    )
    (nodes,) = drafter.propose([asked], Budget(16, adaptive=False))
    found = {ROOT: []}
    for index, node in enumerate(nodes):
        found[index] = [*found[node.parent], node.token_id]
    return [found[index] for index in range(len(nodes)) if all(node.parent != index for node in nodes)]


@pytest.mark.parametrize(
    ("token_ids", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [[3, 4, 5]]),
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], [[3, 8, 1]]),  # the longest match wins over the latest
        ([5, 6, 5, 6], [[5, 6, 5]]),
        ([1, 2, 3, 4], []),
        ([1], []),
        ([1 << 8, 2 << 8, 0, 9, 1, 2], []),  # the same bytes, but across token boundaries
    ],
)
def test_ngram_drafts_continue_an_earlier_match(token_ids, drafts):
    assert paths(NgramDrafter(), request_of(token_ids)) == drafts


def test_suffix_drafts_rank_continuations_by_how_often_they_followed():
    text = [10, 1, 2, 3, 4, 11, 1, 2, 3, 4, 12, 1, 2, 3, 5, 13, 1, 2, 3, 4, 14, 1, 2, 6, 7, 15, 1, 2]
    assert paths(SuffixDrafter(EngineConfig()), request_of(text), depth=1) == [[3], [6]]
    assert paths(SuffixDrafter(EngineConfig()), request_of(text), depth=1, forced=[3]) == [[4], [5]]
    assert sorted(paths(SuffixDrafter(EngineConfig()), request_of(text), depth=2)) == [[3, 4], [3, 5], [6, 7]]


def test_a_long_match_is_found_behind_many_short_ones():
    rng = random.Random(0)
    noise = [each for _ in range(500) for each in (rng.randrange(100, 999), 7, 8, rng.randrange(100, 999))]
    text = [*range(1, 12), *noise, *range(1, 9)]
    assert paths(SuffixDrafter(EngineConfig(max_draft_len=3)), request_of(text)) == [[9, 10, 11]]


def test_siblings_and_earlier_replies_are_drafts_only_under_one_salt():
    drafter = SuffixDrafter(EngineConfig())
    first, notes = request_of([1, 2], "a"), {}
    paths(drafter, first, [3, 4], notes=notes)
    paths(drafter, first, [3], choice=1, notes=notes)
    drafter.finish(first, Sequence([1, 2, 3, 4, 5, 6]), notes)
    assert paths(drafter, first, [3], choice=1, notes=notes) == [[4, 5, 6]]
    assert paths(drafter, request_of([9, 3, 4], "a")) == [[5, 6]]
    assert paths(drafter, request_of([9, 3, 4], "b")) == paths(drafter, request_of([9, 3, 4])) == []
    private = SuffixDrafter(EngineConfig(enable_prefix_caching=False))
    private.finish(first, Sequence([1, 2, 3, 4, 5, 6]), {})
    assert paths(private, request_of([9, 3, 4], "a")) == []


@pytest.mark.parametrize("adapter", ["", "digest"])
def test_a_request_without_a_salt_drafts_only_from_its_own_text(adapter):
    drafter = SuffixDrafter(EngineConfig())
    first = request_of([1, 2, 3], adapter=adapter)
    notes = {}
    drafter.finish(first, Sequence([1, 2, 3, 4, 5, 6]), notes)
    assert paths(drafter, first, [4], choice=1, notes=notes) == [[5, 6]]
    assert paths(drafter, request_of([1, 2, 3], adapter=adapter), [4]) == []
    assert paths(drafter, request_of([9, 1, 2], adapter=adapter)) == []
    assert paths(drafter, request_of([1, 2, 7], adapter=adapter), [8, 1, 2], depth=2) == [[7, 8]]


def test_the_index_forgets_its_oldest_tokens_and_never_invents_a_continuation():
    rng = random.Random(0)
    drafter = SuffixDrafter(EngineConfig(), num_entries=256)
    drafter.finish(request_of([900], "a"), Sequence([900, 901, 902, 903]), {})
    assert paths(drafter, request_of([900, 901], "a")) == [[902, 903]]
    texts = []
    num_paths = 0
    for _ in range(60):
        texts.append(bytes(text := rng.choices(range(6), k=20)))
        for path in paths(drafter, request_of(text, "a"), depth=6):
            assert any(bytes([text[-1], *path]) in each for each in texts[-13:])
            num_paths += 1
    assert num_paths > 300
    assert paths(drafter, request_of([900, 901], "a")) == []


def test_a_tree_is_cut_to_its_likeliest_nodes_and_branches():
    shape = [(ROOT, 0.6), (ROOT, 0.3), (ROOT, 0.1), (0, 0.35), (0, 0.2), (1, 0.25), (2, 0.09)]
    nodes = [Node(0, parent, 1, chance) for parent, chance in shape]
    assert likeliest(nodes, 9, 1) == [0, 3]
    assert likeliest(nodes, 9, 2) == [0, 3, 1, 5]
    assert likeliest(nodes, 3, 9) == [0, 3, 1]
    assert branches_of(nodes, likeliest(nodes, 9, 9)) == [[0, 3], [1, 5], [4], [2, 6]]


def test_odds_follow_what_comes_true():
    rng = random.Random(0)
    odds = Odds([0.9, 0.1])
    for _ in range(600):
        odds.record(1, rng.random() < 0.3)
    assert odds.rates[1:].tolist() == pytest.approx([0.3, 0.1], abs=0.06)


def simulated_speed(step_s, num_sequences, rate, drafting_s=0.0):
    """Tokens a second against no drafts, with chains of 12 on offer, on a machine whose own speed drifts."""
    rng = random.Random(0)
    budget = Budget(16)
    num_tokens = seconds = 0
    for step in range(3000):
        slowness = 1 + step // 100 % 3
        budget.begin(num_sequences)
        chances = []
        if budget.is_open:
            offered = [rate * rng.uniform(0.8, 1) for _ in range(num_sequences)]
            chances = sorted((each**depth for each in offered for depth in range(1, 13)), reverse=True)
            chances = chances[: budget.choose(chances)]
            budget.settle(chances, slowness * drafting_s)
            seconds += drafting_s
        budget.costs.record(
            num_sequences, rows := num_sequences + len(chances), slowness * step_s(rows) * rng.gauss(1, 0.03)
        )
        seconds += step_s(rows)
        num_tokens += num_sequences + sum(chances)
    return num_tokens / seconds * step_s(num_sequences) / num_sequences


@pytest.mark.parametrize("free_rows", [0.5, 8, 200])
@pytest.mark.parametrize("num_sequences", [1, 16])
@pytest.mark.parametrize("rate", [0.15, 0.6, 0.95])
def test_the_budget_comes_close_to_the_best_fixed_length_on_any_machine(free_rows, num_sequences, rate):
    def step_s(num_rows):
        return 0.001 * (free_rows + num_rows)

    best = max(
        sum((0.9 * rate) ** depth for depth in range(length)) * step_s(num_sequences) / step_s(num_sequences * length)
        for length in range(1, 14)
    )
    assert simulated_speed(step_s, num_sequences, rate) > 0.96 * best


def test_a_drafter_that_costs_more_than_it_saves_is_seldom_asked():
    assert simulated_speed(lambda rows: 0.001 * (8 + rows), 1, 0.05, drafting_s=0.003) > 0.99


def test_catching_up_must_fit_the_rest_of_the_reply_and_counts_against_useless_drafts():
    budget = Budget(16)
    budget.costs.record(1, 1, 0.01)
    budget.begin(1)
    assert (budget.affords(0.5, num_tokens=1000), budget.affords(0.5, num_tokens=20)) == (True, False)
    budget.settle([0.8], 0.001, catch_up_s=0.5)
    assert budget.is_open
    budget.settle([0.01], 0.001, catch_up_s=0.5)
    num_steps = 0
    while not budget.is_open:
        budget.begin(1)
        num_steps += 1
    assert 0.5 / (num_steps * 0.01) == pytest.approx(0.005, rel=0.1)
