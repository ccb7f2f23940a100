import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import transformers

from baton.config import ClusterConfig
from baton.deploy.control import controller, store
from baton.deploy.deployment import Deployment
from baton.models.configs import architecture_of
from baton.transport.trust import Trust
from tests.support.runtime import Runtime


@pytest.fixture(scope="session")
def architecture():
    """Its 24 heads allow 3 ranks too, but only 1, 2, 4 and 8 are exact."""
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 24, "num_hidden_layers": 4}
    return architecture_of(transformers.LlamaConfig(**sizes))


@pytest.fixture
def start(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "serve_control", lambda *_: (AsyncMock(), "nowhere:1"))
    monkeypatch.setattr(controller, "prepare_restart", lambda old, config: replace(old, config=config))
    monkeypatch.setattr(store, "files_in", lambda folder: ("pretend.safetensors",))

    async def start(num_nodes=1, gpus=0, **settings):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:  # of a cluster that the test is done with
            task.cancel()
        model = intake = SimpleNamespace(name="tiny", names=("tiny",), architecture=architecture)
        deployment = Deployment(
            ClusterConfig(**settings), model, None, intake, Trust(), None, str(tmp_path), str(tmp_path)
        )
        runtime = Runtime(deployment, num_nodes, gpus)
        runtime.renew_controller()
        await runtime.ask("start")
        return runtime.controller, runtime

    return start
