"""One sequence's drafts, and what is known of how often drafts like them come true."""

from typing import NamedTuple

import numpy as np

ROOT = -1  # the sequence's last token
FORCED = 0  # the kind of a token that a grammar forces; each drafter numbers its own kinds after it
_PRIOR_TRIALS = 4
_MAX_TRIALS = 256  # older ones fade


class Node(NamedTuple):
    """One draft. In a tree's list, it comes after its parent, and a parent's own guess is its first child."""

    token_id: int
    parent: int
    kind: int  # a drafter's word for how sure it is
    chance: float  # that the reply goes through it
    probabilities: np.ndarray | None = None  # what it was drawn from, for rejection sampling


class Odds:
    """Keeps, for each kind of draft, how often it was right when its parent was."""

    def __init__(self, priors: list[float]) -> None:
        self.rates = np.array([0.99, *priors])
        self._trials = [_PRIOR_TRIALS] * len(self.rates)

    def record(self, kind: int, is_right: bool) -> None:
        self._trials[kind] = trials = min(self._trials[kind] + 1, _MAX_TRIALS)
        self.rates[kind] += (is_right - self.rates[kind]) / trials

    def add(self, nodes: list[Node], parent: int, token_id: int, kind: int) -> int:
        """Add a node with its chance, and return its index."""
        chance = float(self.rates[kind]) * (1.0 if parent == ROOT else nodes[parent].chance)
        nodes.append(Node(token_id, parent, kind, chance))
        return len(nodes) - 1


def likeliest(nodes: list[Node], max_nodes: int, max_branches: int) -> list[int]:
    """Return the best tree within these limits, likeliest first. Every start of that list is a tree too."""
    kept: list[int] = []
    num_children = {ROOT: 0}
    num_branches = 1
    for index in sorted(range(len(nodes)), key=lambda index: -nodes[index].chance):
        parent = nodes[index].parent
        if len(kept) == max_nodes or parent not in num_children:
            continue
        if num_children[parent]:  # a second child starts a branch
            if num_branches >= max_branches:
                continue
            num_branches += 1
        num_children[parent] += 1
        num_children[index] = 0
        kept.append(index)
    return kept


def branches_of(nodes: list[Node], kept: list[int]) -> list[list[int]]:
    """Cut a tree into chains. The first goes on from the root, and each other forks from an earlier one."""
    branches: list[list[int]] = [[]]
    ending_in = {ROOT: branches[0]}
    for index in kept:
        if (branch := ending_in.pop(nodes[index].parent, None)) is None:
            branches.append(branch := [])
        branch.append(index)
        ending_in[index] = branch
    return branches
