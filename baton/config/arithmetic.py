"""The one answer to "do these two workers compute the same bits?".

Each worker describes itself in an `Arithmetic`. It sends that record to every router when their channel opens, and
with every offer of KV. Three decisions follow from it, and from nothing else:

| Decision | The records must agree on | Made by |
| --- | --- | --- |
| One worker may go on from another's KV | `KV_FIELDS` | The router as it pairs them, and the receiver of the KV |
| A reply that has begun may move to another worker | `REPLY_FIELDS` | The router's queue |
| Two workers may share KV that is stored in a tier | Every field | The name under which the KV is stored |

Workers that agree on `KV_FIELDS` but not on the degree or the processor can still pair, since unlike degrees are a main
reason to split. Their answers then equal an unsplit worker's only to rounding.
"""

import hashlib
from dataclasses import astuple, dataclass

KV_FIELDS = ("backend", "version", "model", "weights", "quantization", "kv_dtype", "block_size", "kv_layout")
# The weights are not among these, because an update can keep a reply running. The router pins them apart from this.
# Nor is the processor: the promise holds on one kind, and a reply had better go on than fail on another.
REPLY_FIELDS = ("backend", "version", "quantization", "kv_dtype", "compute_dtype", "device", "tensor_parallel_size")
# The options that every worker of a cluster must have alike, in both roles and across a restart, or the workers could
# not go on from each other's KV. The first four are fields of the record. The others decide its `weights`, or what a
# block holds.
KV_OPTIONS = (
    *("backend", "quantization", "kv_dtype", "block_size"),
    *("load_format", "compute_dtype"),
    *("enable_lora", "max_loras", "max_lora_rank", "enable_return_routed_experts"),
)


@dataclass(frozen=True)
class Arithmetic:
    """All that decides the bits of a worker's KV and logits, besides the tokens."""

    backend: str = ""
    version: int = 0  # `ARITHMETIC_VERSION`
    model: str = ""  # a digest of the model's description
    weights: str = ""  # a digest of the weights' bytes, and the dtype that they are multiplied in
    quantization: str = ""
    kv_dtype: str = ""
    block_size: int = 0
    kv_layout: str = ""
    compute_dtype: str = ""
    device: str = ""
    tensor_parallel_size: int = 1
    processor: str = ""
    # A digest of the kernels' code, their compiler, and the formats that they read. Comments do not count.
    build: str = ""
    # A random name, from the moment that the worker takes in KV with other bits. Its pool is then like no other's.
    foreign_kv: str = ""

    def kv_conflict(self, other: "Arithmetic") -> str | None:
        """Name the first field that keeps the two workers from sharing KV. Return None if they can share it."""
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


def _digest(values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=16).hexdigest()
