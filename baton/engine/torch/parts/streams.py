"""The residual stream of one step, or its several streams. A rank keeps those of its own rows, in float32."""

import torch
from torch import Tensor

from baton.engine.torch.kernels.interface import Connection, Gains, Kernels, Parts
from baton.engine.torch.parts.context import normed


class Residual:
    """Owns `hidden`, which starts as zeros. Each call first takes in the `parts` that the last branch has given.

    The first call's parts are the embeddings, or what the stage before has left.
    """

    def __init__(self, kernels: Kernels, hidden: Tensor, dtype: torch.dtype) -> None:
        self.hidden = hidden
        self._kernels = kernels
        self._dtype = dtype

    def read(self, parts: Parts, connection: Connection | None, norm: Gains | None) -> Tensor:
        """Return the next branch's inputs."""
        return self._kernels.add_and_norm(self.hidden, parts, norm, self._dtype)

    def finish(self, parts: Parts, merge: Connection | None, norm: Gains | None) -> Tensor:
        """Return the head's inputs. A stage without the head has no `merge` or `norm`, and needs only `hidden`."""
        return self.read(parts, merge, norm)


class Streams(Residual):
    """Its `hidden` is [rows, streams * size]."""

    _gates: Tensor | None = None  # of the branch that is running

    def read(self, parts: Parts, connection: Connection | None, norm: Gains | None) -> Tensor:
        assert connection
        self._write(parts)
        inputs, self._gates = self._kernels.read_streams(self.hidden, connection, norm, self._dtype)
        return inputs

    def finish(self, parts: Parts, merge: Connection | None, norm: Gains | None) -> Tensor:
        """The last norm is a kernel of its own, as it is in a trainer, where it is a module of its own."""
        self._write(parts)
        if merge is None:
            return self.hidden
        merged, _ = self._kernels.read_streams(self.hidden, merge, None, torch.float32)
        return normed(self._kernels, merged, norm).to(self._dtype)

    def _write(self, parts: Parts) -> None:
        if self._gates is not None:
            self._kernels.write_streams(self.hidden, parts, self._gates)
            return
        (start,) = parts.values  # an embedding is one stream wide, and goes into each
        self.hidden.view(len(start), -1, start.shape[1]).copy_(start[:, None].float() * parts.scale)
