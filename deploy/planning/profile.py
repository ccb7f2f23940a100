"""What a worker's steps take on one kind of machine, and the file that keeps it."""

import json
from bisect import bisect_left
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from baton import checks
from baton.config import ClusterConfig, EngineConfig, keys
from baton.config.engine import Device
from baton.errors import InvalidRequestError
from baton.models.caches import Cache, Kind

FORMAT = "baton-profile/1"
# A plan chooses the first three, and leaves drafts and tiers out of its reckoning.
_UNPROFILED = (
    *("device", "tensor_parallel_size", "threads"),
    *("speculation", "draft_model", "max_draft_len", "draft_acceptance", "max_draft_branches", "adaptive_drafts"),
    *("enable_prefix_caching", "kv_offloading_size", "kv_cache_dir", "kv_cache_dir_size", "encoder_cache_gb"),
)
_LEAST_BLOCKS = 256

Curve = tuple[tuple[int, float], ...]  # sizes that rise, each with its seconds


def seconds_at(curve: Curve, size: float) -> float:
    """Straight between two points, and beyond the last."""
    if len(curve) == 1:
        return curve[0][1] * size / curve[0][0]
    at = min(max(bisect_left(curve, (size,)), 1), len(curve) - 1)
    (low, low_s), (high, high_s) = curve[at - 1 : at + 1]
    return low_s + (high_s - low_s) * (size - low) / (high - low)


class StepLoad(NamedTuple):
    """What a step computes."""

    num_decoding: int
    context_tokens: int  # that the decoding sequences have, all together
    prompt_tokens: int = 0
    prompt_pairs: float = 0  # of a prompt's new token and an earlier one


@dataclass(frozen=True)
class WorkerProfile:
    decode_s: Curve  # a step, by its sequences
    prompt_s: Curve  # a step, by its tokens of prompts
    context_token_s: float  # attention, which the curves leave out
    prompt_pair_s: float
    request_s: float  # what a request spends outside of steps
    max_model_len: int
    caches: tuple[Cache, ...]

    def step_s(self, batch: StepLoad) -> float:
        seconds = batch.context_tokens * self.context_token_s + batch.prompt_pairs * self.prompt_pair_s
        rows = batch.num_decoding
        if not batch.prompt_tokens:
            return seconds + seconds_at(self.decode_s, rows)
        if rows:  # the weights are read once for both, but only these rows have logits and are sampled
            seconds += max(seconds_at(self.decode_s, rows) - seconds_at(self.prompt_s, rows), 0)
        return seconds + seconds_at(self.prompt_s, rows + batch.prompt_tokens)


@dataclass(frozen=True)
class Profile:
    model: str
    options: dict[str, Any]  # of the engine, where they are not the defaults
    device: Device
    machine_size: int  # the GPUs or cores that were measured
    lends_cores: bool  # or else they were only some of the machine's, and each worker keeps to its share
    block_bytes: tuple[int, ...]  # by cache
    workers: dict[int, WorkerProfile]  # on GPUs by degree; on a CPU, by how many are busy on the machine

    def check_suits(self, config: ClusterConfig, path: Path) -> None:
        device = self.device if config.engine.device == "auto" else config.engine.device
        theirs = {"model": self.model, "device": self.device, **self.options}
        ours = {"model": config.model, "device": device, **profiled_options(config.engine)}
        if "language_model_only" not in theirs:  # without the tower, steps take as long and the pool is no smaller
            ours.pop("language_model_only", None)
        for name in sorted(theirs.keys() | ours.keys()):
            if theirs.get(name) != ours.get(name):
                measured, wanted = (each.get(name, "the default") for each in (theirs, ours))
                raise InvalidRequestError(f"{path} was measured with {measured} as {name}, and not with {wanted}")

    def with_larger_blocks(self, span: int) -> "Profile":
        """The same pools in blocks of up to so many tokens, if they keep every token."""
        caches = next(iter(self.workers.values())).caches
        fewest = min(cache.num_blocks for worker in self.workers.values() for cache in worker.caches)
        factor = min(span // caches[0].span, fewest // _LEAST_BLOCKS)
        if factor < 2 or any(cache.policy.gives_blocks_back for cache in caches):
            return self

        def larger(cache: Cache) -> Cache:
            return replace(cache, span=cache.span * factor, num_blocks=-(-cache.num_blocks // factor))

        workers = {key: replace(each, caches=tuple(map(larger, each.caches))) for key, each in self.workers.items()}
        return replace(self, workers=workers, block_bytes=tuple(factor * size for size in self.block_bytes))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT} | asdict(self), indent=1), encoding="utf-8")


def profiled_options(engine: EngineConfig) -> dict[str, Any]:
    names = (name for name in keys.ENGINE_OPTIONS if name not in _UNPROFILED)
    return {name: getattr(engine, name) for name in names if getattr(engine, name) != getattr(EngineConfig, name)}


def read_profile(path: Path) -> Profile:
    try:
        saved = json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidRequestError(f"{path} is not JSON: {error}") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise InvalidRequestError(f"{path} was not written by this Baton's `baton plan --save-profile`")
    try:
        return _profile(saved)
    except (InvalidRequestError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"{path} is damaged: {error}") from None


_count = checks.integer(1)
_seconds = checks.number(0, 1e6)


def _profile(saved: dict[str, Any]) -> Profile:
    workers = checks.mapping("workers", saved.get("workers"))
    profile = Profile(
        model=checks.text(4096)("model", saved.get("model")),
        options=checks.mapping("options", saved.get("options")),
        device=checks.one_of("cpu", "cuda")("device", saved.get("device")),
        machine_size=_count("machine_size", saved.get("machine_size")),
        lends_cores=checks.boolean("lends_cores", saved.get("lends_cores")),
        block_bytes=checks.many(checks.integer(1, 2**50), 64, 1)("block_bytes", saved.get("block_bytes")),
        workers={_count("a key of workers", int(key)): _worker(workers[key]) for key in workers},
    )
    if {len(worker.caches) for worker in profile.workers.values()} != {len(profile.block_bytes)}:
        raise ValueError("it needs workers, and block_bytes for each of their caches")
    return profile


def _worker(content: Any) -> WorkerProfile:
    saved = checks.mapping("a worker", content)
    return WorkerProfile(
        decode_s=_curve("decode_s", saved.get("decode_s")),
        prompt_s=_curve("prompt_s", saved.get("prompt_s")),
        **{name: _seconds(name, saved.get(name)) for name in ("context_token_s", "prompt_pair_s", "request_s")},
        max_model_len=_count("max_model_len", saved.get("max_model_len")),
        caches=tuple(map(_cache, saved.get("caches", ()))),
    )


def _curve(name: str, points: Any) -> Curve:
    curve = tuple((_count(name, size), _seconds(name, seconds)) for size, seconds in points or ())
    sizes, times = ([point[at] for point in curve] for at in (0, 1))
    if sizes[:1] != [1] or sizes != sorted(set(sizes)) or times != sorted(times) or not times[0]:
        raise ValueError(f"{name} must start at size 1 with some time, and rise")
    return curve


def _cache(content: Any) -> Cache:
    saved = checks.mapping("a cache", content)
    span, num_blocks = (_count(name, saved.get(name)) for name in ("span", "num_blocks"))
    reach = 0 if saved.get("reach") == 0 else _count("reach", saved.get("reach"))
    return Cache(checks.one_of(*get_args(Kind))("kind", saved.get("kind")), span, reach, num_blocks)
