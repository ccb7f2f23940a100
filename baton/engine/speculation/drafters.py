"""What the engine asks of a drafter, and the simplest one."""

from array import array
from typing import Any, NamedTuple

from baton.engine.core.tables import Sequence
from baton.engine.speculation.budget import Budget
from baton.engine.speculation.tree import ROOT, Node, Odds
from baton.models.caches import Cache
from baton.requests.builder import Request

_NGRAM_SIZES = (4, 3, 2)
_NGRAM_WINDOW = 8192  # tokens searched, so that the cost of a step does not grow with a long context


class DraftRequest(NamedTuple):
    request: Request
    sequence: Sequence  # a drafter's own cache has room for the drafts
    depth: int  # the most tokens on one path
    odds: Odds
    notes: dict[Any, Any]  # the drafter's own, kept as long as the request
    forced: list[int]  # by a grammar; the drafts go on from these
    room: int  # the tokens that it may still have


class Drafter:
    """Guesses the next tokens of sequences. `Drafting` calls it, in the engine's thread."""

    caches: tuple[Cache, ...] = ()  # its own, which come last in a sequence's tables
    priors: list[float]  # for each of its kinds of draft, a first guess of how often it is right
    catch_up_s = 0.0  # of the last `propose`: time spent on tokens from before the last step

    def propose(self, requests: list[DraftRequest], budget: Budget) -> list[list[Node]]:
        """Return a tree of drafts for each request."""
        raise NotImplementedError

    def finish(self, request: Request, sequence: Sequence, notes: dict[Any, Any]) -> None:
        """Learn from a sequence that has had its last token."""

    def compile(self) -> None:
        """Run its kernels once."""

    def copy_block(self, source: int, target: int) -> None:
        """Copy a block in the drafter's own cache."""

    def close(self) -> None:
        """End its threads."""


class NgramDrafter(Drafter):
    """Guesses that what followed the sequence's last few tokens before will follow them again."""

    def __init__(self) -> None:
        self.priors = [0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.9]  # by how many tokens match, drafts too, from two on

    def propose(self, requests: list[DraftRequest], budget: Budget) -> list[list[Node]]:
        trees: list[list[Node]] = [[] for _ in requests]
        for each, nodes in zip(requests, trees, strict=True):
            size, following = _continuation(each.sequence.token_ids[-_NGRAM_WINDOW:] + each.forced, each.depth)
            parent = ROOT
            for length, token_id in enumerate(following, size):
                parent = each.odds.add(nodes, parent, token_id, min(length - 1, len(self.priors)))
        return trees


def _continuation(window: list[int], count: int) -> tuple[int, list[int]]:
    """Find the window's last tokens earlier in it. Return how many match, and `count` tokens that followed them."""
    packed = array("i", window).tobytes()
    for size in _NGRAM_SIZES:
        at = len(packed) - 4
        while (at := packed.rfind(packed[-4 * size :], 0, at)) > 0 and at % 4:
            at += 4 * size - 1  # a match across token boundaries: look further back
        if at >= 0:
            following = window[at // 4 + size :]  # if it is short, the text is in a loop
            return size, (following[:count] * count)[:count]
    return 0, []
