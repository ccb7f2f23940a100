import os

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this when it is first imported, which transformers may do
    os.environ["TRITON_INTERPRET"] = "1"

from baton.models.hub import describe
from tests.support.clusters import in_process
from tests.support.models import load_reference, save_tiny_model


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return describe(tiny_folder)


@pytest.fixture(scope="session")
def reference(tiny_folder):
    return load_reference(tiny_folder)


@pytest.fixture
def device():
    return "cpu"


def _shared_cluster(name, **settings):
    """One cluster for many tests, checked for leaked blocks after each."""

    @pytest.fixture(scope="session", name=f"{name}_cluster")
    def running(tiny):
        with in_process(tiny, **settings) as cluster:
            yield cluster

    @pytest.fixture(name=name)
    def checked(request):
        cluster = request.getfixturevalue(f"{name}_cluster")
        yield cluster
        cluster.assert_idle()

    return running, checked


_split_cluster, _split = _shared_cluster("split", kv_transport="grpc", enable_prefix_caching=False)
_baseline_cluster, _baseline = _shared_cluster("baseline", context=0, enable_prefix_caching=False)
_precise_cluster, _precise = _shared_cluster("precise", kv_dtype="float32", compute_dtype="float32")
_drafting_cluster, _drafting = _shared_cluster("drafting", speculation="suffix")
