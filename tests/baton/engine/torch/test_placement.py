"""Which GPUs a worker's stages take. The GPUs are stand-ins."""

from types import SimpleNamespace

import pytest
import torch

from baton.config import EngineConfig
from baton.engine import torch_loading
from baton.engine.pipeline import local

THREE_STAGES = EngineConfig(device="cuda", tensor_parallel_size=2, pipeline_parallel_size=3)


def test_child_stages_take_the_gpus_after_the_workers_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(local, "ChildStage", lambda trust, num_sharing, first_gpu: first_gpu)
    assert local.ChildStages().start(THREE_STAGES) == [3, 5]


@pytest.mark.parametrize(
    ("first_gpu", "free_bytes", "least"),
    [(1, [1, 9, 9, 9, 9, 9, 5, 1], 5), (0, [9, 7], 7)],
    ids=["with-child-stages", "under-ray"],
)
def test_the_pool_is_sized_for_the_fullest_gpu_that_the_stages_take(monkeypatch, first_gpu, free_bytes, least):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: first_gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_bytes))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes[torch.device(device).index], 10))
    monkeypatch.setattr(torch_loading, "gpu_blocks_that_fit", lambda config, model, draft, room_bytes, _: room_bytes)
    assert torch_loading.blocks_that_fit(THREE_STAGES, SimpleNamespace(architecture=None), None, 1) == least
