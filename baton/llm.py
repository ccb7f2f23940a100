"""A cluster for the length of a script.

It runs as `baton serve` in a child process, so it shares neither Ray nor torch with the caller, who may be a
trainer with a Ray of its own.
"""

import asyncio
import functools
import numbers
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, Self, TypeVar, cast

import yaml

from baton.admin import Admin, WeightSource
from baton.client import AsyncClient, Messages
from baton.concurrency import DEFAULT_CONCURRENCY, Pacer
from baton.config import DEFAULT_MODEL
from baton.errors import InvalidRequestError, StartupError
from baton.outputs import ModelInfo, RequestOutput
from baton.params import Prompt, SamplingParams
from baton.transport.keys import servers_key_in_environment
from baton.transport.members import UpdateMode
from baton.transport.startup import read_report

T = TypeVar("T")
BatchParams = SamplingParams | Sequence[SamplingParams] | None

_SERVE = sys.executable, "-P", "-m", "baton", "serve", "--until-stdin-closes"
# In a config file these would be relative to the file, so they go as flags.
_PATHS = "chat_template", "generation_config", "draft_model", "ssl_certfile", "ssl_keyfile", "kv_cache_dir", "state_dir"
_STOP_TIMEOUT_S = 60
_LAST_WORDS_S = 2  # for the rest of a failed child's output, which may be the only word of why


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all, in a thread of its own, so that it makes no difference whether the caller has a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="baton-llm", daemon=True).start()
    return loop


def _submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


class PendingOutput:
    """A request under way. Await it, or block on `result`."""

    def __init__(self, future: Future[RequestOutput]) -> None:
        self._future = future

    def result(self, timeout: float | None = None) -> RequestOutput:
        return self._future.result(timeout)

    def done(self) -> bool:
        return self._future.done()

    def abort(self) -> None:
        self._future.cancel()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return asyncio.wrap_future(self._future).__await__()


class LLM:
    """`options` are the keys of a config file, such as `generation=2` or `sampling_profiles={...}`."""

    def __init__(
        self, model: str | Path = DEFAULT_MODEL, *, concurrency: int = DEFAULT_CONCURRENCY, **options: Any
    ) -> None:
        if concurrency < 1:
            raise StartupError(f"concurrency must be at least 1, not {concurrency}")
        self._server = _Server(str(model), {"port": 0, "grpc_port": 0} | options)
        self.http_url, self.grpc_address = self._server.addresses
        self._pacer = Pacer(concurrency)
        api_keys = options.get("api_key") or servers_key_in_environment()
        api_key = api_keys[0] if isinstance(api_keys, list | tuple) else api_keys
        tls_ca = options.get("ssl_certfile")
        self._admin = Admin(self.grpc_address, options.get("admin_key"), tls_ca)

        async def connect() -> AsyncClient:
            return AsyncClient(self.grpc_address, api_key, tls_ca)

        self._client = _submit(connect()).result()

    def generate(self, prompts: Iterable[Prompt], params: BatchParams = None, **fields: Any) -> list[RequestOutput]:
        """A reply for each prompt, in order. `params` is one for all, or one for each."""
        return self._batch(self.generate_async, "prompts", prompts, params, fields)

    def chat(self, conversations: Iterable[Messages], params: BatchParams = None, **fields: Any) -> list[RequestOutput]:
        return self._batch(self.chat_async, "conversations", conversations, params, fields)

    def generate_async(self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any) -> PendingOutput:
        return self._start(lambda: self._client.generate(prompt, params, **fields))

    def chat_async(self, messages: Messages, params: SamplingParams | None = None, **fields: Any) -> PendingOutput:
        return self._start(lambda: self._client.chat(messages, params, **fields))

    def model_info(self) -> ModelInfo:
        return _submit(self._client.model_info()).result()

    def update_weights(
        self,
        source: WeightSource,
        version: str | None = None,
        *,
        mode: UpdateMode | None = None,
        partial: bool = False,
    ) -> str:
        """Switch every worker to a checkpoint or to named tensors, as `Admin` does. Returns the new version."""
        return self._admin.update_weights(source, version, mode=mode, partial=partial)

    def load_lora_adapter(self, name: str, source: WeightSource, config: Any = None, replace: bool = False) -> None:
        """Requests then pick it with `model=name`."""
        self._admin.load_lora_adapter(name, source, config, replace)

    def unload_lora_adapter(self, name: str) -> None:
        self._admin.unload_lora_adapter(name)

    def reset_prefix_cache(self) -> None:
        self._admin.reset_prefix_cache()

    def sleep(self, abort: bool = False) -> None:
        """Give back the memory of weights and KV pools, until `wake`."""
        self._admin.sleep(abort)

    def wake(self, tags: Sequence[str] = ()) -> None:
        self._admin.wake(tags)

    def close(self) -> None:
        """Cancel what still runs, and stop the cluster."""
        _submit(self._client.close()).result()
        self._admin.close()
        self._server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, call: Callable[[], Awaitable[RequestOutput]]) -> PendingOutput:
        return PendingOutput(_submit(self._pacer.run(call)))

    def _batch(
        self, start: Callable[..., PendingOutput], name: str, given: Any, params: BatchParams, fields: dict[str, Any]
    ) -> list[RequestOutput]:
        items = list(given)
        if isinstance(given, str) or (items and isinstance(items[0], numbers.Integral | Mapping)):
            items = [given]  # one alone
        settings = params if isinstance(params, Sequence) else [params] * len(items)
        if len(settings) != len(items):
            raise InvalidRequestError(f"there are {len(items)} {name}, but {len(settings)} params")
        pending: list[PendingOutput] = []
        outputs: list[RequestOutput] = []
        try:
            pending += (start(item, each, **fields) for item, each in zip(items, settings, strict=True))
            outputs += (each.result() for each in pending)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{name}[{len(outputs)}]: {error}") from None
        finally:
            for each in pending[len(outputs) :]:
                each.abort()
        return outputs


