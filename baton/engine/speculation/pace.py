"""How many tokens to draft for one sequence: more while they are accepted, none for a while when they are not."""

from dataclasses import dataclass

_LONGEST_PAUSE = 32


@dataclass
class Pace:
    length: int = 2
    _pause: int = 0  # steps left without drafts
    _next_pause: int = 0

    def wanted(self) -> int:
        """Call it once a step."""
        if self._pause:
            self._pause -= 1
            return 0
        return self.length

    def record(self, num_drafted: int, num_accepted: int, max_length: int) -> None:
        self.length = min(2 * self.length, max_length) if num_accepted == num_drafted else num_accepted + 1
        if num_accepted:
            self._next_pause //= 2
        else:
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
