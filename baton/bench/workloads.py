"""What to send, and when. Prompts are random token ids, so their lengths are exact on any server."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from baton import checks
from baton.errors import InvalidRequestError

Preset = Literal["solo", "prefill", "batch", "mixed"]

TRACE_BLOCK = 512  # tokens for each of a Mooncake trace's hash ids


@dataclass(frozen=True)
class Item:
    start_s: float
    prompt_ids: list[int]
    output_len: int


@dataclass(frozen=True)
class Workload:
    items: list[Item]
    concurrency: int | None = None  # the most requests that are open at once

    @property
    def longest(self) -> int:
        """A prompt with its reply."""
        return max(len(item.prompt_ids) + item.output_len for item in self.items)


@dataclass(frozen=True)
class Prompts:
    seed: int
    max_token_id: int

    def make(self, key: object, length: int) -> list[int]:
        """The same key gives the same tokens. The lowest ids, often special, are left out."""
        rng = random.Random(f"{self.seed} {key}")
        return rng.choices(range(self.max_token_id // 20, self.max_token_id + 1), k=length)


def synthetic(prompts: Prompts, count: int, input_len: int, output_len: int, rate: float | None = None) -> list[Item]:
    """All at once or, with a rate, as Poisson arrivals."""
    rng = random.Random(prompts.seed)
    now_s = 0.0
    items = []
    for index in range(count):
        items.append(Item(now_s, prompts.make((index, input_len), input_len), output_len))
        now_s += rng.expovariate(rate) if rate else 0
    return items


def preset(name: Preset, prompts: Prompts) -> Workload:
    if name == "mixed":  # four chats, while four long prompts arrive
        longs = [Item(1 + 2 * index, prompts.make(index, 1024), 8) for index in range(4)]
        return Workload(synthetic(prompts, 4, 64, 512) + longs)
    count, input_len, output_len, concurrency = {
        "solo": (3, 128, 128, 1),
        "prefill": (3, 1024, 1, 1),
        "batch": (32, 128, 128, 16),
    }[name]
    return Workload(synthetic(prompts, count, input_len, output_len), concurrency)


def read_trace(path: Path, prompts: Prompts, time_scale: float, length_scale: float, limit: int | None) -> list[Item]:
    """Rows that share leading hash ids get prompts that share as many leading blocks."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{path} is not UTF-8 text") from None
    if "".join(lines).lstrip().startswith("["):
        raise InvalidRequestError(f"{path} is one JSON array, not JSONL: write each request on a line of its own")
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [_parse_row(json.loads(line))] if line.strip() else []
        except ValueError as error:
            raise InvalidRequestError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise InvalidRequestError(f"{path} has no requests")
    rows.sort(key=lambda row: row[0])
    block = max(1, round(TRACE_BLOCK * length_scale))
    items = []
    for time_ms, input_len, output_len, hash_ids in rows[:limit]:
        tokens = [token_id for hash_id in hash_ids for token_id in prompts.make(("block", hash_id), block)]
        start_s = (time_ms - rows[0][0]) / 1000 * time_scale
        length = max(1, round(input_len * block / TRACE_BLOCK))
        items.append(Item(start_s, tokens[:length], max(1, round(output_len * length_scale))))
    return items


def _parse_row(content: Any) -> tuple[float, int, int, tuple[int, ...]]:
    row = checks.mapping("a row", content)
    time_ms = checks.number(0, 1e15)("timestamp", row.get("timestamp"))
    input_len = checks.integer(1)("input_length", row.get("input_length"))
    output_len = checks.integer(0)("output_length", row.get("output_length"))
    hash_ids = checks.many(checks.integer(-(2**63), 2**64), 2**20, 1)("hash_ids", row.get("hash_ids"))
    if len(hash_ids) * TRACE_BLOCK < input_len:
        raise InvalidRequestError(f"{len(hash_ids)} hash_ids of {TRACE_BLOCK} tokens do not cover {input_len} tokens")
    return time_ms, input_len, output_len, hash_ids
