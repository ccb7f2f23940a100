"""The formula of a `HyperConnection`, in float32. Its rows are [rows, streams * size]."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.models.architecture import HyperConnection
from baton.trainers.exact.tensors import Tensors


class Gates:
    """The gates that some rows' streams give themselves."""

    def __init__(self, part: HyperConnection, tensors: Tensors, hidden: Tensor) -> None:
        self._part = part
        self._streams: Tensor = hidden.unflatten(1, (part.num_streams, -1))
        projection, scales, biases = (
            tensors[each.name].float() for each in (part.projection, part.scales, part.biases)
        )
        inverse_rms = torch.rsqrt(hidden.square().mean(1, keepdim=True) + part.norm_eps)
        products = functional.linear(hidden, projection) * inverse_rms
        runs = zip(products.split(part.run_lengths, 1), scales, biases.split(part.run_lengths), strict=True)
        self._logits: list[Tensor] = [run * scale + bias for run, scale, bias in runs]

    def read(self) -> Tensor:
        """Return the weighted sum of the streams."""
        gates = torch.sigmoid(self._logits[0]) + self._part.eps
        return (gates[:, None] @ self._streams)[:, 0]

    def write(self, outputs: Tensor) -> Tensor:
        """Return the streams after a branch with these outputs."""
        part = self._part
        _, of_writing, of_mix = self._logits
        mix = of_mix.unflatten(1, (part.num_streams, -1)).softmax(2) + part.eps
        for index in range(part.num_rounds):
            if index:
                mix = mix / (mix.sum(2, keepdim=True) + part.eps)
            mix = mix / (mix.sum(1, keepdim=True) + part.eps)
        written = 2 * torch.sigmoid(of_writing)[:, :, None] * outputs[:, None]
        return torch.flatten(written + mix.mT @ self._streams, 1)
