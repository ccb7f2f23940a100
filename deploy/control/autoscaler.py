"""Working out from a cluster's status how many workers of each role it needs.

This changes nothing itself, so `baton plan` can use it too. `autoscaling.py` acts on its decisions.
The cluster grows as soon as a worker is missing. It shrinks only to the most workers that were needed during
`scale_down_delay`, which keeps it from flapping.
"""

import math
from collections import Counter, deque
from typing import Any, NamedTuple

from baton.config import ROLES, AutoscalingConfig, Role

INTERVAL_S = 2.0
# `benchmarks/autoscaling.py` shows the effect of these times and shares on a simulated load.
_LOAD_WINDOW_S = 12  # the load is the mean over this long
_BLIND_S = 10  # after a longer gap between two calls, nobody knows what was needed meanwhile
_SWITCH_DELAY_S = 30  # a switch is quick to take back, so it waits less than a worker that is to leave
_CATCH_UP_S = 30  # prompts that have piled up should be read within this long
_STEP_MEMORY_S = 60  # a step's time that is this old counts 1/e as much as a new one
_ROOM_MEMORY_S = 600  # for this long, the number of replies at which requests last queued counts as a worker's room
_MARGIN = 0.85  # the share that may be used of a worker's time, of its room, and of the limit for a token
_POOL_SHARE = 0.7  # of a pool that may be in use, since the router also reserves blocks for replies to grow
_COUNTERS = "busy_us", "prompts_read", "steps", "tokens_generated"

Status = dict[str, Any]


class Decision(NamedTuple):
    """A decision switches roles, adds workers or removes them, and never does two of these."""

    counts: dict[Role, int]
    reason: str


class _Need(NamedTuple):
    workers: float
    reason: str


class _StepTimes:
    """Fits a line through the recent times of a decoding step against the size of its batch, by least squares."""

    def __init__(self) -> None:
        self._sums = [0.0] * 5  # of 1, size, time, size * size and size * time

    def forget(self, elapsed_s: float) -> None:
        self._sums = [each * math.exp(-elapsed_s / _STEP_MEMORY_S) for each in self._sums]

    def add(self, size: float, step_s: float) -> None:
        terms = 1, size, step_s, size * size, size * step_s
        self._sums = [total + term for total, term in zip(self._sums, terms, strict=True)]

    def largest_batch(self, limit_s: float) -> float:
        """Return the batch whose step would take `limit_s`."""
        if not self._sums[0]:
            return math.inf
        _, size, step_s, square, product = (each / self._sums[0] for each in self._sums)
        guess = step_s / size / 2  # until batches of several sizes have been seen, half of a step counts as fixed
        doubt = (size / 10) ** 2
        slope = (product - size * step_s + doubt * guess) / (square - size * size + doubt)
        return max(size + (limit_s - step_s) / min(max(slope, guess / 20), 2 * guess), 1)


