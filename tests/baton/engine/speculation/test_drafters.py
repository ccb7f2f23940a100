import pytest

from baton.engine.core.scheduler import Sequence
from baton.engine.speculation.drafters import DraftRequest, NgramDrafter
from baton.engine.speculation.pace import Pace


@pytest.mark.parametrize(
    ("token_ids", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], [3, 8, 1]),  # the longest match wins over the latest
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3, 4], []),
        ([1], []),
        ([1 << 8, 2 << 8, 0, 9, 1, 2], []),  # the same bytes, but across token boundaries
    ],
)
def test_ngram_drafts_continue_an_earlier_match(token_ids, drafts):
    (proposed,) = NgramDrafter().propose([DraftRequest(None, Sequence(token_ids), 3)])
    assert [draft.token_id for draft in proposed] == drafts


def test_drafting_backs_off_when_it_fails_and_grows_when_it_pays():
    pace = Pace()
    wasted = 0
    for _ in range(500):
        if count := pace.wanted():
            pace.record(count, 0, max_length=7)
            wasted += count
    assert wasted < 25
    for _ in range(50):
        if count := pace.wanted():
            pace.record(count, count, max_length=7)
    assert pace.wanted() == 7
