"""What every trainer needs: a batch of seeded rollouts."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import xxhash

from baton.client import Client
from baton.concurrency import DEFAULT_CONCURRENCY
from baton.outputs import RequestOutput
from baton.params import SamplingParams


def seed_of(*place: object) -> int:
    """A rollout's seed follows from its place in the run, so a run that is repeated draws the same tokens."""
    return xxhash.xxh3_64_intdigest(repr(place).encode())


def roll_out(
    client: Client, prompts: Sequence[list[int]], params: Sequence[SamplingParams], model: str | None = None
) -> list[RequestOutput]:
    with ThreadPoolExecutor(DEFAULT_CONCURRENCY) as pool:
        return list(pool.map(lambda prompt, each: client.generate(prompt, each, model=model), prompts, params))