class Autoscaler:
    """Keeps the recent history of a cluster's load. Call `decide` every `INTERVAL_S`, or later after a change."""

    def __init__(self) -> None:
        self._then: float | None = None
        self._counters: dict[tuple[int, str], Status] = {}  # of each process, at the last call
        self._work: dict[Role, deque[tuple[float, float, Counter[str]]]] = {role: deque() for role in ROLES}
        self._wishes: dict[Role, deque[tuple[float, int]]] = {role: deque() for role in ROLES}
        self._watching_since = math.inf
        self._step_times = _StepTimes()
        self._room = math.inf, 0.0  # the sequences that a worker had when requests last queued, and when

    def decide(self, now: float, status: Status, limits: AutoscalingConfig, may_switch: bool) -> Decision | None:
        if any(worker["state"] != "ready" for worker in status["workers"]):
            return None  # the load is not typical while the others do a missing worker's share
        workers = {role: [each for each in status["workers"] if each["role"] == role] for role in ROLES}
        if self._then is None or now - self._then > _BLIND_S:
            self._watching_since = now
        if not self._note_work(now, status["workers"]):
            return None
        num_open = self._count_open(now, workers, status["queued"])
        needs: dict[Role, _Need] = {
            "context": self._context_need(workers["context"], num_open["context"], limits),
            "generation": self._generation_need(now, workers["generation"], num_open["generation"], limits),
        }
        for role, wishes in self._wishes.items():
            least, most = limits.bounds_of(role)
            wishes.append((now, min(max(math.ceil(needs[role].workers), least), most)))
            while wishes[0][0] < now - limits.scale_down_delay:
                wishes.popleft()
        counts = {role: len(workers[role]) for role in ROLES}
        switched = self._switch(now, counts, needs, limits) if may_switch else None
        return switched or self._grow(counts, needs) or self._shrink(now, counts, limits)

    def _note_work(self, now: float, workers: list[Status]) -> bool:
        """Note what the workers have done since the last status. Return whether there was one to compare with."""
        then = self._then
        self._then = now
        before = self._counters
        self._counters = {(worker["pid"], worker["address"]): worker for worker in workers}
        if then is None:
            return False
        self._step_times.forget(now - then)
        done = {role: Counter[str]() for role in ROLES}
        for key, worker in self._counters.items():
            earlier = before.get(key, dict.fromkeys(_COUNTERS, 0))
            # Loading weights starts the counters anew.
            work = Counter({name: max(worker[name] - earlier[name], 0) for name in _COUNTERS})
            done[worker["role"]].update(work)
            if worker["role"] == earlier.get("role") == "generation" and work["steps"] and work["tokens_generated"]:
                self._step_times.add(work["tokens_generated"] / work["steps"], work["busy_us"] / 1e6 / work["steps"])
        for role, history in self._work.items():
            history.append((then, now, done[role]))
            while history[0][1] <= now - _LOAD_WINDOW_S:
                history.popleft()
        return True

    def _rate(self, role: Role, counter: str) -> float:
        history = self._work[role]
        return sum(work[counter] for _, _, work in history) / (history[-1][1] - history[0][0])

    def _count_open(self, now: float, workers: dict[Role, list[Status]], num_queued: int) -> dict[Role, int]:
        """Count each role's open requests. The queue counts for both roles, since a request needs room on both."""
        held = {role: sum(each["running"] + each["waiting"] for each in workers[role]) for role in ROLES}
        if not (num_queued and (total := sum(held.values()))):
            return held
        self._room = total / len(workers["generation"]), now
        return {role: round(held[role] * (1 + num_queued / total)) for role in ROLES}

    def _context_need(self, workers: list[Status], num_open: int, limits: AutoscalingConfig) -> _Need:
        load = self._rate("context", "busy_us") / 1e6
        prompts_per_s = self._rate("context", "prompts_read")
        prompt_s = 0.0
        if prompts_per_s:
            prompt_s = load / prompts_per_s
        elif load:  # a worker that is busy and finishes no prompt needs at least the whole window for one
            prompt_s = _LOAD_WINDOW_S
        # With so many workers to spare, a wait longer than the slack is rare: with random arrivals and even service,
        # its chance falls as exp(-2 * spare * slack / prompt_s).
        slack_s = max(limits.first_token_limit_ms / 1000 - prompt_s, prompt_s, 0.001)
        spare = min(2 * prompt_s / slack_s, 4 * load)
        backlog = max(num_open - len(workers), 0) * prompt_s / _CATCH_UP_S
        reason = f"prompts keep {load:.1f} workers busy, and {num_open} are open"
        return _Need(max(load / _MARGIN, load + spare) + backlog, reason)

    def _generation_need(self, now: float, workers: list[Status], num_open: int, limits: AutoscalingConfig) -> _Need:
        room, seen_at = self._room
        room = _MARGIN * room if now - seen_at < _ROOM_MEMORY_S else math.inf
        limit_s = _MARGIN * limits.per_token_limit_ms / 1000
        batch = self._step_times.largest_batch(limit_s)
        tokens_per_s = self._rate("generation", "tokens_generated")
        pools = sum(map(_share_of_fullest_pool, workers))
        return max(
            _Need(
                max(tokens_per_s * limit_s, num_open) / batch,
                f"{num_open} replies are open, and a worker keeps the limit with {batch:.0f}",
            ),
            _Need(num_open / room, f"{num_open} replies are open, and a worker has room for {room:.0f}"),
            _Need(pools / _POOL_SHARE, f"replies fill {pools:.1f} KV pools"),
        )

    def _spare(self, now: float, role: Role, count: int, delay_s: float) -> int:
        """Count the workers that have not been needed for `delay_s`."""
        if now - self._watching_since < delay_s:
            return 0
        return max(count - max(wish for at, wish in self._wishes[role] if at >= now - delay_s), 0)

    def _missing(self, role: Role, count: int) -> int:
        return max(self._wishes[role][-1][1] - count, 0)

    def _switch(
        self, now: float, counts: dict[Role, int], needs: dict[Role, _Need], limits: AutoscalingConfig
    ) -> Decision | None:
        delay_s = min(_SWITCH_DELAY_S, limits.scale_down_delay)
        for short, other in (ROLES, ROLES[::-1]):
            if count := min(self._missing(short, counts[short]), self._spare(now, other, counts[other], delay_s)):
                switched = {short: counts[short] + count, other: counts[other] - count}
                return Decision(switched, f"{needs[short].reason}, while {other} workers are to spare")
        return None

    def _grow(self, counts: dict[Role, int], needs: dict[Role, _Need]) -> Decision | None:
        missing = {role: count for role in ROLES if (count := self._missing(role, counts[role]))}
        grown = {role: counts[role] + missing.get(role, 0) for role in ROLES}
        return Decision(grown, "; ".join(needs[role].reason for role in missing)) if missing else None

    def _shrink(self, now: float, counts: dict[Role, int], limits: AutoscalingConfig) -> Decision | None:
        kept = {role: counts[role] - self._spare(now, role, counts[role], limits.scale_down_delay) for role in ROLES}
        return Decision(kept, f"no more have been needed for {limits.scale_down_delay:g} s") if kept != counts else None


def _share_of_fullest_pool(worker: Status) -> float:
    """A worker is out of room once any one of its pools is. With several, it has figures such as `state_blocks`."""
    totals = [name for name in worker if name == "blocks" or name.endswith("_blocks")]
    return max(float(worker[f"{name}_in_use"] / worker[name]) for name in totals if f"{name}_in_use" in worker)
