"""What the trainers' integrations share: seeded rollouts, and the wording of a refusal."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import xxhash

from baton.client import Client
from baton.concurrency import DEFAULT_CONCURRENCY
from baton.errors import BatonError, InvalidRequestError
from baton.outputs import RequestOutput, Usage
from baton.params import SamplingParams

ADAPTER_NAME = "policy"


def seed_of(*place: object) -> int:
    """A rollout's seed follows from its place in the run, so a run that is repeated draws the same tokens."""
    return xxhash.xxh3_64_intdigest(repr(place).encode())


def roll_out(
    client: Client, prompts: Sequence[list[int]], params: Sequence[SamplingParams], model: str | None = None
) -> list[RequestOutput]:
    with ThreadPoolExecutor(DEFAULT_CONCURRENCY) as pool:
        return list(pool.map(lambda prompt, each: client.generate(prompt, each, model=model), prompts, params))


def check_version(usage: Usage | None, sent: str | None) -> None:
    """Refuse a reply from other weights than the trainer last sent. A reply that was aborted early has no usage."""
    if usage and sent not in (None, usage.weights_version):
        raise BatonError(
            f"the cluster answered with the weights {usage.weights_version!r}, but the trainer's are {sent!r}: "
            "it has been started again, or someone else updates it"
        )


def names_of_set(settings: Mapping[str, object]) -> str:
    return "; ".join(name for name, is_set in settings.items() if is_set)


def refuse_inexact(settings: Mapping[str, object]) -> None:
    """Refuse all those `settings` that are set, each of which would leave a gap in spite of the patch."""
    if given := names_of_set(settings):
        raise InvalidRequestError(f"a patched model's logprobs cannot equal the sampler's with {given}")
