"""An earlier stage of a worker, inside its own process."""

import asyncio
import gc
import logging
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from baton.config import EngineConfig
from baton.engine.arithmetic import arithmetic_of
from baton.engine.parts import DeviceParts
from baton.engine.pipeline.blocks import LocalPool
from baton.engine.pipeline.steps import run_step, to_message
from baton.engine.runner import Commit, StageRunner
from baton.engine.stage_loading import load_stage
from baton.errors import BatonError
from baton.models.caches import caches_of
from baton.models.description import ModelDescription
from baton.models.stages import Stage
from baton.transport import rpc
from baton.transport.trust import Trust
from baton.v1 import stages_pb2 as pb
from baton.v1 import stages_pb2_grpc as services
from baton.worker.stages import LoadedStage

logger = logging.getLogger(__name__)


class StageService(services.PipelineStageServicer):
    """Computes steps in one thread, and moves blocks on the event loop meanwhile."""

    def __init__(self, parts: DeviceParts, cache_indices: list[int], stepping: ThreadPoolExecutor) -> None:
        self._runner = parts.runner
        self._pools = [LocalPool(mover) for mover in parts.movers]
        self._cache_indices = cache_indices
        self._stepping = stepping
        self._loss: Future[BaseException] = Future()
        if parts.on_loss:
            parts.on_loss(self._loss.set_result)

    @rpc.handler
    async def RunSteps(self, steps: AsyncIterator[pb.StageStep], context: rpc.Context) -> None:
        """The call fails if a step does, or if a rank dies. The worker is then lost."""
        computing: asyncio.Queue[Future[pb.StageRows]] = asyncio.Queue()

        async def take_steps() -> None:
            """A step is computed while the last one's results are still being sent."""
            async for step in steps:
                computing.put_nowait(self._stepping.submit(self._compute, step))

        async def send_results() -> None:
            while True:
                await context.write(await asyncio.wrap_future(await computing.get()))

        async def watch_ranks() -> None:
            raise BatonError(str(await asyncio.shield(asyncio.wrap_future(self._loss))))

        tasks = [asyncio.create_task(each()) for each in (take_steps, send_results, watch_ranks)]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.gather(*ended)

    @rpc.handler
    async def ReadBlocks(self, request: pb.StageBlocks, context: rpc.Context) -> pb.StageBytes:
        return pb.StageBytes(contents=await self._pools[request.cache].read(list(request.block_ids)))

    @rpc.handler
    async def WriteBlocks(self, request: pb.StageBlocks, context: rpc.Context) -> pb.StageBytes:
        await self._pools[request.cache].write(list(request.block_ids), request.contents)
        return pb.StageBytes()

    @rpc.handler
    async def ReadTaps(self, request: pb.StageTaps, context: rpc.Context) -> pb.StageRows:
        places = request.cache, list(request.block_ids), list(request.slots)
        return to_message(await asyncio.to_thread(self._runner.taps_on_host, *places))

    def _compute(self, step: pb.StageStep) -> pb.StageRows:
        try:
            return to_message(run_step(self._runner, self._cache_indices, step))
        except BaseException as error:  # a lost rank raises no `Exception`, and would end the event loop
            logger.exception("a step failed")
            raise BatonError(f"a step failed: {error!r}") from None


class StageServer:
    """A `StageHost` for the stage in this process. It can load again after `close`.

    `num_local_stages` of the worker's stages divide this machine's cores. The stage's GPUs start at `first_gpu`.
    """

    def __init__(self, trust: Trust, host: str = "127.0.0.1", num_local_stages: int = 1, first_gpu: int = 0) -> None:
        self._trust = trust
        self._host = host
        self._num_local_stages = num_local_stages
        self._first_gpu = first_gpu
        self._closing = ExitStack()
        self._runner: StageRunner | None = None
        self._staged_weights: Commit | None = None
        self._staged_adapters: dict[str, Commit] = {}

    def load(self, model: ModelDescription, config: EngineConfig, index: int) -> LoadedStage:
        self.close()
        stage = Stage(index, config.pipeline_parallel_size)
        parts = load_stage(model, config, stage, num_local_stages=self._num_local_stages, first_gpu=self._first_gpu)
        self._runner = parts.runner
        self._closing.callback(parts.runner.close)
        stepping = self._closing.enter_context(ThreadPoolExecutor(1, "baton-stage"))
        cache_indices = stage.cache_indices(model.architecture, caches_of(model.architecture, config))
        address = self._serve(StageService(parts, cache_indices, stepping))
        runner = parts.runner
        return LoadedStage(address, runner.digests, runner.weights.sample(), arithmetic_of(model, config, runner))

    def stage_weights(self, model: ModelDescription) -> bool:
        assert self._runner
        self._staged_weights = None  # it gives its memory back before the next is made
        self._staged_weights = self._runner.stage_weights(model)
        return self._staged_weights is not None

    def drop_staged_weights(self) -> None:
        """Give back the memory of an update that was called off."""
        self._staged_weights = None

    def commit_weights(self) -> dict[str, bytes]:
        assert self._runner
        assert self._staged_weights
        self._staged_weights()
        self._staged_weights = None
        return self._runner.digests

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> None:
        assert self._runner
        self._staged_adapters[digest] = self._runner.stage_adapter(digest, files)

    def commit_adapter(self, digest: str) -> None:
        self._staged_adapters.pop(digest)()

    def drop_adapter(self, digest: str) -> None:
        assert self._runner
        self._runner.drop_adapter(digest)

    def close(self) -> None:
        self._closing.close()
        self._runner = None
        self._staged_weights = None
        self._staged_adapters = {}
        gc.collect()

    def _serve(self, service: StageService) -> str:
        """Serve from a thread of its own until `close`, and return the address."""
        address: Future[str] = Future()
        stopped: Future[None] = Future()

        async def serve() -> None:
            try:
                server, bound = rpc.bind_member_server(self._host, 0, self._trust)
                services.add_PipelineStageServicer_to_server(service, server)
                await server.start()
            except Exception as error:
                address.set_exception(error)
                return
            address.set_result(bound)
            await asyncio.wrap_future(stopped)
            await server.stop(None)

        thread = threading.Thread(target=asyncio.run, args=(serve(),), name="baton-stage-server", daemon=True)
        thread.start()
        self._closing.callback(thread.join)
        self._closing.callback(stopped.set_result, None)
        return address.result()
