from dataclasses import replace

import pytest

from baton.deploy.hosts.files import weights_in, with_weights
from baton.deploy.staging import WeightSet


@pytest.mark.parametrize(
    "weights", [WeightSet(), WeightSet(keys=("b", "a")), WeightSet(keys=("a",), has_first_files=False)]
)
def test_another_node_finds_the_same_tensors_in_its_own_folders(tiny, weights):
    def on(node, weights):
        model = replace(tiny, weight_files=(f"/{node}/hub/model.safetensors",))
        return with_weights(
            model, weights, lambda key: (f"/{node}/{key}/0.safetensors", f"/{node}/{key}/1.safetensors")
        )

    found = weights_in(on("worker", weights).weight_files, first_files=("/worker/hub/model.safetensors",))
    assert on("stage", found) == on("stage", weights)