class _Server:
    """The child. It ends when its standard input closes, so it cannot outlive a script that crashes."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory(prefix="baton-") as folder:
            config = Path(folder, "options.yaml")
            flags = [f"--{name.replace('_', '-')}={options.pop(name)}" for name in _PATHS if options.get(name)]
            flags += [f"--lora-modules={each}" for each in options.pop("lora_modules", None) or ()]
            try:
                config.write_text(yaml.safe_dump(options, sort_keys=False))
            except yaml.YAMLError as error:
                raise StartupError(f"an option is no plain number, text, list or dict: {error}") from None
            try:
                self.addresses = self._start([*flags, "-c", str(config), "--", model])
            except StartupError as error:
                raise StartupError(str(error).replace(str(config), "LLM's options")) from None

    def _start(self, arguments: list[str]) -> tuple[str, str]:
        ours, theirs = os.pipe()
        with open(ours, "rb") as report:
            with open(theirs, "wb"):  # once only the child has it, the child's death ends the report
                process = subprocess.Popen(
                    [*_SERVE, f"--report-fd={theirs}", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs],
                    text=True,
                    errors="replace",
                    start_new_session=True,  # Ctrl-C in a notebook is for the running cell
                )
            self.pid = process.pid
            self.stop = weakref.finalize(self, _stop, process)
            forwarding = threading.Thread(target=_forward, args=[process.stdout], name="baton-llm-log", daemon=True)
            forwarding.start()
            try:
                return read_report(report.readline())
            except BaseException:
                self.stop()
                forwarding.join(_LAST_WORDS_S)
                raise


def _forward(output: IO[str]) -> None:
    with output:
        for line in output:
            sys.stderr.write(line)


def _stop(process: "subprocess.Popen[str]") -> None:
    cast(IO[str], process.stdin).close()
    process.send_signal(signal.SIGINT)  # a forked copy of the caller may hold the pipe open
    try:
        process.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
