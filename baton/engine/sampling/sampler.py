"""The one sampler. It groups a step's rows by strategy, and samples each group in one call."""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from baton.engine.runner import Rows
from baton.engine.sampling import rejection
from baton.engine.sampling.penalties import Penalties
from baton.engine.sampling.routines import Edits, Later, Routines, Setting, Strategy
from baton.errors import BatonError, InvalidRequestError
from baton.outputs import Sample
from baton.params import SamplingParams

MAX_SLOTS = 256  # each takes a row of the vocabulary, so a larger step is sampled in batches of this size

_GREEDY = Strategy.GREEDY  # Python 3.11 is slow to find a member of an enum
_pack_key = struct.Struct("<4Q").pack


class Purpose(IntEnum):
    DRAW = 0
    ACCEPT_DRAFT = 1
    REDRAW = 2


def uniform(seed: int, choice: int, position: int, purpose: Purpose = Purpose.DRAW) -> float:
    """Return a random number in [0, 1). It is a pure function of the arguments, so no state has to travel."""
    digest = hashlib.blake2b(_pack_key(seed, choice, position, purpose), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) * 2.0**-53  # a float has 53 bits


@dataclass(eq=False, slots=True)
class Draw:
    """How to draw a sequence's next token. A sequence keeps one `Draw`, and updates it for each token."""

    row: int  # of the logits
    params: SamplingParams
    choice: int
    position: int  # among the generated tokens
    edits: Edits | None = None
    penalties: Penalties | None = None
    draft: rejection.Draft | None = None  # to resolve by rejection sampling
    # These follow from `params`.
    seed: int = field(init=False)
    strategy: Strategy = field(init=False)
    filters: tuple[float, float, float, float] = field(init=False)  # the start of a `Setting`
    needs_logprob: bool = field(init=False)

    def __post_init__(self) -> None:
        params = self.params
        assert params.seed is not None
        self.seed = params.seed
        self.strategy = _strategy_of(params)
        self.filters = float(params.temperature), float(params.min_p), float(params.top_k), float(params.top_p)
        self.needs_logprob = params.logprobs is not None or params.picks_best


def _strategy_of(params: SamplingParams) -> Strategy:
    if params.greedy:
        return Strategy.GREEDY
    if params.top_k > 0:
        return Strategy.TOP_K_TOP_P if params.top_p < 1 else Strategy.TOP_K
    return Strategy.TOP_P if params.top_p < 1 else Strategy.TEMPERATURE


class Drawn(NamedTuple):
    """The results of some draws, by the index of each draw."""

    token_ids: list[int]
    scored: dict[int, Sample]  # only for the draws that need logprobs
    errors: dict[int, BatonError]  # a draw that fails harms no other

    def sample(self, index: int, choice: int) -> Sample:
        return self.scored.get(index) or Sample(choice, self.token_ids[index])


class Drawing(NamedTuple):
    """Draws that are under way."""

    token_ids: list[Rows]  # on the device, one array for each batch
    results: Later[Drawn]


