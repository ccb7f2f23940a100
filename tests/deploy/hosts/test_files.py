from dataclasses import replace
from pathlib import Path

import pytest

from baton.deploy.hosts.files import keep_only, weights_in, with_weights
from baton.deploy.staging import WeightSet
from baton.storage import pool


@pytest.mark.parametrize(
    "weights", [WeightSet(), WeightSet(keys=("b", "a")), WeightSet(keys=("a",), has_first_files=False)]
)
def test_another_node_finds_the_same_tensors_in_its_own_folders(tiny, weights):
    def on(node, weights):
        model = replace(tiny, weight_files=(f"/{node}/hub/model.safetensors",))
        folder = Path(f"/{node}/packed")
        return with_weights(model, weights, lambda key: tuple(f"/{node}/{key}/{n}.safetensors" for n in "01"), folder)

    found = weights_in(on("worker", weights).weight_files, first_files=("/worker/hub/model.safetensors",))
    assert on("stage", found) == on("stage", weights)


def test_a_worker_that_leaves_removes_the_packed_weights_that_no_other_maps(tmp_path):
    for name in ("used.v1", "unused.v1"):
        (tmp_path / name).write_bytes(b"weights")
    with pool.open_to_read(tmp_path / "used.v1"):
        keep_only(tmp_path / "copies", {"key"}, tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        keep_only(tmp_path / "copies", (), tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "used.v1"]
