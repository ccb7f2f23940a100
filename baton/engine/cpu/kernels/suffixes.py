"""An index of tokens by those before them, and the tree of what followed a text's end.

Entries are numbered as they come and lie in a ring, so a new one replaces the oldest. Each is linked to its neighbours
in its text, and to the last entry whose context hashes alike, for each of a few lengths of context.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.jit import entry, inlined

ORDERS = (6, 2, 1)  # a short context may have too many entries to reach the best ones
LONGEST = 32  # tokens of a match that count
MAX_MATCHES = 64
TOKEN, SALT, BEFORE, AFTER, OLDER = range(5)
ENTRY_FIELDS = OLDER + len(ORDERS)
LENGTH_STEPS = (2, 3, 4, 6, 9, 16, 32)
SHARE_STEPS = (0.15, 0.3, 0.5, 0.75, 0.99)
NUM_SHARES = len(SHARE_STEPS) + 2  # the last is for a token that followed several times, and no other ever did
PLACE, LENGTH, NODE = range(3)  # of a match
# Of a node, after its token. The last three are its matches' weight, and the child that it would get next.
PARENT, KIND, CHANCE, DEPTH, WEIGHT, NEXT_TOKEN, NEXT_KIND, NODE_FIELDS = range(1, 9)
_WALK = 48  # entries that are looked at for each order
_DEAD = -2
_brief = partial(entry, nogil=False)  # getting the GIL back would take longer than the call


class Index(NamedTuple):
    entries: np.ndarray  # [a power of two, ENTRY_FIELDS]
    newest: np.ndarray  # [orders, a power of two]: by hash
    serial: np.ndarray  # [1]: the next entry's number. It starts past the ring's size, so that 0 is no entry


class Limits(NamedTuple):
    depth: int
    least_chance: float


@inlined
def _is_live(index: Index, number: int) -> bool:
    return bool(number >= index.serial[0] - len(index.entries))


@inlined
def _entry(index: Index, number: int) -> np.ndarray:
    fields: np.ndarray = index.entries[number & (len(index.entries) - 1)]
    return fields


@inlined
def _hash(index: Index, token_ids: np.ndarray, stop: int, order: int, salt: int) -> int:
    value = salt
    for at in range(stop - order, stop):
        value = (value + token_ids[at]) * 0x2545F4914F6CDD1D
        value ^= value >> 29
    return int(value & (index.newest.shape[1] - 1))


@_brief
def add(index: Index, token_ids: np.ndarray, first: int, last: int, salt: int) -> int:
    """Add the tokens from `first` on, after the entry `last`. Returns the entry of the last one."""
    for at in range(first, len(token_ids)):
        number = index.serial[0]
        index.serial[0] += 1
        if _is_live(index, last):
            _entry(index, last)[AFTER] = number
        fields = _entry(index, number)
        fields[TOKEN], fields[SALT], fields[BEFORE], fields[AFTER] = token_ids[at], salt, last, 0
        for place, order in enumerate(ORDERS):
            if at >= order:
                key = _hash(index, token_ids, at, order, salt)
                fields[OLDER + place] = index.newest[place, key]
                index.newest[place, key] = number
        last = number
    return last


@inlined
def _match_length(index: Index, number: int, recent: np.ndarray) -> int:
    length = 0
    number = _entry(index, number)[BEFORE]
    while length < len(recent) and _is_live(index, number) and _entry(index, number)[TOKEN] == recent[-1 - length]:
        length += 1
        number = _entry(index, number)[BEFORE]
    return length


@inlined
def _find(index: Index, recent: np.ndarray, salt: int, matches: np.ndarray) -> int:
    """Entries that came after the same tokens as end `recent`. Returns how many."""
    count = 0
    found_from = LONGEST + 1  # such lengths have come up under a higher order
    for place, order in enumerate(ORDERS):
        if order > len(recent):
            continue
        number = index.newest[place, _hash(index, recent, len(recent), order, salt)]
        for _ in range(_WALK):
            if count == MAX_MATCHES or not _is_live(index, number):
                break
            length = _match_length(index, number, recent) if _entry(index, number)[SALT] == salt else 0
            if order <= length < found_from:
                matches[count, PLACE], matches[count, LENGTH], matches[count, NODE] = number, length, -1
                count += 1
            number = _entry(index, number)[OLDER + place]
        found_from = order
    return count


@inlined
def _kind(length: int, share: float, count: int) -> int:
    kind = 1
    for step in LENGTH_STEPS:
        kind += NUM_SHARES * (length >= step)
    for limit in SHARE_STEPS:
        kind += share >= limit
    return kind + (share >= SHARE_STEPS[-1] and count > 1)


@inlined
def _best_token(index: Index, matches: np.ndarray, node: int, total: float) -> tuple[int, int]:
    """Of the matches at a node, the token with the most weight, and its kind. A longer match weighs more."""
    best_token, best_kind, best_weight = -1, 0, 0.0
    for match in matches:
        if match[NODE] == node:
            token_id = _entry(index, match[PLACE])[TOKEN]
            weight, longest, count = 0.0, 0, 0
            for other in matches:
                if other[NODE] == node and _entry(index, other[PLACE])[TOKEN] == token_id:
                    weight += other[LENGTH] ** 3
                    longest = max(longest, other[LENGTH])
                    count += 1
            if weight > best_weight:
                best_token, best_kind, best_weight = token_id, _kind(longest, weight / total, count), weight
            if count == len(matches):
                break
    return best_token, best_kind


@_brief
def grow(
    index: Index,
    recent: np.ndarray,
    salt: int,
    rates: np.ndarray,
    limits: Limits,
    matches: np.ndarray,
    tree: np.ndarray,
) -> int:
    """Fill `tree` with the likeliest continuations, best first. Returns how many nodes that makes.

    Its first row is the root, and node `i` is in row `i + 1`. `matches` is scratch.
    """
    matches = matches[: _find(index, recent, salt, matches)]
    tree[0, CHANCE], tree[0, DEPTH] = 1, 0
    parent = 0
    for size in range(1, len(tree)):
        tree[size - 1, WEIGHT] = 0
        for match in matches:
            tree[size - 1, WEIGHT] += match[LENGTH] ** 3 * (match[NODE] == size - 2)
        for row in (parent, size - 1):  # those whose matches have changed
            tree[row, NEXT_TOKEN], tree[row, NEXT_KIND] = _best_token(index, matches, row - 1, tree[row, WEIGHT])
        chance = 0.0
        for row in range(size):
            if (
                tree[row, NEXT_TOKEN] >= 0
                and tree[row, DEPTH] < limits.depth
                and tree[row, CHANCE] * rates[int(tree[row, NEXT_KIND])] > chance
            ):
                parent, chance = row, tree[row, CHANCE] * rates[int(tree[row, NEXT_KIND])]
        if chance <= limits.least_chance * (size > 1):  # one node always, or a kind's odds could never recover
            return size - 1
        token_id = tree[parent, NEXT_TOKEN]
        tree[size, TOKEN], tree[size, PARENT], tree[size, KIND] = token_id, parent - 1, tree[parent, NEXT_KIND]
        tree[size, CHANCE], tree[size, DEPTH] = chance, tree[parent, DEPTH] + 1
        for match in matches:
            if match[NODE] == parent - 1 and _entry(index, match[PLACE])[TOKEN] == token_id:
                match[PLACE] = _entry(index, match[PLACE])[AFTER]
                match[LENGTH] = min(match[LENGTH] + 1, LONGEST)
                match[NODE] = size - 1 if _is_live(index, match[PLACE]) else _DEAD
    return len(tree) - 1
