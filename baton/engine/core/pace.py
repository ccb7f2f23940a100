"""How long some kind of work has lately taken, such as computing tokens or loading bytes."""

_FORGETTING = 0.9  # so about the last ten pieces of work count


class Pace:
    """The latest and the largest pieces of work count most. One thread changes it, and any may read it."""

    def __init__(self) -> None:
        self._work = 0.0, 0.0  # seconds and amount, as one value, so that a reader sees a matching pair

    def note(self, seconds: float, amount: int) -> None:
        past_seconds, past_amount = self._work
        self._work = _FORGETTING * past_seconds + seconds, _FORGETTING * past_amount + amount

    def scale_time(self, factor: float) -> None:
        past_seconds, past_amount = self._work
        self._work = factor * past_seconds, past_amount

    def seconds_for(self, amount: int) -> float:
        """Return how long so much work would take, or zero until some work has been noted."""
        past_seconds, past_amount = self._work
        return past_seconds * amount / past_amount if past_amount else 0.0
