"""The seam between a worker's service and whatever computes its tokens."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from baton.concurrency import Mailbox
from baton.config.arithmetic import Arithmetic
from baton.models.caches import Cache
from baton.models.description import ModelDescription
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo, Piece, Sample
from baton.requests.builder import Request
from baton.requests.choices import Search

CacheChange = tuple[bytes, bool]  # a block's hash, and whether it is cached now


@dataclass(frozen=True)
class KvOffer:
    """The blocks that a lease has ready, as the backend describes them to the context worker's service."""

    opaque: bytes  # for the backend that will decode
    # What FetchKv serves; nothing if the backend moves KV itself. `read(first, stop)` yields each block in the
    # host's memory, where it stays until the next is asked for.
    num_blocks: int = 0
    layout: str = ""
    read: Callable[[int, int], AsyncGenerator[np.ndarray, None]] | None = None
    stage: Callable[[], None] | None = None  # a copy that `opaque` refers to; the backend makes it first, in a thread
    # This turns false when the lease ends or is revoked. A read counts only if it is still true afterwards.
    is_intact: Callable[[], bool] = lambda: True
    serving: Callable[[], AbstractContextManager[None]] = nullcontext  # while a peer reads by other means


@dataclass(frozen=True)
class Handoff:
    first_tokens: list[Sample]
    num_cached: int
    kv: KvOffer


class RemoteKv(Protocol):
    """KV that a backend can read into its pools."""

    @property
    def opaque(self) -> bytes: ...

    async def fetch(self, first_block: int, targets: list[np.ndarray], layout: str) -> None:
        """Fill `targets`, or raise a `BatonError`. Nothing writes to them after this ends."""

    def held(self) -> AbstractAsyncContextManager[None]:
        """Keep the blocks in place while they are read by other means. Raises if they were let go early."""


class PeerKv(RemoteKv, Protocol):
    """The KV of another worker."""

    arithmetic: Arithmetic

    def progress(self) -> AsyncGenerator[tuple[RemoteKv, int], None]:
        """Yield the blocks that are ready so far, and their number, until the peer has computed the whole prompt."""


class Prefix(NamedTuple):
    """The KV of a prompt's start, which another worker has."""

    kv: PeerKv
    num_tokens: int
    release: Callable[[], None]


class EarlyReader(Protocol):
    """Hears of a prompt's blocks while it is being computed."""

    def offer(self, offer: KvOffer) -> None:
        """Take all blocks that are ready so far."""

    def revoke(self) -> None:
        """Forget those blocks, because the prompt was preempted. No more come before the handoff."""


class PrefillPlan(NamedTuple):
    """What else a prefill takes and gives. A backend that tells no `caches` gets none of it."""

    prefix: Prefix | None = None
    early_reader: EarlyReader | None = None
    is_cached_prefix: bool = False  # the prompt is mostly cached here, and is the start of a context worker's prompt


class Replies(Protocol):
    """Where a backend sends its results. Call it on the event loop. No call waits for the router."""

    def send(self, pieces: list[Piece]) -> None: ...

    def release_kv(self) -> None:
        """The KV source is no longer needed."""

    def prompt_computed(self, num_cached: int) -> None: ...


Decode = Callable[[Request, Search, PeerKv | None, Replies], Awaitable[None]]


class Backend(Protocol):
    info: ModelInfo
    tokenizer: Tokenizer
    caches: tuple[Cache, ...]  # none if it does not tell
    shares_memory: bool  # with a peer on its host
    encoding_cost: float  # of one token of an image, in prompt tokens

    @property
    def arithmetic(self) -> Arithmetic: ...

    def start(self, on_failure: Callable[[str], None]) -> None:
        """Call it on the event loop that will serve. There, `on_failure` hears why it can compute no more.

        Its open calls may then hang, so whoever made them must end them.
        """

    def stop(self) -> None:
        """Give back all memory, threads and processes. It blocks, and no call may still be open."""

    def prefill(
        self, request: Request, send: Callable[[list[Piece]], None], plan: PrefillPlan = PrefillPlan()
    ) -> AbstractAsyncContextManager[Handoff]:
        """Compute a prompt and its first tokens. Its blocks are held until the context is left."""

    def import_early(self, request: Request, kv: PeerKv, replies: Replies) -> AbstractAsyncContextManager[Decode]:
        """Start to import a prompt's KV while a peer computes it. Leaving the context frees all that has come.

        The context gives a function to call in place of `decode`, once the handoff is there.
        """

    async def decode(self, request: Request, search: Search, kv: PeerKv | None, replies: Replies) -> None:
        """Carry a search with live sequences to its end. Cancelling frees all that it holds."""

    def decline(self, request: Request, kv: RemoteKv) -> None:
        """Say that a handoff will not be decoded from. If only a pull frees its KV, pull that and discard it."""

    def watch_cache(self) -> AbstractAsyncContextManager[Mailbox[CacheChange]]:
        """Report every cached block, and then each change."""

    def stats(self) -> dict[str, int]: ...


@runtime_checkable
class Changeable(Protocol):
    """A backend whose weights, adapters and cache can change while it runs. These calls block, so not on its loop."""

    def stage_weights(self, model: ModelDescription) -> Callable[[], Awaitable[None]] | None:
        """Get ready beside the running calls. What it returns switches, once none is open, and empties the cache.

        Return None if there is no room for that, and a new backend has to load them.
        """

    def set_adapters(self, adapters: Mapping[str, tuple[str, ...]]) -> None:
        """Have exactly these adapters, whose files are given by digest."""

    def reset_prefix_cache(self) -> None: ...
