"""A blocking client of the Admin service: weights, sleep and scaling."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from baton.client import API_KEY_VARIABLE, DEFAULT_ADDRESS
from baton.errors import InvalidRequestError
from baton.models.dtypes import bfloat16
from baton.transport import rpc
from baton.transport.members import MAX_VERSION_LENGTH
from baton.transport.tensors import weight_frames
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import AdminStub
from baton.validation import checks

WeightSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


class Admin:
    """Each call returns once the change is complete. The key's default is BATON_ADMIN_KEY, then BATON_API_KEY."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, tls_ca: str | Path | None = None
    ) -> None:
        key = api_key or os.environ.get("BATON_ADMIN_KEY") or os.environ.get(API_KEY_VARIABLE)
        self._channel = rpc.client_channel(address, key, tls_ca)
        self._stub = AdminStub(self._channel)

    def update_weights(self, source: WeightSource, version: str | None = None, abort: bool = False) -> str:
        """Switch to a checkpoint on the controller's machine, or to named torch or numpy tensors.

        Returns the new version. With `abort`, running requests end with their tokens so far.
        """
        label = None if version is None else checks.text(MAX_VERSION_LENGTH)("version", version)
        update = pb.WeightUpdate(version=label, abort=checks.boolean("abort", abort))
        failures = []
        tensors: Iterable[tuple[str, Any]] = ()
        if isinstance(source, str | os.PathLike):
            update.checkpoint = str(Path(source).expanduser().absolute())
        else:
            tensors = source.items() if isinstance(source, Mapping) else source

        def parts() -> Iterator[pb.UpdateWeightsRequest]:
            yield pb.UpdateWeightsRequest(update=update)
            try:
                for name, tensor in tensors:
                    for frame in weight_frames(name, _to_numpy(name, tensor)):
                        yield pb.UpdateWeightsRequest(tensor=frame)
            except Exception as error:  # gRPC would swallow it in a thread of its own
                failures.append(error)
                yield pb.UpdateWeightsRequest()  # which the controller refuses, even after the last tensor

        try:
            return self._change("UpdateWeights", parts())
        except InvalidRequestError as refusal:
            raise (failures[0] if failures else refusal) from None

    def sleep(self, abort: bool = False) -> None:
        """Give back the memory of weights and KV pools. Requests are refused until `wake`."""
        self._change("Sleep", pb.SleepRequest(abort=abort))

    def wake(self) -> None:
        self._change("Wake", pb.WakeRequest())

    def scale(self, context: int | None = None, generation: int | None = None) -> None:
        counts = {"context": context, "generation": generation}
        given = {role: checks.integer(0)(role, count) for role, count in counts.items() if count is not None}
        self._change("Scale", pb.ScaleRequest(**given))

    def status(self) -> dict[str, Any]:
        """What /cluster_info gives."""
        with rpc.raising_errors():
            cluster = _fields(self._stub.GetCluster(pb.GetClusterRequest()))
        workers = [_fields(each) for each in cluster["workers"]]
        for worker in workers:
            worker.update(sorted(worker.pop("figures").items()))
        return cluster | {"workers": workers, "routers": [_fields(each) for each in cluster["routers"]]}

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _change(self, method: str, request: Any) -> str:
        with rpc.raising_errors():
            return str(getattr(self._stub, method)(request).weights_version)


def _fields(message: Any) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}


def _to_numpy(name: str, tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    if not hasattr(tensor, "detach"):
        raise InvalidRequestError(f"{name} must be a torch tensor or a numpy array, not {type(tensor).__name__}")
    import torch  # the caller has it

    tensor = tensor.detach().cpu()
    array: np.ndarray = (
        tensor.view(torch.int16).numpy().view(bfloat16()) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
    return array
