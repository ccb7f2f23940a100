"""Drafts from what has followed the same tokens before: in the prompt, the reply, its siblings and earlier replies."""

import secrets
from typing import Any, NamedTuple

import numpy as np
import xxhash

from baton.config import EngineConfig
from baton.engine.core.tables import Sequence
from baton.engine.cpu.kernels import suffixes
from baton.engine.speculation.budget import MAX_DRAFTS, Budget
from baton.engine.speculation.drafters import Drafter, DraftRequest
from baton.engine.speculation.tree import Node
from baton.requests.builder import Request

INDEX_TOKENS = 2**19  # 64 bytes each
_PROMPT_TOKENS = 2**16  # of its end; streams wait while they are indexed
_LEAD_TOKENS = 256  # the same for a request that ends before it has drafted
_PROMPT = "prompt"  # in a request's notes, beside its choices


class _Mark(NamedTuple):
    """How far a text is in the index."""

    num_tokens: int
    entry: int
    salt: int


class SuffixDrafter(Drafter):
    """Owns the worker's index. A request sees another's text in it only if both gave the same `cache_salt`.

    The speed of a reply shows whether its drafts were right, and so would show how a stranger's text went on.
    """

    def __init__(self, config: EngineConfig, num_entries: int = INDEX_TOKENS) -> None:
        shares = [0.1, *suffixes.SHARE_STEPS, 1.15]
        by_length = [0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.83, 0.85]
        self.priors = [rate * share for rate in by_length for share in shares]
        self._shares_index = config.enable_prefix_caching
        self._seed = secrets.randbits(64)  # so that no client can aim at another's salt
        self._index = suffixes.Index(
            entries=np.zeros((num_entries, suffixes.ENTRY_FIELDS), np.int64),
            newest=np.zeros((len(suffixes.ORDERS), num_entries // 2), np.int64),
            serial=np.array([num_entries + 1]),
        )
        self._matches = np.zeros((suffixes.MAX_MATCHES, 3), np.int64)
        self._tree = np.zeros((1 + min(config.max_draft_len, MAX_DRAFTS), suffixes.NODE_FIELDS))

    def compile(self) -> None:
        nothing = np.zeros(0, np.int64)
        suffixes.add(self._index, nothing, 0, 0, 0)
        suffixes.grow(self._index, nothing, 0, np.zeros(1), suffixes.Limits(1, 0.0), self._matches, self._tree)

    def propose(self, requests: list[DraftRequest], budget: Budget) -> list[list[Node]]:
        salts = [self._add(each.request, each.sequence, each.notes, _PROMPT_TOKENS) for each in requests]
        least_chance = budget.least_chance
        trees = []
        for each, salt in zip(requests, salts, strict=True):
            recent = np.array((each.sequence.token_ids[-suffixes.LONGEST :] + each.forced)[-suffixes.LONGEST :])
            limits = suffixes.Limits(each.depth, least_chance)
            count = suffixes.grow(self._index, recent, salt, each.odds.rates, limits, self._matches, self._tree)
            rows = self._tree[1 : 1 + count, : suffixes.DEPTH].tolist()
            trees.append(
                [Node(int(token_id), int(parent), int(kind), chance) for token_id, parent, kind, chance in rows]
            )
        return trees

    def finish(self, request: Request, sequence: Sequence, notes: dict[Any, Any]) -> None:
        self._add(request, sequence, notes, _LEAD_TOKENS)

    def _add(self, request: Request, sequence: Sequence, notes: dict[Any, Any], num_prompt: int) -> int:
        """Index what is new of a sequence, and return its salt."""
        if _PROMPT not in notes:
            # `request.salt` also names the adapter, so a request can have one although its client gave none.
            is_shared = self._shares_index and request.params.cache_salt
            name = repr(request.salt) if is_shared else secrets.token_hex()
            salt = xxhash.xxh3_64_intdigest(name.encode(), self._seed) >> 1
            skipped = max(len(request.prompt_ids) - num_prompt, 0)
            notes[_PROMPT] = self._extend(_Mark(skipped, 0, salt), request.prompt_ids)
        mark = notes[sequence.choice] = self._extend(notes.get(sequence.choice, notes[_PROMPT]), sequence.token_ids)
        return mark.salt

    def _extend(self, mark: _Mark, token_ids: list[int]) -> _Mark:
        num_before = min(mark.num_tokens, max(suffixes.ORDERS))
        recent = np.array(token_ids[mark.num_tokens - num_before :])
        return _Mark(len(token_ids), suffixes.add(self._index, recent, num_before, mark.entry, mark.salt), mark.salt)
