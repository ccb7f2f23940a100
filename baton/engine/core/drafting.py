"""A step's drafts: which are checked, in which rows and blocks, and which of them the drawn tokens follow."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from baton.config import EngineConfig
from baton.engine.core.jobs import Job, Jobs
from baton.engine.core.scheduler import Scheduler, SequenceGroup, Work
from baton.engine.core.tables import BranchBlocks, Sequence
from baton.engine.runner import Chunk
from baton.engine.sampling.rejection import Draft
from baton.engine.speculation.budget import Budget
from baton.engine.speculation.drafters import Drafter, DraftRequest
from baton.engine.speculation.tree import FORCED, ROOT, Node, Odds, branches_of, likeliest

DRAFT_COUNTERS = "drafts_proposed", "drafts_accepted", "drafts_forced", "draft_branches_taken"
_FREE_ROWS = {"cpu": 12, "cuda": 128}  # first guesses of how many rows cost as much as reading the weights


@dataclass
class Tree:
    """One sequence's drafts in a step. Only those with a row are checked, but the odds learn from all of them.

    Say that the sequence ends in A, and the drafts are B C and B D E. The sequence's own chunk is then A B C, with
    rows 0 to 2. The side branch D E is a chunk with blocks of its own, and has rows 3 and 4.
    """

    nodes: list[Node]
    odds: Odds
    uses_rejection: bool
    chain: list[int] = field(default_factory=list)  # the tokens that go on in the sequence's own blocks
    sides: list[Chunk] = field(default_factory=list)  # their parents count from the sequence's own chunk
    rows: dict[int, int] = field(default_factory=lambda: {ROOT: 0})  # by node, among the sequence's logits
    branches: dict[int, BranchBlocks] = field(default_factory=dict)  # by their first node
    accepted: int = ROOT  # the last node that was accepted

    @property
    def row(self) -> int:
        """The next token is drawn from this row."""
        return self.rows[self.accepted]

    def add_drafts(self, chunks: list[Chunk]) -> int:
        """Add the drafts to a step's chunks, of which the last is the sequence's own. Return how many there are."""
        own_index = len(chunks) - 1
        own = chunks[own_index]
        chunks[own_index] = own._replace(
            token_ids=own.token_ids + self.chain,
            num_outputs=own.num_outputs + len(self.chain),
            num_drafts=len(self.chain),
        )
        for side in self.sides:
            parent = own_index + (side.parent or 0)
            chunks.append(side._replace(parent=parent, adapter=own.adapter, rope_shift=own.rope_shift))
        return len(self.rows) - 1

    def draft_to_resolve(self) -> Draft | None:
        """Return the drafter's own guess for the next token, if drafts are accepted by rejection sampling."""
        if self.uses_rejection:
            for node in self.nodes:
                if node.parent == self.accepted:
                    return Draft(node.token_id, node.probabilities)
        return None


