"""A blocking client of the Admin service: weights, adapters, sleep and scaling."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from baton import checks
from baton.client import API_KEY_VARIABLE, DEFAULT_ADDRESS
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.transport import rpc
from baton.transport.keys import FoundKey, find_key
from baton.transport.members import MAX_VERSION_LENGTH, MEMORY_TAGS, UpdateMode
from baton.transport.tensors import weight_frames
from baton.transport.uploads import Tensors, local_upload, named_arrays, write_upload
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import AdminStub

WeightSource = str | os.PathLike[str] | Tensors

_POLL_S = 0.25
_SILENCE_S = 120


class Admin:
    """Each call returns once the change is complete.

    The key's default is BATON_ADMIN_KEY, and then the key that the cluster made, if it runs on this machine.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, tls_ca: str | Path | None = None
    ) -> None:
        self._address = address
        self._tls_ca = tls_ca
        self._given_key = api_key or os.environ.get("BATON_ADMIN_KEY")
        self._key = self._find_key()
        self._channel = rpc.client_channel(address, self._key, tls_ca)

    def _find_key(self) -> str | FoundKey | None:
        """An API key is the last resort, since it is enough for `status`."""
        return self._given_key or find_key("admin-key", self._address) or os.environ.get(API_KEY_VARIABLE) or None

    @property
    def _stub(self) -> AdminStub:
        """Look a made key up for each call, because a cluster that starts again has a new one."""
        if (key := self._find_key()) and key != self._key:
            self._channel.close()
            self._key = key
            self._channel = rpc.client_channel(self._address, key, self._tls_ca)
        return AdminStub(self._channel)

    def update_weights(
        self,
        source: WeightSource,
        version: str | None = None,
        *,
        mode: UpdateMode | None = None,
        partial: bool = False,
    ) -> str:
        """Switch to a checkpoint on the controller's machine, or to named torch or numpy tensors.

        Returns the new version. By `mode`, running requests are waited for, `abort` with their tokens so far, or `keep`
        going under the new weights. With `partial`, the tensors that are not given stay as they are.
        """
        update = pb.WeightUpdate(
            version=None if version is None else checks.text(MAX_VERSION_LENGTH)("version", version),
            mode=None if mode is None else checks.one_of(*get_args(UpdateMode))("mode", mode),
            partial=checks.boolean("partial", partial),
        )
        if isinstance(source, str | os.PathLike):
            update.checkpoint = str(Path(source).expanduser().absolute())
            return self._change("UpdateWeights", iter([pb.UpdateWeightsRequest(update=update)]))
        return self._send("UpdateWeights", pb.UpdateWeightsRequest(update=update), source)

    def load_lora_adapter(self, name: str, source: WeightSource, config: Any = None, replace: bool = False) -> None:
        """Serve an adapter in PEFT's format as the model `name`: a folder, a name on the hub, or named tensors.

        Tensors need their `config`: PEFT's `LoraConfig`, or a dict with at least `lora_alpha`.
        """
        adapter = pb.LoraAdapter(
            lora_name=checks.text(MAX_VERSION_LENGTH)("name", name), load_inplace=checks.boolean("replace", replace)
        )
        if config is not None:
            adapter.config = json.dumps(config if isinstance(config, Mapping) else config.to_dict(), default=list)
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            adapter.lora_path = str(path.absolute()) if path.exists() else os.fspath(source)
            self._change("LoadLoraAdapter", iter([pb.LoadLoraAdapterRequest(adapter=adapter)]))
        else:
            self._send("LoadLoraAdapter", pb.LoadLoraAdapterRequest(adapter=adapter), source)

    def unload_lora_adapter(self, name: str) -> None:
        """Its running requests finish."""
        label = checks.text(MAX_VERSION_LENGTH)("name", name)
        self._change("UnloadLoraAdapter", pb.UnloadLoraAdapterRequest(lora_name=label))

    def reset_prefix_cache(self) -> None:
        self._change("ResetPrefixCache", pb.ResetPrefixCacheRequest())

    def sleep(self, abort: bool = False) -> None:
        """Give back the memory of weights and KV pools. Requests are refused until `wake`."""
        self._change("Sleep", pb.SleepRequest(abort=abort))

    def wake(self, tags: Sequence[str] = ()) -> None:
        """With vLLM's `tags`, the cluster sleeps on until both `weights` and `kv_cache` have been named."""
        self._change("Wake", pb.WakeRequest(tags=[checks.one_of(*MEMORY_TAGS)("tags", each) for each in tags]))

    def scale(self, context: int | None = None, generation: int | None = None) -> None:
        counts = {"context": context, "generation": generation}
        given = {role: checks.integer(0)(role, count) for role, count in counts.items() if count is not None}
        self._change("Scale", pb.ScaleRequest(**given))

    def restart(self, **options: Any) -> None:
        """Replace every process, one at a time, with the code that is installed now and with these new options."""
        with rpc.raising_errors():
            begun = self._stub.Restart(pb.RestartRequest(options=json.dumps(options, default=str)))
        await_restart(begun.number, self.status)

    def status(self) -> dict[str, Any]:
        """What /cluster_info gives."""
        with rpc.raising_errors():
            cluster = _fields(self._stub.GetCluster(pb.GetClusterRequest()))
        workers = [_fields(each) for each in cluster["workers"]]
        for worker in workers:
            worker.update(sorted(worker.pop("figures").items()))
        cluster |= {name: _fields(cluster[name]) for name in ("controller", "restart")}
        return cluster | {"workers": workers, "routers": [_fields(each) for each in cluster["routers"]]}

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, method: str, first: Any, tensors: Tensors) -> str:
        """Make a change whose first message is followed by tensors, unless they can be uploaded."""
        failures = []

        def parts() -> Iterator[Any]:
            yield first
            try:
                for named in named_arrays(tensors):
                    yield from (type(first)(tensor=frame) for frame in weight_frames(*named))
            except Exception as error:  # gRPC would swallow it in a thread of its own
                failures.append(error)
                yield type(first)()  # which the controller refuses, even after the last tensor

        with local_upload(self._stub) as upload:
            if upload:
                write_upload(upload, tensors)
                getattr(first, first.WhichOneof("part")).upload = upload.key
                return self._change(method, iter([first]))
        try:
            return self._change(method, parts())
        except InvalidRequestError as refusal:
            raise (failures[0] if failures else refusal) from None

    def _change(self, method: str, request: Any) -> str:
        with rpc.raising_errors():
            return str(getattr(self._stub, method)(request).weights_version)


def await_restart(number: int, status: Callable[[], dict[str, Any]]) -> None:
    """Whatever gives the `status` is replaced too, and so may be away for a moment."""
    answered_at = time.monotonic()
    while True:
        try:
            restart = status()["restart"]
        except UnavailableError:
            if time.monotonic() > answered_at + _SILENCE_S:
                raise
        else:
            answered_at = time.monotonic()
            if restart["number"] == number and restart["state"] == "failed":
                raise BatonError(f"the restart has stopped: {restart['error']}")
            if restart["number"] > number or (restart["number"] == number and restart["state"] == "done"):
                return
        time.sleep(_POLL_S)


def _fields(message: Any) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}
