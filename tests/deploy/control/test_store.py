"""The controller's folder of weights: when it is lost, and when its disk is full."""

import os
import shutil
import subprocess
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest
from safetensors.numpy import save_file
from safetensors.torch import load_file

from baton import Admin, BatonError
from baton.config import ClusterConfig, EngineConfig
from baton.deploy.control.adapter_reader import AdapterReader
from baton.deploy.control.service import ControlService, serve_control
from baton.deploy.control.store import Peer, Store
from baton.deploy.copying import WeightStoreService, fetch_folder
from baton.deploy.hosts.worker import serve_worker
from baton.deploy.staging import WeightSet, files_in, new_key, overlaid, read_tensors
from baton.errors import StorageError, UnavailableError
from baton.transport.trust import Trust
from baton.worker.channel import BackendHolder
from tests.support.adapters import adapted_model
from tests.support.clusters import run, wait_for

TRUST = Trust.mint(tls=True)


def peer(address="", **has_copy):
    return Peer("worker", "node", address, SimpleNamespace(call=AsyncMock(**has_copy)))


@contextmanager
def worker_with(folder):
    async def start():
        return await serve_worker(BackendHolder(), TRUST, store=WeightStoreService(folder.joinpath))

    server, address = run(start())
    try:
        yield peer(address, return_value=True)
    finally:
        run(server.stop(None))


def test_a_lost_folder_is_refilled_from_the_worker_that_has_it(tiny_folder, tmp_path):
    key = new_key()
    copy = Path(shutil.copytree(tiny_folder, tmp_path / "worker" / key))
    dead = peer(side_effect=UnavailableError("its process is gone"))
    without = peer(return_value=False)
    deployment = SimpleNamespace(store=tmp_path / "controller", trust=TRUST)
    with worker_with(copy.parent) as holder:
        run(Store(deployment).refill([key], [dead, without, holder]))
    np.testing.assert_equal(*(dict(read_tensors(files_in(each))) for each in (deployment.store / key, copy)))


def test_a_partial_update_does_not_drop_an_earlier_one_whose_files_are_gone(tiny, tmp_path):
    (tmp_path / "new").mkdir()
    save_file({"model.norm.weight": np.ones(72, np.float32)}, tmp_path / "new/0.safetensors")
    with pytest.raises(BatonError, match="an earlier update is gone"):
        overlaid(WeightSet("1", ("old",)), "2", "new", tmp_path, tiny.architecture)


@pytest.fixture
def full_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("way", ["checkpoint", "upload", "stream", "adapter"])
def test_an_update_on_a_full_disk_is_one_clear_error(tiny, tiny_folder, tmp_path, full_disk, monkeypatch, way):
    config = ClusterConfig(engine=EngineConfig(enable_lora=True))
    deployment = SimpleNamespace(store=full_disk, model=tiny, config=config)
    changes = Mock(check_update=AsyncMock(), largest_weight=lambda: np.inf, has_seen=lambda _: False)
    changes.adapter_reader.return_value = AdapterReader(deployment, WeightSet())
    service = ControlService(changes, deployment)
    if way == "stream":
        monkeypatch.setattr("baton.admin.local_upload", lambda _: nullcontext())

    async def start():
        server, address = serve_control(service, "127.0.0.1", Trust())
        await server.start()
        return server, address

    server, address = run(start())
    with Admin(address) as admin, pytest.raises(StorageError, match=f"cannot write to {full_disk}.*No space left"):
        if way == "adapter":
            adapted_model(tiny_folder).save_pretrained(tmp_path / "adapter")
            admin.load_lora_adapter("name", tmp_path / "adapter")
        else:
            admin.update_weights(tiny_folder if way == "checkpoint" else load_file(f"{tiny_folder}/model.safetensors"))
    wait_for(lambda: not os.listdir(full_disk))
    run(server.stop(None))


def test_a_worker_whose_disk_is_full_says_so_and_keeps_no_part(tiny_folder, tmp_path, full_disk):
    key = new_key()
    shutil.copytree(tiny_folder, tmp_path / key)
    with worker_with(tmp_path) as holder, pytest.raises(StorageError, match="No space left"):
        run(fetch_folder(holder.address, TRUST, full_disk / key))
    assert os.listdir(full_disk) == []
