"""How many drafts a step checks: those that give the most tokens a second, by the times of earlier steps."""

import math
from itertools import accumulate

MAX_DRAFTS = 256  # in one step
_OCTAVES = 16  # doublings of a step's rows that the costs tell apart
_MEMORY = 0.999  # of the evidence, from step to step
_WASTE = 0.005  # the share of all time that drafts which do not pay may take
_MAX_CREDIT = 0.5  # in steps
_MIN_CHANCE = 0.03
_DOUBT = 0.04  # off each chance: the drafts that just pay by their estimates are those whose estimates are too high
_HOPED_SAVING = 0.25  # of a sequence's time, by a drafter that has yet to catch up on it


class StepCosts:
    """How a step's time grows with its rows: for each doubling, the power of the rows that it follows.

    It learns only from two steps in a row with the same number of sequences. Their ratio does not depend on the
    length of the contexts, or on what else the machine does.
    """

    def __init__(self, free_rows: int) -> None:
        """Start from the guess that `free_rows` rows cost as much as reading the weights."""
        self._set([1 / (1 + free_rows / 2 ** (octave + 0.5)) for octave in range(_OCTAVES)])
        self._evidence = [0.0] * _OCTAVES  # how much of each doubling it has lately seen
        self._last = 0, 0, 0.0
        self.unit_s: float | None = None  # what a `relative` cost of 1 takes

    def relative(self, num_rows: float) -> float:
        """Return a step's cost against that of one row. With powers of 0.1 and 0.5, 4 rows cost 2 ** (0.1 + 0.5)."""
        octaves = min(math.log2(num_rows), _OCTAVES - 1)
        whole = int(octaves)
        return math.exp2(self._sums[whole] + self._powers[whole] * (octaves - whole))

    def record(self, num_sequences: int, num_rows: int, seconds: float) -> None:
        """Learn from a step. The doublings between its rows and the last step's share the error of the forecast."""
        unit_s = seconds / self.relative(num_rows)
        self.unit_s = 0.8 * self.unit_s + 0.2 * min(unit_s, 2 * self.unit_s) if self.unit_s else unit_s
        last_sequences, last_rows, last_s = self._last
        self._last = num_sequences, num_rows, seconds
        self._evidence = [_MEMORY * each for each in self._evidence]
        if num_sequences != last_sequences or num_rows == last_rows:
            return
        error = math.log2(seconds / self.relative(num_rows) / last_s * self.relative(last_rows))
        parts = [_part(num_rows, octave) - _part(last_rows, octave) for octave in range(_OCTAVES)]
        change = min(max(error, -0.5), 0.5) / (0.2 + sum(part * part for part in parts))
        changes = (change * part / min(1.5 + seen, 16) for part, seen in zip(parts, self._evidence, strict=True))
        self._set([min(max(power + each, 0.01), 1.2) for power, each in zip(self._powers, changes, strict=True)])
        self._evidence = [seen + abs(part) for seen, part in zip(self._evidence, parts, strict=True)]

    def evidence_near(self, num_rows: int) -> float:
        return self._evidence[min(int(math.log2(num_rows)), _OCTAVES - 1)]

    def _set(self, powers: list[float]) -> None:
        self._powers = powers
        self._sums = list(accumulate(powers, initial=0.0))


def _part(num_rows: int, octave: int) -> float:
    """Return how much of a doubling lies below `num_rows`. For 6 rows, that is all of 2 to 4, and 0.58 of 4 to 8."""
    return min(max(math.log2(num_rows) - octave, 0), 1)


class Budget:
    """Owns the costs, and a credit that keeps the time lost to drafting small. Without credit, no drafter is asked.

    If it is not `adaptive`, every draft is worth checking.
    """

    def __init__(self, free_rows: int, adaptive: bool = True, repeats_accepted: bool = False) -> None:
        """A model with recurrent state `repeats_accepted` drafts in its next step."""
        self.costs = StepCosts(free_rows)
        self._adaptive = adaptive
        self._repeats_accepted = repeats_accepted
        self._credit = _MAX_CREDIT
        self._num_rows = 1
        self._until_trial = 0.0  # steps
        self._tries_more = False

    @property
    def is_open(self) -> bool:
        return self._credit >= 0

    @property
    def least_chance(self) -> float:
        """Drafts well below what even a first one needs to pay are not worth proposing."""
        growth = self.costs.relative(self._num_rows + 1) / self.costs.relative(self._num_rows) - 1
        return max(0.6 * growth * self._num_rows, _MIN_CHANCE) if self._adaptive else 0.0

    def begin(self, num_rows: int) -> None:
        """Start a step that has `num_rows` rows without drafts."""
        self._num_rows = num_rows
        self._credit = min(self._credit + _WASTE, _MAX_CREDIT)

    def choose(self, chances: list[float]) -> int:
        """Return how many drafts to check. Their chances are sorted from the likeliest on."""
        chances = chances[:MAX_DRAFTS]
        if not self._adaptive:
            return len(chances)
        totals = accumulate((chance - _DOUBT for chance in chances), initial=0.0)
        speeds = [self._speed(count, total) for count, total in enumerate(totals)]
        best = speeds.index(max(speeds))
        self._until_trial -= 1
        if self._until_trial > 0 or not chances:
            return best
        # Steps that were all of one size would teach nothing, so now and then it tries one of another.
        self._until_trial = 3 + 3 * self.costs.evidence_near(self._num_rows + best)
        self._tries_more = not best or (best < len(chances) and not self._tries_more)
        change = (self._num_rows + best + 2) // 3
        return min(best + change, len(chances)) if self._tries_more else max(best - change, 0)

    def pays(self, chances: list[float], more: list[float], spent_s: float, more_s: float) -> bool:
        """Tell whether a drafter should take `more_s` for `more` drafts."""
        with_more = self._speed(len(chances) + len(more), sum(chances) + sum(more), spent_s + more_s)
        return not self._adaptive or with_more > self._speed(len(chances), sum(chances), spent_s)

    def affords(self, catch_up_s: float, num_tokens: int) -> bool:
        """Tell whether drafts for a sequence with so many tokens to go could make up for that time."""
        if not (self._adaptive and self.costs.unit_s):
            return True
        token_s = self.costs.unit_s * self.costs.relative(self._num_rows) / self._num_rows
        return catch_up_s < _HOPED_SAVING * num_tokens * token_s

    def settle(self, chances: list[float], spent_s: float, catch_up_s: float = 0.0) -> None:
        """Book what this step's drafts are expected to save, less the time that getting them has cost.

        Catching up is paid once, so it counts only if the drafts that it led to are useless.
        """
        if self._adaptive and self.costs.unit_s:
            num_steps = 1 + sum(chances) / self._num_rows
            saved = num_steps * (1 - 1 / self._speed(len(chances), sum(chances), spent_s))
            wasted = catch_up_s / (self.costs.unit_s * self.costs.relative(self._num_rows)) if saved <= 0 else 0
            self._credit = min(self._credit + max(saved, -1) - wasted, _MAX_CREDIT)  # one slow step may be a hiccup

    def _speed(self, num_drafts: int, num_accepted: float, drafting_s: float = 0.0) -> float:
        """Return a step's tokens a second, against those of the same step without drafts."""
        costs = self.costs
        num_repeated = num_accepted if self._repeats_accepted else 0
        cost = costs.relative(self._num_rows + num_drafts + num_repeated)
        if costs.unit_s:
            cost += drafting_s / costs.unit_s
        return (1 + num_accepted / self._num_rows) * costs.relative(self._num_rows) / cost
