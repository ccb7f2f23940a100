import importlib
import sys

import pytest

from baton.trtllm.loading import describe
from tests.trtllm.support import STANDIN, assert_nothing_held, on_standin


def _imported():
    return [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]


@pytest.fixture(scope="module", autouse=True)
def standin():
    """It is `tensorrt_llm` for one module at a time, so that the GPU tests never take it for the real one."""
    with pytest.MonkeyPatch.context() as patch:
        for name in _imported():
            patch.delitem(sys.modules, name)
        patch.syspath_prepend(STANDIN)
        yield importlib.import_module("tensorrt_llm")
        for name in _imported():
            del sys.modules[name]


@pytest.fixture(scope="session")
def model(tiny_folder):
    return describe(tiny_folder)


def _shared_cluster(name, **settings):
    @pytest.fixture(scope="module", name=f"{name}_cluster")
    def running(model, standin):
        with on_standin(model, **settings) as cluster:
            yield cluster

    @pytest.fixture(name=name)
    def checked(request):
        cluster = request.getfixturevalue(f"{name}_cluster")
        for engine in cluster.engines:
            engine.probe.calls.clear()
        yield cluster
        for engine in cluster.engines:
            engine.probe.no_steps.clear()
            engine.probe.no_transfers.clear()
        assert_nothing_held(cluster)

    return running, checked


_trtllm_cluster, _trtllm = _shared_cluster("trtllm")
_unsplit_cluster, _unsplit = _shared_cluster("trtllm_unsplit", context=0)
_beams_cluster, _beams = _shared_cluster("trtllm_beams", backend_args={"max_beam_width": 3})
