"""The least work that a model's formulas ask of a token: its operations, and the bytes that it reads."""

from typing import NamedTuple

import numpy as np

from baton.models.architecture import (
    Architecture,
    Attention,
    CompressedAttention,
    DeltaNet,
    Experts,
    LatentAttention,
    Linear,
    Mixer,
    parts_of,
)
from baton.models.tensors.sharding import whole_bytes

_SQUEEZED_BYTES = 1.5  # of a bfloat16 weight
_KV_BYTES = 2
_STATE_BYTES = 4


class Work(NamedTuple):
    flops: float
    num_bytes: float


def prompt_flops(model: Architecture, length: int) -> float:
    """Return the operations of a whole prompt. Its tokens are not computed past the last write to a cache."""
    skipped = {model.mixers[-1].out, *parts_of(model.branches[-1], Linear)}
    of_matrices = sum(2.0 * count * each.features * each.depth for each, count in _uses(model) if each not in skipped)
    of_mixers = sum(_of_mixer(mixer, np.arange(1, length + 1)).flops for mixer in model.mixers[:-1])
    return length * of_matrices + of_mixers


def step_bytes(model: Architecture, length: int) -> float:
    """Return what one decoding step reads of the weights and the caches, for a sequence of this length."""
    of_matrices = sum(count * whole_bytes(each, _SQUEEZED_BYTES) for each, count in [*_uses(model), (model.head, 1)])
    return of_matrices + sum(_of_mixer(mixer, np.array([length])).num_bytes for mixer in model.mixers)


def _uses(model: Architecture) -> list[tuple[Linear, int]]:
    """Return each matrix of the branches, and how many of its kind a token takes."""
    mixtures = parts_of(model, Experts)
    counts = {linear: each.routing.top_k for each in mixtures for linear in parts_of(each.template, Linear)}
    return [(linear, counts.get(linear, 1)) for linear in dict.fromkeys(parts_of(model.branches, Linear))]


def _of_mixer(mixer: Mixer, lengths: np.ndarray) -> Work:
    """Return the work apart from the matrices, for tokens that each end a sequence of one of these `lengths`."""
    if isinstance(mixer, Attention):
        num_seen = np.minimum(lengths, mixer.window).sum()
        sizes = mixer.head_dim + mixer.value_dim
        return Work(2 * num_seen * mixer.num_heads * sizes, _KV_BYTES * num_seen * mixer.num_kv_heads * sizes)
    if isinstance(mixer, LatentAttention):
        num_seen = np.minimum(lengths, mixer.top_k or lengths).sum()
        size = mixer.latent.features
        flops = 2 * num_seen * mixer.num_heads * (size + mixer.latent_dim)
        return _with_indexer(Work(flops, _KV_BYTES * num_seen * size), mixer, lengths)
    if isinstance(mixer, CompressedAttention):
        num_entries = lengths // mixer.compressor.kept.stride if mixer.compressor else np.zeros_like(lengths)
        num_seen = (np.minimum(lengths, mixer.window) + np.minimum(num_entries, mixer.top_k or num_entries)).sum()
        work = Work(4 * num_seen * mixer.query.features, _KV_BYTES * num_seen * mixer.head_dim)
        return _with_indexer(work, mixer, num_entries)
    num_values = len(lengths) * mixer.value.features * mixer.key_dim
    return Work((6 if isinstance(mixer, DeltaNet) else 4) * num_values, _STATE_BYTES * num_values)


def _with_indexer(work: Work, mixer: LatentAttention | CompressedAttention, num_keys: np.ndarray) -> Work:
    """A token's keys need scores only if there are more of them than it attends to."""
    if not (mixer.indexer and mixer.top_k):
        return work
    num_scored = num_keys[num_keys > mixer.top_k].sum()
    features = mixer.indexer.query.features
    size = features // mixer.indexer.num_heads
    return Work(work.flops + 2 * num_scored * features, work.num_bytes + _KV_BYTES * num_scored * size)
