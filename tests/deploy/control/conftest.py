import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from baton.config import ClusterConfig
from baton.deploy.control import controller, store
from baton.deploy.deployment import Deployment
from baton.transport.trust import Trust
from tests.support.runtime import Runtime


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "serve_control", lambda *_: (AsyncMock(), "nowhere:1"))
    monkeypatch.setattr(controller, "prepare_restart", lambda old, config: replace(old, config=config))
    monkeypatch.setattr(store, "files_in", lambda folder: ("pretend.safetensors",))

    async def start(num_nodes=1, gpus=0, **settings):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:  # of a cluster that the test is done with
            task.cancel()
        model = intake = SimpleNamespace(name="tiny", names=("tiny",), architecture=None)
        deployment = Deployment(
            ClusterConfig(**settings), model, None, intake, Trust(), None, str(tmp_path), str(tmp_path)
        )
        runtime = Runtime(deployment, num_nodes, gpus)
        runtime.renew_controller()
        await runtime.ask("start")
        return runtime.controller, runtime

    return start
