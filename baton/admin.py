"""A blocking client of the Admin service: weights, adapters, sleep, scaling and restarts."""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

from baton import checks
from baton.client import API_KEY_VARIABLE, DEFAULT_ADDRESS
from baton.errors import BatonError, ConnectionLostError, InvalidRequestError, UnavailableError
from baton.transport import rpc
from baton.transport.keys import FoundKey, find_key
from baton.transport.members import FORMAT_VERSION, MAX_VERSION_LENGTH, MEMORY_TAGS, UPGRADE_ADVICE, UpdateMode
from baton.transport.tensors import weight_frames
from baton.transport.uploads import Tensors, local_upload, named_arrays, write_upload
from baton.v1 import admin_pb2 as pb
from baton.v1.admin_pb2_grpc import AdminStub

T = TypeVar("T")
Part = TypeVar("Part", pb.UpdateWeightsRequest, pb.LoadLoraAdapterRequest)
WeightSource = str | os.PathLike[str] | Tensors

_POLL_S = 0.25
_SILENCE_S = 120  # for a router that has died or frozen to be replaced
_MAX_SENDS = 3  # of tensors whose call a lost controller or router has cut off


class Admin:
    """Changes a running cluster. Each call returns once the change is complete.

    A call outlasts the loss of the controller or of its router, and then gives the change's real outcome.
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
        first = pb.UpdateWeightsRequest(update=update)
        return self._send(first, source, lambda stub, parts: stub.UpdateWeights(parts)).weights_version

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
        self._send(pb.LoadLoraAdapterRequest(adapter=adapter), source, lambda stub, parts: stub.LoadLoraAdapter(parts))

    def unload_lora_adapter(self, name: str) -> None:
        """Take no more requests for an adapter. Those that are running finish."""
        label = checks.text(MAX_VERSION_LENGTH)("name", name)
        request = pb.UnloadLoraAdapterRequest(lora_name=label, change_id=new_change_id())
        self._change(lambda stub: stub.UnloadLoraAdapter(request))

    def reset_prefix_cache(self) -> None:
        self._change(lambda stub: stub.ResetPrefixCache(pb.ResetPrefixCacheRequest()))

    def sleep(self, abort: bool = False) -> None:
        """Give back the memory of weights and KV pools. Requests are refused until `wake`."""
        request = pb.SleepRequest(abort=abort, change_id=new_change_id())
        self._change(lambda stub: stub.Sleep(request))

    def wake(self, tags: Sequence[str] = ()) -> None:
        """With vLLM's `tags`, the cluster sleeps on until both `weights` and `kv_cache` have been named."""
        checked = [checks.one_of(*MEMORY_TAGS)("tags", each) for each in tags]
        request = pb.WakeRequest(tags=checked, change_id=new_change_id())
        self._change(lambda stub: stub.Wake(request))

    def scale(self, context: int | None = None, generation: int | None = None) -> None:
        counts = {"context": context, "generation": generation}
        given = {role: checks.integer(0)(role, count) for role, count in counts.items() if count is not None}
        request = pb.ScaleRequest(
            context=given.get("context"), generation=given.get("generation"), change_id=new_change_id()
        )
        self._change(lambda stub: stub.Scale(request))

    def restart(self, **options: Any) -> None:
        """Replace every process, one at a time, with the code that is installed now and with these new options."""
        for _ in self.restart_with_progress(options):
            pass

    def restart_with_progress(self, options: Mapping[str, Any]) -> Iterator[str]:
        """Do as `restart` does, and yield a line of text each time that it has come further."""
        check_can_restart(self.status())
        request = pb.RestartRequest(options=json.dumps(options, default=str), change_id=new_change_id())
        begun = self._repeat_until_answered(lambda stub: stub.Restart(request))
        yield from follow_restart(begun.number, self.status)
        self._await_change(request.change_id)

    def status(self) -> dict[str, Any]:
        """Return what /cluster_info gives."""
        with rpc.raising_errors():
            cluster = _fields(self._stub.GetCluster(pb.GetClusterRequest()))
        workers = [_fields(each) for each in cluster["workers"]]
        for worker in workers:
            worker.update(sorted(worker.pop("figures").items()))
            if stages := worker.pop("stages"):
                worker["stages"] = [_fields(each) for each in stages]
        cluster |= {name: _fields(cluster[name]) for name in ("controller", "restart")}
        return cluster | {"workers": workers, "routers": [_fields(each) for each in cluster["routers"]]}

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _change(self, call: Callable[[AdminStub], T]) -> T:
        self._check_connection()
        return self._repeat_until_answered(call)

    def _check_connection(self) -> None:
        """Fail at once if no router is there. Once a change may have been sent, a lost router is waited for."""
        try:
            with rpc.raising_errors():
                self._stub.GetCluster(pb.GetClusterRequest())
        except ConnectionLostError:
            raise
        except BatonError:
            pass  # the change's own error says it better, such as which key it needs

    def _repeat_until_answered(self, call: Callable[[AdminStub], T]) -> T:
        """Make a call that is safe to repeat, as any change is that carries an id."""
        deadline = 0.0
        while True:
            began_at = time.monotonic()
            try:
                with rpc.raising_errors():
                    return call(self._stub)
            except ConnectionLostError as error:
                now = time.monotonic()
                if not deadline or now - began_at > _SILENCE_S / 2:  # a call that lasted so long had got through
                    deadline = now + _SILENCE_S
                if now > deadline:
                    raise UnavailableError(
                        f"{self._address} has not answered for {_SILENCE_S} s. If the cluster still runs, it finishes "
                        f"this change if it had accepted it ({error})"
                    ) from None
            time.sleep(_POLL_S)

    def _await_change(self, change_id: str) -> pb.ChangeResponse:
        question = pb.AwaitChangeRequest(change_id=change_id)
        outcome: pb.ChangeResponse = self._repeat_until_answered(lambda stub: stub.AwaitChange(question))
        return outcome

    def _send(
        self, first: Part, source: WeightSource, call: Callable[[AdminStub, Iterator[Part]], pb.ChangeResponse]
    ) -> pb.ChangeResponse:
        """Make a change that brings tensors, unless its first message already names their path."""
        first.change_id = new_change_id()
        if isinstance(source, str | os.PathLike):
            return self._change(lambda stub: call(stub, iter([first])))
        self._check_connection()
        num_sends = _MAX_SENDS if isinstance(source, Mapping) else 1  # an iterator cannot be read again
        for _ in range(num_sends - 1):
            try:
                return self._send_tensors(first, source, call)
            except UnavailableError as error:
                if UnavailableError.NOT_ACCEPTED not in str(error):
                    raise
            first.change_id = new_change_id()
        return self._send_tensors(first, source, call)

    def _send_tensors(
        self, first: Part, tensors: Tensors, call: Callable[[AdminStub, Iterator[Part]], pb.ChangeResponse]
    ) -> pb.ChangeResponse:
        """Write the tensors into the controller's folder if this process can, or else stream them."""
        with local_upload(self._stub) as upload:
            if upload:
                write_upload(upload, tensors)
                naming = type(first)()
                naming.CopyFrom(first)
                given = naming.update if isinstance(naming, pb.UpdateWeightsRequest) else naming.adapter
                given.upload = upload.key
                return self._repeat_until_answered(lambda stub: call(stub, iter([naming])))
        failures = []

        def parts() -> Iterator[Part]:
            yield first
            try:
                for named in named_arrays(tensors):
                    yield from (type(first)(tensor=frame) for frame in weight_frames(*named))
            except Exception as error:  # gRPC would swallow it in a thread of its own
                failures.append(error)
                yield type(first)()  # which the controller refuses, even after the last tensor

        try:
            with suppress(ConnectionLostError), rpc.raising_errors():
                return call(self._stub, parts())
        except InvalidRequestError as refusal:
            raise (failures[0] if failures else refusal) from None
        return self._await_change(first.change_id)


def new_change_id() -> str:
    return uuid.uuid4().hex


def check_can_restart(status: dict[str, Any]) -> None:
    """Refuse to restart a cluster whose processes this Baton could not join, before any of them is touched."""
    if status.get("format_version") != FORMAT_VERSION:
        raise InvalidRequestError(UPGRADE_ADVICE)


def follow_restart(number: int, status: Callable[[], dict[str, Any]]) -> Iterator[str]:
    """Yield a restart's progress until it has ended. Whatever gives the `status` is replaced too, so it may be away."""
    answered_at = time.monotonic()
    progress = ""
    while True:
        try:
            restart = status()["restart"]
        except UnavailableError:
            if time.monotonic() > answered_at + _SILENCE_S:
                raise
        else:
            answered_at = time.monotonic()
            if restart["number"] > number or (restart["number"] == number and restart["state"] != "running"):
                return
            if restart["progress"] not in ("", progress):
                progress = restart["progress"]
                yield progress
        time.sleep(_POLL_S)


def _fields(message: Any) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}
