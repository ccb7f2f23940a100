"""Many updates of a model that is large enough for the workers to share its packed weights."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file

from baton import Admin, SamplingParams
from baton.models.hub import describe
from tests.support.clusters import in_process, served, wait_for
from tests.support.models import save_tiny_model
from tests.support.workloads import bits

SIZES = {"hidden_size": 512, "intermediate_size": 8192, "num_attention_heads": 8, "head_dim": 32}
REQUEST = list(range(5, 55)), SamplingParams(max_tokens=4, ignore_eos=True, seed=0, logprobs=0)


def packed_files(cluster):
    """Return the files of updates that each worker maps."""
    maps = [psutil.Process(worker["pid"]).memory_maps() for worker in cluster.workers()]
    return [{Path(each.path) for each in own if "/packed-" in each.path} for own in maps]


def test_the_workers_map_one_file_and_updates_take_turns_in_the_same_files(tmp_path):
    folder = save_tiny_model(tmp_path / "model", initializer_range=0.02, **SIZES)
    tensors = load_file(f"{folder}/model.safetensors")
    flags = "--state-dir", tmp_path / "state", "--kv-blocks", 64, "--max-local-prefill-length", 0
    handles = []  # they read nothing, but keep a file's number from going to a new one
    answers = []

    def uploads():
        return list(tmp_path.glob("state/**/weights/*/*.safetensors"))

    with served(folder, *flags) as cluster, Admin(cluster.grpc_address) as admin:
        for turn in range(6):
            tensors["model.layers.1.mlp.up_proj.weight"] *= 1.5
            admin.update_weights(tensors)
            answers.append(bits(cluster.client.generate(*REQUEST)))
            if turn == 3:
                (victim,) = cluster.workers("context")
                os.kill(victim["pid"], signal.SIGKILL)
                wait_for(lambda: [(w["state"], w["restarts"]) for w in cluster.workers("context")] == [("ready", 1)])
            (packed,), others = packed_files(cluster)
            assert others == {packed}
            wait_for(lambda: len(uploads()) == 1)
            handles += [os.open(each, os.O_PATH) for each in (packed, *uploads())]
        assert len({os.fstat(each).st_ino for each in handles}) == 4
        assert len(list(packed.parent.glob("*.v1"))) == 2
    for each in handles:
        os.close(each)
    assert not packed.parent.exists()
    save_file(tensors, tmp_path / "last.safetensors")
    with in_process(replace(describe(folder), weight_files=(str(tmp_path / "last.safetensors"),))) as fresh:
        assert answers[-3] != answers[-1] == bits(fresh.client.generate(*REQUEST))
