"""Compare a patched model's arithmetic with a cluster's."""

from typing import Protocol

from torch import nn

from baton.config.arithmetic import logits_fields
from baton.engine.arithmetic import arithmetic_of_logits
from baton.errors import PeerMismatchError, UnavailableError
from baton.outputs import ModelInfo
from baton.trainers.exact.patching import patch_of

_REMEDIES = {
    "backend": "only Baton's own engine is exact",
    "version": "install one release of Baton on both sides",
    "kernels": "install one release of Baton, and of its compiler, on both sides",
    "layers": "load one config on both sides, and give exact.patch the cluster's max_model_len",
    "num_slices": "use a tensor_parallel_size that is exact for the model",
    "processor": "use one kind of processor on both sides",
}


class Cluster(Protocol):
    """`baton.Client` and `baton.LLM` are both this."""

    def model_info(self) -> ModelInfo: ...


def check(model: nn.Module, cluster: Cluster) -> None:
    """Refuse a cluster that would compute other logprobs from the same weights, and name each difference."""
    patch = patch_of(model)
    ours = logits_fields([arithmetic_of_logits(patch.architecture, patch.config)])
    theirs = cluster.model_info().arithmetic
    if not theirs:
        raise UnavailableError("the cluster tells no arithmetic: it has no worker yet, or is of an older release")
    differences = [
        f"{name} is {value} in the trainer and {theirs.get(name) or 'unknown'} in the cluster "
        f"({_REMEDIES.get(name, f'give exact.patch and the cluster one {name}')})"
        for name, value in ours.items()
        if value != theirs.get(name)
    ]
    if differences:
        raise PeerMismatchError(f"the trainer and the cluster compute differently: {'; '.join(differences)}")
