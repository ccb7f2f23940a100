"""Each private name in `baton/engine/torch/private.py` is still in the installed torch."""

from operator import attrgetter

import pytest
import torch

GLOO = "distributed.ProcessGroupGloo"
CUDA_ONLY = pytest.mark.skipif(not torch.version.cuda, reason="needs a torch with CUDA")


@pytest.mark.parametrize(
    "name",
    [
        f"{GLOO}._Options._devices",
        f"{GLOO}._Options._timeout",
        f"{GLOO}._set_default_timeout",
        f"{GLOO}._allgather_base",
        pytest.param("distributed.ProcessGroupNCCL._allgather_base", marks=CUDA_ONLY),
        pytest.param("_C._host_emptyCache", marks=CUDA_ONLY),
    ],
)
def test_torch_still_has_it(name):
    try:
        attrgetter(name)(torch)
    except AttributeError:
        pytest.fail(f"torch {torch.__version__} no longer has torch.{name}: change baton/engine/torch/private.py")
