"""The runner of a worker with stages. It computes the last stage itself, so that the logits are at hand.

1. `send` gives a step to the first stage, and returns at once.
2. A thread for each earlier stage waits for its results, and passes them on to the next stage with the step's plan.
3. `finish` waits until the oldest step has come through, and computes the last stage.

Every stage takes the steps in the order in which they were sent. So a step may read KV that an unfinished one writes,
or reuse blocks that an unfinished one reads. All other access to blocks first waits at a `fence`.

A step that fails leaves the stages' KV out of step with the scheduler's, so any failure loses the worker.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

import grpc
import numpy as np

from baton.config import EngineConfig
from baton.engine.children import WorkerLost
from baton.engine.core.tables import BlockCopy
from baton.engine.kv.transfer import KvMover
from baton.engine.parts import DeviceParts
from baton.engine.pipeline.blocks import CachePart, LocalPool, RemotePool, StagePool, StagesMover
from baton.engine.pipeline.steps import from_message, pack_steps, run_step
from baton.engine.runner import Chunk, Commit, Fence, Rows
from baton.errors import TransferError
from baton.models.caches import caches_of
from baton.models.description import ModelDescription
from baton.models.stages import Stage
from baton.models.tensors.weights import Weights, fingerprint
from baton.transport import rpc
from baton.transport.trust import Trust
from baton.v1.stages_pb2 import StageStep, StageTaps
from baton.v1.stages_pb2_grpc import PipelineStageStub
from baton.worker.stages import LoadedStage, StageHost

T = TypeVar("T")

# A channel pings every 10 s, and would by default wait a minute for the answer of a frozen stage.
_PATIENCE = [("grpc.http2.ping_timeout_ms", 20_000)]

# An entry is one step's messages, for this stage and for each later one. None says that no step will come.
Inbox = SimpleQueue[list[StageStep] | None]


class PipelineRunner:
    """Owns the last stage's runner, the other stages' hosts and the calls to them. It is a `Pipeline`."""

    def __init__(
        self, config: EngineConfig, last: DeviceParts, hosts: list[StageHost], loaded: list[LoadedStage], trust: Trust
    ) -> None:
        self._last = last.runner
        self._hosts = hosts
        self._digests = [each.digests for each in loaded]
        self.addresses = [each.address for each in loaded]
        self._channels = [rpc.open_channel(address, trust, aio=False, more=_PATIENCE) for address in self.addresses]
        self._stubs = [PipelineStageStub(channel) for channel in self._channels]
        model = self.weights.model.architecture
        stages = Stage.all(config.pipeline_parallel_size)
        self.num_stages = len(stages)
        self.num_ranks = (len(hosts) + 1) * self._last.num_ranks
        self.kv_layout = self._last.kv_layout
        self.caches = caches_of(model, config)
        self._cache_indices = [stage.cache_indices(model, self.caches) for stage in stages]
        self._layers = [[stage.layers(model, cache) for cache in self.caches] for stage in stages]
        self._image_levels = [stage.image_levels(model) for stage in stages]
        self.movers = [self._mover(index, config, last.movers) for index in range(len(self.caches))]

        self._progress = threading.Condition()  # guards the next five
        self._copies: list[BlockCopy] = []  # they go with the next step
        self._num_sent = 0
        self._num_finished = 0
        self._loss: WorkerLost | None = None
        self._on_loss: list[Callable[[BaseException], object]] = []
        self._inboxes: list[Inbox] = [SimpleQueue() for _ in stages]
        self._relays = [
            threading.Thread(target=self._relay, args=(index,), name="baton-relay", daemon=True)
            for index in range(len(hosts))
        ]
        for relay in self._relays:
            relay.start()
        if last.on_loss:
            last.on_loss(lambda error: self._lose(str(error)))

    @property
    def weights(self) -> Weights:
        return self._last.weights

    @property
    def fingerprint(self) -> str:
        digests = {name: digest for each in [*self._digests, self._last.digests] for name, digest in each.items()}
        _, _, precision = self._last.fingerprint.partition("/")
        return f"{fingerprint(digests)}/{precision}"

    def on_loss(self, report: Callable[[BaseException], object]) -> None:
        """Have another thread call `report` when a stage or a rank is lost."""
        with self._progress:
            self._on_loss.append(report)
            if self._loss:
                report(self._loss)

    # Steps

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def copy_block(self, cache: int, source: int, target: int) -> None:
        with self._progress:
            self._copies.append(BlockCopy(cache, source, target))

    def send(self, chunks: list[Chunk]) -> None:
        self._inboxes[0].put(pack_steps(self._copies, chunks, self._image_levels))
        with self._progress:
            self._copies = []
            self._num_sent += 1

    def finish(self) -> Rows:
        steps = None if self._loss else self._inboxes[-1].get()
        if steps is None:
            raise WorkerLost(str(self._loss))
        try:
            logits = run_step(self._last, self._cache_indices[-1], steps[0])
        except Exception as error:
            raise WorkerLost(f"the last stage failed: {error!r}") from error
        with self._progress:
            self._num_finished += 1
            self._progress.notify_all()
        return logits

    def forward(self, chunks: list[Chunk], drawn: Sequence[Rows] = ()) -> Rows:
        """Run one step through an empty pipeline."""
        self.send(chunks)
        return self.finish()

    def fence(self) -> Fence:
        with self._progress:
            num_begun = self._num_sent + self.has_copies

        def wait() -> None:
            with self._progress:
                self._progress.wait_for(lambda: self._loss or self._num_finished >= num_begun)
            if self._loss:
                raise TransferError(f"the worker's steps will never end: {self._loss}")
            self._last.fence()()

        return wait

    def abandon(self) -> None:
        with self._progress:
            self._on_loss.clear()
        self._lose("the worker has stopped")

    def read_taps(self, cache: int, blocks: list[int], slots: list[int]) -> Rows:
        cache = range(len(self.caches))[cache]  # a drafting head counts from the end
        all_layers = self.caches[cache].layers
        _, size = all_layers[0].kept.shape
        taps = np.empty((len(slots), len(all_layers), size), np.float32)
        for stage, layers in enumerate(self._layers):
            if own := layers[cache]:
                index = self._cache_indices[stage].index(cache)
                taps[:, own] = self._taps_of(stage, index, blocks, slots).reshape(len(slots), len(own), -1)
        return self._last.to_device(taps.reshape(len(slots), -1))

    def predict(self, chunks: list[Chunk], states: Rows, are_taps: bool) -> tuple[Rows, Rows]:
        raise AssertionError("a drafting head has one stage")

    def new_rows(self, num_rows: int) -> Rows:
        return self._last.new_rows(num_rows)

    def to_host(self, rows: Rows) -> np.ndarray:
        return self._last.to_host(rows)

    def warm(self, first_unused: list[int]) -> bool:
        """Warm only this stage. A page's first write is short beside the hops that the others' steps and KV make."""
        return self._last.warm([first_unused[index] for index in self._cache_indices[-1]])

    def rest(self) -> None:
        self._last.rest()

    # Changes. The engine commits one only while the pipeline is empty.

    def stage_weights(self, model: ModelDescription) -> Commit | None:
        """The stages go one by one, so that those of one machine do not count on the same free memory."""
        if not all(host.stage_weights(model) for host in self._hosts):
            return None
        if (commit_last := self._last.stage_weights(model)) is None:
            return None

        def commit() -> None:
            self._digests = self._change(lambda host: host.commit_weights(), commit_last)

        return commit

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> Commit:
        for host in self._hosts:
            host.stage_adapter(digest, files)
        commit_last = self._last.stage_adapter(digest, files)

        def commit() -> None:
            self._change(lambda host: host.commit_adapter(digest), commit_last)

        return commit

    def drop_adapter(self, digest: str) -> None:
        self._change(lambda host: host.drop_adapter(digest), lambda: self._last.drop_adapter(digest))

    def close(self) -> None:
        self.abandon()
        for channel in self._channels:
            channel.close()
        for relay in self._relays:
            relay.join()
        for host in self._hosts:
            host.close()
        self._last.close()

    def _change(self, on_host: Callable[[StageHost], T], on_last: Commit) -> list[T]:
        """Change all stages at once. If one fails they may differ, and the worker must not go on."""
        try:
            with ThreadPoolExecutor(len(self._hosts)) as threads:
                results = threads.map(on_host, self._hosts)
                on_last()
            return list(results)
        except Exception as error:
            raise WorkerLost(f"a stage failed to make a change: {error}") from error

    def _relay(self, index: int) -> None:
        """Keep the call to an earlier stage, and pass each result on."""
        waiting: deque[list[StageStep]] = deque()  # the later stages' messages of each step that is under way here

        def take() -> StageStep | None:
            if (steps := self._inboxes[index].get()) is None:
                return None
            waiting.append(steps[1:])
            return steps[0]

        reason = "it has ended its call"
        try:
            for hidden in self._stubs[index].RunSteps(iter(take, None)):
                later = waiting.popleft()
                later[0].hidden.CopyFrom(hidden)
                self._inboxes[index + 1].put(later)
        except grpc.RpcError as error:
            reason = str(error.details())
        except Exception as error:  # such as that of a channel that was closed before the call began
            reason = repr(error)
        self._lose(f"stage {index} is lost: {reason}")

    def _lose(self, reason: str) -> None:
        with self._progress:
            if self._loss:
                return
            self._loss = WorkerLost(reason)
            self._progress.notify_all()
            for inbox in self._inboxes:
                inbox.put(None)
            for report in self._on_loss:
                report(self._loss)

    def _taps_of(self, stage: int, cache: int, blocks: list[int], slots: list[int]) -> np.ndarray:
        if stage == len(self._stubs):
            return self._last.taps_on_host(cache, blocks, slots)
        try:
            return from_message(self._stubs[stage].ReadTaps(StageTaps(cache=cache, block_ids=blocks, slots=slots)))
        except grpc.RpcError as error:
            raise WorkerLost(f"stage {stage} is lost: {error.details()}") from error

    def _mover(self, cache: int, config: EngineConfig, last_movers: list[KvMover]) -> KvMover:
        parts = []
        for stage, layers in enumerate(self._layers):
            if layers[cache]:
                index = self._cache_indices[stage].index(cache)
                is_last = stage == len(self._stubs)
                pool: StagePool = LocalPool(last_movers[index]) if is_last else RemotePool(self._stubs[stage], index)
                parts.append(CachePart(layers[cache], pool))
        return StagesMover(self.caches[cache], config, self.kv_layout, parts, self.fence)
