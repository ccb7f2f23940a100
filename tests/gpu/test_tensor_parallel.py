"""Workers with several ranks. With too few GPUs, ranks share one and gather through gloo: all but NCCL then runs."""

import pytest
import torch

from baton.engine import torch_loading
from baton.engine.torch.group import RankGroup
from tests.integration.answers.test_tensor_parallel import REQUESTS, check_close
from tests.support.gpus import on_gpus
from tests.support.runners import check_same_bits_in_any_chunk_and_batch, torch_runner


@pytest.fixture(params=["one-gpu", "nccl"])
def placement(request, monkeypatch):
    if request.param == "one-gpu":
        monkeypatch.setattr(torch_loading, "rank_devices", lambda degree: ("cuda:0",) * degree)
    elif torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize(("context", "generation"), [(2, 1), (1, 2)])
def test_a_handoff_between_degrees_gives_the_tokens_of_one_rank(
    tiny, precise, placement, context, generation, transport
):
    settings = {"kv_dtype": "float32", "compute_dtype": "float32", "kv_transport": transport}
    with on_gpus(tiny, {"tensor_parallel_size": context}, tensor_parallel_size=generation, **settings) as cluster:
        check_close(cluster, precise)
        assert (cluster.total("kv_bytes_shared") > 0) == (transport == "auto")


def test_two_ranks_give_a_row_the_same_bits_in_any_batch(tiny, placement):
    with torch_runner(tiny, device="cuda", tensor_parallel_size=2) as runner:
        row_counts = check_same_bits_in_any_chunk_and_batch(runner, REQUESTS[0][0] * 4, [1, 1, 5, 30], [0, 0, 9, 200])
    assert min(row_counts) == 1 and max(row_counts) > 256


def test_a_graph_can_hold_a_gather_of_nccl(tmp_path):
    group = RankGroup(str(tmp_path / "store"), 0, ("cuda:0",))
    part = torch.zeros(5, device="cuda:0")
    group.gather(part)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        gathered = group.gather(part)
    part.fill_(3)
    graph.replay()
    assert gathered.tolist() == [[3] * 5]
    del graph
    group.abort()
