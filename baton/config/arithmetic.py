"""When are two workers compatible? This is the one record of whether they compute the same bits.

Each worker describes itself in an `Arithmetic`. It sends that record to every router when their channel opens, and
with every offer of KV. Four decisions rest on it:

| Decision | The records must agree on | Where it is made |
| --- | --- | --- |
| A worker may pull another's KV | `KV_FIELDS` | `Candidate.can_pair_with` in the router, `Peers.open` in the worker |
| A reply that has begun may move to another worker | `REPLY_FIELDS` | `Admission` in the router |
| A worker may load KV that another has stored in a tier | Every field | The tier, which names KV by `storage_key` |
| A trainer computes the workers' logprobs | `LOGITS_FIELDS` | `check` in `baton.trainers.exact` |

Ranks and stages change no bit, so the record does not name them. It names only the number of slices in a sum, which
differs at a degree that cannot share out the model's own.

So a context and a generation worker may differ in their slices or in their processor. Their answers then equal an
unsplit worker's only to rounding. The router adds one rule: during a restart, it pairs an old and a new worker only if
every field is equal. A CPU worker and a GPU worker never pair, because `weights` names the device.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import astuple, dataclass

KV_FIELDS = ("backend", "version", "model", "weights", "quantization", "kv_dtype", "block_size", "kv_layout")
# The weights are not among these, because an update can keep a reply running. The router pins them separately.
# The processor is not either. Answers are exact only on one kind of processor, but a reply whose worker is lost should
# rather go on with other rounding than fail.
REPLY_FIELDS = ("backend", "version", "quantization", "kv_dtype", "compute_dtype", "device", "num_slices")
# All that decides the logits of given weights. Blocks, drafters and the weights' stored types do not.
LOGITS_FIELDS = (*REPLY_FIELDS, "layers", "processor", "kernels")
# The options that every worker of a cluster must have alike, in both roles and across a restart. Otherwise the workers
# could not pull each other's KV.
KV_OPTIONS = (
    *("backend", "quantization", "kv_dtype", "block_size"),  # these are among `KV_FIELDS`
    *("load_format", "compute_dtype"),  # these go into `weights`
    *("enable_lora", "max_loras", "max_lora_rank"),  # every worker must be able to hold the same adapters
    "enable_return_routed_experts",  # it adds a cache
    "language_model_only",  # the tower is a part of `model` and of `weights`
)


@dataclass(frozen=True)
class Arithmetic:
    """All that decides the bits of a worker's KV and logits, besides the tokens.

    The TensorRT-LLM backend knows less of itself, and leaves some fields at their defaults.
    """

    backend: str = ""
    version: int = 0  # `ARITHMETIC_VERSION`
    model: str = ""  # a digest of the model's description
    weights: str = ""  # a digest of the weights' bytes, and the dtype and kind of device that multiply them
    quantization: str = ""
    kv_dtype: str = ""
    block_size: int = 0
    kv_layout: str = ""
    compute_dtype: str = ""
    device: str = ""
    num_slices: int = 1  # see `baton/models/tensors/slices.py`. TensorRT-LLM has one for each rank
    processor: str = ""
    # A digest of the kernels' code, their compiler, and the formats that they read. Comments do not count.
    build: str = ""
    # Empty until the worker pulls KV from a worker whose record differs at all, and from then on a random name. Its
    # pool then holds bits that it would not have computed, so it stops writing to its tiers.
    foreign_kv: str = ""
    layers: str = ""  # a digest of those parts of the model's description that make its logits
    kernels: str = ""  # the part of `build` that a trainer shares: a digest of the kernels' code, and their compiler

    def kv_conflict(self, other: "Arithmetic") -> str | None:
        """Name the first field that keeps one worker from pulling the other's KV. Return None if there is none."""
        for name in KV_FIELDS:
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours != theirs:
                return f"the workers differ in {name}: one has {ours}, and the other {theirs}"
        return None

    @property
    def reply_key(self) -> int:
        """A positive number that is equal for the workers between which a reply may move. It fits an int32."""
        digest = _digest([getattr(self, name) for name in REPLY_FIELDS])
        return 1 + int(digest, 16) % (2**31 - 1)

    @property
    def storage_key(self) -> str:
        """The name under which the worker stores KV in its tiers."""
        return _digest(astuple(self))


def logits_fields(records: Iterable[Arithmetic]) -> dict[str, str]:
    """Spell out the `LOGITS_FIELDS` of some workers. Where they differ, a field lists all of their values."""
    distinct = set(records)
    values = {name: sorted({str(getattr(each, name)) for each in distinct}) for name in LOGITS_FIELDS}
    return {name: " and ".join(each) for name, each in values.items() if each}


def _digest(values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=16).hexdigest()
