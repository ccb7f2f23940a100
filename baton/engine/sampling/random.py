"""Random numbers that are a pure function of (seed, choice, position), so no state has to travel."""

import hashlib
import struct
from enum import IntEnum


class Purpose(IntEnum):
    DRAW = 0
    ACCEPT_DRAFT = 1
    REDRAW = 2


def uniform(seed: int, choice: int, position: int, purpose: Purpose = Purpose.DRAW) -> float:
    """A number in [0, 1)."""
    digest = hashlib.blake2b(struct.pack("<4Q", seed, choice, position, purpose), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) * 2.0**-53