class Sampler:
    """Owns the slots of a device's routines. Only the engine's thread calls it."""

    def __init__(self, routines: Routines) -> None:
        self._routines = routines

    def compile(self, logits: Rows) -> None:
        """Run every routine once on a row of logits, so that no request waits for the compiler."""
        ids = np.zeros(1, np.int64)
        edits = Edits(bias=(ids, np.zeros(1, np.float32)), banned=[ids], allowed=b"\xff")
        greedy = Draw(0, SamplingParams(seed=0, temperature=0), 0, 0, edits, Penalties([0], 2.0, 0.0, 0.0))
        self.sample(logits, [greedy, Draw(0, SamplingParams(seed=0, logprobs=1), 0, 0)])

    def sample(self, logits: Rows, draws: list[Draw]) -> list[Sample | BatonError]:
        """Draw the tokens, and wait for them."""
        drawn = self.start(logits, draws).results()
        return [drawn.errors.get(index) or drawn.sample(index, draw.choice) for index, draw in enumerate(draws)]

    def start(self, logits: Rows, draws: list[Draw]) -> Drawing:
        """Queue all work that needs the logits. This waits for the device only to resolve drafts by rejection."""
        if 0 < len(draws) <= MAX_SLOTS:
            return self._start_batch(logits, draws)
        batches = [self._start_batch(logits, draws[at : at + MAX_SLOTS]) for at in range(0, len(draws), MAX_SLOTS)]

        def results() -> Drawn:
            whole = Drawn([], {}, {})
            for batch in batches:
                first = len(whole.token_ids)
                drawn = batch.results()
                whole.token_ids.extend(drawn.token_ids)
                whole.scored.update((first + slot, sample) for slot, sample in drawn.scored.items())
                whole.errors.update((first + slot, error) for slot, error in drawn.errors.items())
            return whole

        return Drawing([ids for batch in batches for ids in batch.token_ids], results)

    def _start_batch(self, logits: Rows, draws: list[Draw]) -> Drawing:
        routines = self._routines
        self._load(logits, [draw.row for draw in draws])
        to_score, with_drafts = self._draw(draws)
        on_device = routines.drawn(len(draws))
        read = routines.results(len(draws))
        resolved = self._resolve_drafts(draws, with_drafts, *read()) if with_drafts else None
        if to_score:
            raw = [slot for slot in to_score if draws[slot].params.logprobs_mode == "raw"]
            routines.load(logits, [draws[slot].row for slot in raw], raw)
            routines.log_softmax(to_score)
            counts = [draws[slot].params.logprobs or 0 for slot in to_score]
            add_logprobs = self._fetch_logprobs(to_score, resolved and [resolved[slot] for slot in to_score], counts)

        def results() -> Drawn:
            token_ids, peaks = read()
            token_ids = resolved or token_ids
            scored = {}
            if to_score:
                scored = {slot: Sample(draws[slot].choice, token_ids[slot]) for slot in to_score}
                add_logprobs(list(scored.values()))
            return Drawn(token_ids, scored, _errors(peaks))

        return Drawing([on_device], results)

    def _constrain(self, draws: list[Draw]) -> None:
        edits = {}
        penalties = {}
        for slot, draw in enumerate(draws):
            if draw.edits:
                edits[slot] = draw.edits
            if draw.penalties:
                penalties[slot] = draw.penalties
        if edits:  # these come first, because a penalty scales the biased logit
            self._routines.edit(edits)
        if penalties:
            self._routines.penalize(penalties)

    def _draw(self, draws: list[Draw]) -> tuple[list[int], list[int]]:
        """Draw in every loaded slot. Return the slots that need logprobs, and those that have a draft to resolve."""
        self._constrain(draws)
        by_strategy: dict[Strategy, tuple[list[int], list[Setting]]] = defaultdict(lambda: ([], []))
        to_score = []
        with_drafts = []
        for slot, draw in enumerate(draws):
            slots, settings = by_strategy[draw.strategy]
            slots.append(slot)
            if draw.strategy is not _GREEDY:
                temperature, min_p, top_k, top_p = draw.filters
                settings.append((temperature, min_p, top_k, top_p, uniform(draw.seed, draw.choice, draw.position)))
                if draw.draft:
                    with_drafts.append(slot)
            if draw.needs_logprob:
                to_score.append(slot)
        for strategy, (slots, settings) in by_strategy.items():
            self._routines.draw(strategy, slots, settings)
        return to_score, with_drafts

    def _resolve_drafts(self, draws: list[Draw], slots: list[int], drawn: list[int], peaks: list[float]) -> list[int]:
        """Return every draw's token, after rejection sampling in these slots."""
        token_ids = drawn.copy()
        for slot in slots:
            draw = draws[slot]
            if draw.draft and math.isfinite(peaks[slot]):
                accept = uniform(draw.seed, draw.choice, draw.position, Purpose.ACCEPT_DRAFT)
                redraw = uniform(draw.seed, draw.choice, draw.position, Purpose.REDRAW)
                token_ids[slot] = rejection.resolve(self._routines.probabilities(slot), draw.draft, accept, redraw)
        return token_ids

    def distribution(self, slot: int) -> np.ndarray:
        """Return the probabilities that the last `sample` drew its `slot`-th token from."""
        return self._routines.probabilities(slot)

    def score(self, logits: Rows, first_row: int, token_ids: list[int], num_top: int) -> list[Sample]:
        """Return the raw logprobs of given tokens, one for each row from `first_row` on."""
        samples = [Sample(0, token_id) for token_id in token_ids]
        for at in range(0, len(token_ids), MAX_SLOTS):
            batch = token_ids[at : at + MAX_SLOTS]
            slots = self._load_logprobs(logits, list(range(first_row + at, first_row + at + len(batch))))
            add_logprobs = self._fetch_logprobs(slots, batch, [num_top] * len(slots))
            add_logprobs(samples[at : at + MAX_SLOTS])
        return samples

    def candidates(
        self, logits: Rows, beams: list[Draw], scores: list[float], count: int, may_end: bool = False
    ) -> list[Sample]:
        """Return the `count` best ways to extend some beams by a token. As in transformers, edits apply to logprobs.

        Finding none is an error, unless the search `may_end`.
        """
        params = beams[0].params
        rows = [beam.row for beam in beams]
        slots = self._load_logprobs(logits, rows)
        self._constrain(beams)
        ids, values = self._routines.top(slots, count)()
        totals = (values + np.array(scores)[:, None]).ravel()
        best = [at for at in np.argsort(-totals, kind="stable")[:count].tolist() if totals[at] > -math.inf]
        if not (best or may_end):
            raise _error_for(-math.inf)
        samples = [Sample(at // count, int(ids.flat[at]), score=float(totals[at])) for at in best]
        if params.logprobs is not None and samples:
            if params.logprobs_mode == "raw":
                self._load(logits, rows)
            self._routines.log_softmax(slots)
            parents = [sample.choice for sample in samples]
            token_ids = [sample.token_id for sample in samples]
            add_logprobs = self._fetch_logprobs(parents, token_ids, [params.logprobs] * len(samples))
            add_logprobs(samples)
        return samples

    def _load(self, logits: Rows, rows: list[int]) -> list[int]:
        slots = list(range(len(rows)))
        self._routines.reserve(len(rows))
        self._routines.load(logits, rows, slots)
        return slots

    def _load_logprobs(self, logits: Rows, rows: list[int]) -> list[int]:
        """Put the rows' logprobs into slots, and return the slots. Raise if a row is not finite."""
        slots = self._load(logits, rows)
        self._routines.log_softmax(slots)
        _, peaks = self._routines.results(len(slots))()
        if errors := _errors(peaks):
            raise errors[min(errors)]
        return slots

    def _fetch_logprobs(
        self, slots: list[int], token_ids: list[int] | None, counts: list[int]
    ) -> Callable[[list[Sample]], None]:
        """Start to fetch from slots of logprobs each token's own, and its `count` likeliest.

        The returned function waits for them, and writes them into a sample for each slot.
        """
        logprobs = self._routines.values(slots, token_ids)
        with_top = list({slot: None for slot, count in zip(slots, counts, strict=True) if count})
        likeliest = self._routines.top(with_top, max(counts)) if with_top else None

        def add_logprobs(samples: list[Sample]) -> None:
            tops: dict[int, list[tuple[int, float]]] = {}
            if likeliest:
                ids, values = likeliest()
                for slot, *row in zip(with_top, ids.tolist(), values.tolist(), strict=True):
                    tops[slot] = [pair for pair in zip(*row, strict=True) if pair[1] > -math.inf]
            for slot, sample, count, logprob in zip(slots, samples, counts, logprobs(), strict=True):
                sample.logprob = logprob
                sample.top_logprobs = dict(tops[slot][:count]) if count else None

        return add_logprobs


def _errors(peaks: list[float]) -> dict[int, BatonError]:
    """Return an error for each slot whose largest logit is not finite."""
    if math.isfinite(sum(peaks)):
        return {}
    return {slot: _error_for(peak) for slot, peak in enumerate(peaks) if not math.isfinite(peak)}


def _error_for(peak: float) -> BatonError:
    if peak == -math.inf:
        return InvalidRequestError(
            "no token is allowed: bad words, allowed_token_ids, min_tokens and the grammar exclude them all"
        )
    return BatonError("the model's logits are not finite")