class Drafting:
    """Owns the budget for drafts, their odds, and the drafter's notes on each job. Only the step calls it."""

    def __init__(
        self, drafter: Drafter, scheduler: Scheduler, jobs: Jobs, config: EngineConfig, counters: Counter[str]
    ) -> None:
        self._drafter = drafter
        self._scheduler = scheduler
        self._tables = scheduler.tables
        self._jobs = jobs
        self._counters = counters
        self._overlaps = config.overlaps
        self._uses_rejection = config.draft_acceptance == "rejection"
        self._max_drafts = config.max_draft_len
        self._max_branches = config.max_draft_branches if self._tables.holds_trees else 1
        repeats_accepted = not self._tables.holds_drafts
        self._budget = Budget(_FREE_ROWS[config.device], config.adaptive_drafts, repeats_accepted)
        # The odds are kept apart by whether a request is greedy, and whether it has a grammar.
        self._odds: dict[tuple[bool, bool], Odds] = defaultdict(lambda: Odds(drafter.priors))
        self._notes: WeakKeyDictionary[Job, dict[Any, Any]] = WeakKeyDictionary()
        self._catch_up_s = 0.0  # what the drafter has spent on catching up since it last gave drafts
        self._read_at = 0.0  # when the last step's tokens were read

    def wants_tokens(self, works: list[Work]) -> bool:
        """Tell whether the step after this one should wait for its tokens, to draft from them."""
        return self._budget.is_open and bool(_decoding(works))

    def propose(self, works: list[Work], is_ahead: bool) -> dict[SequenceGroup, Tree]:
        """Return the drafts for a step. A step that `is_ahead` of the last one's tokens has none."""
        groups = _decoding(works)
        if not groups:
            return {}
        self._budget.begin(sum(stop - sequence.num_computed for work in works for sequence, stop in work.stops))
        if is_ahead or not self._budget.is_open:
            return {}
        start = time.perf_counter()
        requests = {group: request for group in groups if (request := self._request(group))}
        proposals = self._drafter.propose(list(requests.values()), self._budget)
        trees = {
            group: Tree(_after_forced(request, nodes), request.odds, self._uses_rejection)
            for (group, request), nodes in zip(requests.items(), proposals, strict=True)
            if nodes or request.forced
        }
        chances = self._choose(trees)
        if self._overlaps:  # the device has been idle since the last tokens were read, which drafting is to blame for
            start = max(min(self._read_at, start), start - (self._budget.costs.unit_s or 0))
        self._settle(chances, time.perf_counter() - start, has_drafted=bool(trees))
        return trees

    def note_step_read(self, num_groups: int, chunks: list[Chunk], launched_at: float | None) -> None:
        """Learn what a step costs, now that its first tokens have been read."""
        self._read_at = time.perf_counter()
        if launched_at:
            num_rows = sum(len(chunk.token_ids) for chunk in chunks)
            self._budget.costs.record(num_groups, num_rows, self._read_at - launched_at)

    def follow(self, tree: Tree, group: SequenceGroup) -> bool:
        """Look for a sequence's new token in its tree. Return whether it was a checked draft, whose row is valid."""
        (sequence,) = group.sequences
        found = None
        for index, node in enumerate(tree.nodes):
            if node.parent == tree.accepted:
                is_right = node.token_id == sequence.token_ids[-1]
                tree.odds.record(node.kind, is_right)
                if is_right:
                    found = index
        if found is None or found not in tree.rows:
            self._tables.drop_branches(sequence)
            return False
        tree.accepted = found
        self._counters["drafts_accepted"] += 1
        if tree.nodes[found].kind == FORCED:
            self._counters["drafts_forced"] += 1
        if branch := tree.branches.get(found):
            self._tables.take_branch(sequence, branch)
            self._counters["draft_branches_taken"] += 1
        if self._tables.holds_drafts:
            self._scheduler.advance(group, sequence, len(sequence.token_ids))
        else:  # the next step computes the accepted drafts again
            sequence.num_checked = len(sequence.token_ids)
        return True

    def finish(self, job: Job, sequence: Sequence) -> None:
        self._drafter.finish(job.request, sequence, self._notes.setdefault(job, {}))

    def _request(self, group: SequenceGroup) -> DraftRequest | None:
        job = self._jobs.open[group.job_id]
        (sequence,) = group.sequences
        room = job.max_length - len(sequence.token_ids) - 1  # after the token that the step draws anyway
        depth = min(self._max_drafts, room)
        if self._drafter.caches:
            depth = self._scheduler.make_room_for_drafts(sequence, depth)
        if depth <= 0:
            return None
        constraints = job.constraints_of(sequence.choice)
        grammar = constraints.grammar if constraints else None
        forced = grammar.forced(sequence.token_ids, job.num_prompt)[:depth] if grammar else []
        odds = self._odds[job.request.params.greedy, grammar is not None]
        notes = self._notes.setdefault(job, {})
        return DraftRequest(job.request, sequence, depth - len(forced), odds, notes, forced, room)

    def _choose(self, trees: dict[SequenceGroup, Tree]) -> list[float]:
        """Lay out the drafts that are worth a row, and return their chances."""
        ranked = [
            (tree.nodes[index].chance, group, index)
            for group, tree in trees.items()
            for index in likeliest(tree.nodes, self._max_drafts, self._max_branches)
        ]
        ranked.sort(key=lambda each: -each[0])
        chosen: dict[SequenceGroup, list[int]] = defaultdict(list)
        for _, group, index in ranked[: self._budget.choose([chance for chance, _, _ in ranked])]:
            chosen[group].append(index)
        for group, kept in chosen.items():
            self._lay_out(trees[group], group.sequences[0], branches_of(trees[group].nodes, kept))
        chances = [tree.nodes[index].chance for tree in trees.values() for index in tree.rows if index != ROOT]
        self._counters["drafts_proposed"] += len(chances)
        return chances

    def _lay_out(self, tree: Tree, sequence: Sequence, branches: list[list[int]]) -> None:
        """Give each branch its rows and blocks, as far as there are blocks."""
        main, *others = branches
        main = main[: self._scheduler.make_room_for_drafts(sequence, len(main))]
        tree.chain = [tree.nodes[index].token_id for index in main]
        places = {ROOT: (0, len(sequence.token_ids) - 1)}  # each node's chunk and position

        def place(branch: list[int], start: int) -> None:
            for position, index in enumerate(branch, start):
                places[index] = len(tree.sides), position
                tree.rows[index] = len(tree.rows)

        place(main, len(sequence.token_ids))
        for branch in others:
            if (fork := places.get(tree.nodes[branch[0]].parent)) is None:
                continue
            parent, start = fork[0], fork[1] + 1
            if blocks := self._tables.open_branch(sequence, range(start, start + len(branch))):
                tables = blocks.tables(tree.sides[parent - 1].tables if parent else sequence.tables)
                token_ids = [tree.nodes[index].token_id for index in branch]
                tree.sides.append(Chunk(token_ids, start, tables, len(branch), len(branch), parent))
                tree.branches[branch[0]] = blocks
                place(branch, start)

    def _settle(self, chances: list[float], spent_s: float, has_drafted: bool) -> None:
        """Book the time of a `propose`. The time for catching up is booked once it has led to drafts."""
        self._catch_up_s += self._drafter.catch_up_s
        drafting_s = spent_s - self._drafter.catch_up_s
        if has_drafted:
            self._budget.settle(chances, drafting_s, self._catch_up_s)
            self._catch_up_s = 0.0
        else:
            self._budget.settle(chances, drafting_s)


def _decoding(works: list[Work]) -> list[SequenceGroup]:
    """Return the independent choices that draw a token in a step."""
    return [group for group, _, samples in works if samples and not (group.trunk or group.has_beams)]


def _after_forced(request: DraftRequest, drafts: list[Node]) -> list[Node]:
    """Return a tree that starts with the tokens that a grammar forces, and goes on with the drafts."""
    nodes: list[Node] = []
    last = ROOT
    for token_id in request.forced:
        last = request.odds.add(nodes, last, token_id, FORCED)
    if not nodes:
        return drafts
    return nodes + [
        each._replace(parent=each.parent + len(nodes), chance=each.chance * nodes[last].chance) for each in drafts
    ]
