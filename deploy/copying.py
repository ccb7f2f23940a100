"""Copying staged weights and adapters between the controller's folder and those of the workers."""

import asyncio
import re
from collections.abc import Callable
from itertools import count
from pathlib import Path

from safetensors.numpy import save_file

from baton.deploy.staging import files_in, filling, read_frames, read_tensors
from baton.errors import NotFoundError
from baton.transport import rpc
from baton.transport.tensors import weight_frames
from baton.transport.trust import Trust
from baton.v1.workers_pb2 import FetchWeightsRequest
from baton.v1.workers_pb2_grpc import WeightStoreStub


class WeightStoreService:
    """Sends the tensors of a staged folder to another member. The controller and every worker offer it."""

    def __init__(self, folder_of: Callable[[str], Path]) -> None:
        self._folder_of = folder_of

    @rpc.handler
    async def FetchWeights(self, request: FetchWeightsRequest, context: rpc.Context) -> None:
        if not (re.fullmatch("[0-9a-f]{32}", request.key) and (files := files_in(self._folder_of(request.key)))):
            raise NotFoundError("these weights are no longer staged")
        tensors = read_tensors(files)
        while named := await asyncio.to_thread(next, tensors, None):
            for frame in weight_frames(*named):
                await context.write(frame)


async def fetch_folder(address: str, trust: Trust, folder: Path) -> None:
    """Fill `folder` from the member at `address`, which has a folder of the same name."""
    channel = rpc.open_channel(address, trust)
    try:
        request = FetchWeightsRequest(key=folder.name)
        with filling(folder) as part, rpc.open_call(WeightStoreStub(channel).FetchWeights(request)) as frames:
            numbers = count()
            async for name, tensor in read_frames(frames):
                await asyncio.to_thread(save_file, {name: tensor}, part / f"{next(numbers)}.safetensors")
    finally:
        await channel.close()
