"""Classic rejection sampling of drafts. It keeps the target's distribution, but not its bits."""

from typing import NamedTuple

import numpy as np


class Draft(NamedTuple):
    token_id: int
    probabilities: np.ndarray | None = None  # what it was drawn from; None if it was certain


def resolve(target: np.ndarray, draft: Draft, accept: float, redraw: float) -> int:
    """Keep the draft with probability target / draft, or else draw from what the draft undersupplies."""
    proposal = draft.probabilities
    if proposal is None:
        proposal = np.zeros_like(target)
        proposal[draft.token_id] = 1
    if accept * proposal[draft.token_id] < target[draft.token_id]:
        return draft.token_id
    running = np.cumsum(np.maximum(target - proposal, 0))
    return int(np.searchsorted(running, redraw * running[-1], "right")) if running[-1] > 0 else int(target.argmax())
