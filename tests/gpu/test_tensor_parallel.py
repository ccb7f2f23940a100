"""Workers with several ranks or stages.

With too few GPUs, ranks share one and gather through gloo: all but NCCL then runs.
"""

import numpy as np
import pytest
import torch

from baton.engine import torch_loading
from baton.engine.pipeline import local
from baton.engine.torch.group import RankGroup
from tests.gpu.test_model import SHAPES, TOKENS
from tests.integration.answers.test_torch_level import check_same_answers
from tests.support.gpus import like_llama_8b, on_gpus, with_random_weights
from tests.support.runners import all_logits, check_same_bits_in_any_chunk_and_batch, in_stages, torch_runner

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="each stage needs a GPU")


@pytest.fixture(params=["one-gpu", "nccl"])
def placement(request, monkeypatch):
    if request.param == "one-gpu":
        monkeypatch.setattr(torch_loading, "rank_devices", lambda degree: ("cuda:0",) * degree)
    elif torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    return request.param


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize(("context", "generation"), [(2, 1), (1, 2)])
def test_unlike_degrees_give_the_bits_of_one_rank(tiny, baseline, placement, context, generation, transport):
    on_context = {"tensor_parallel_size": context}
    with on_gpus(tiny, on_context, tensor_parallel_size=generation, kv_transport=transport) as cluster:
        check_same_answers(cluster, baseline)
        assert (cluster.total("kv_bytes_shared") > 0) == (transport == "auto")
        assert [len(each._engine.runner.spec.devices) for each in cluster.backends] == [context, generation]


@two_gpus
@pytest.mark.parametrize(("context", "generation"), [(2, 1), (1, 2)])
def test_a_handoff_to_or_from_stages_gives_the_bits_of_one_rank(tiny, baseline, monkeypatch, context, generation):
    start_child = local.ChildStage
    gpus = []

    def start_and_record(trust, num_sharing, first_gpu):
        gpus.append((torch.cuda.current_device(), first_gpu))
        return start_child(trust, num_sharing, first_gpu)

    monkeypatch.setattr(local, "ChildStage", start_and_record)
    with on_gpus(tiny, {"pipeline_parallel_size": context}, pipeline_parallel_size=generation) as cluster:
        check_same_answers(cluster, baseline)
        assert [getattr(each._engine.runner, "num_stages", 1) for each in cluster.backends] == [context, generation]
    ((last_stage_gpu, first_stage_gpu),) = gpus
    assert first_stage_gpu == last_stage_gpu + 1


@pytest.mark.parametrize(
    ("shape", "degree", "num_stages"),
    [
        ("llama-8b", 2, 1),
        ("llama-8b", 8, 1),
        ("qwen2.5-7b-sliding", 4, 1),
        ("experts", 2, 2),
        ("fp8-experts", 4, 1),
        ("awq", 2, 1),
        ("delta-net", 2, 2),
        ("latent-and-shared-expert", 2, 1),
        ("wide-norm", 2, 1),
    ],
)
def test_every_layout_gives_a_row_the_bits_of_one_rank_in_any_batch(placement, shape, degree, num_stages):
    """The steps keep slices apart and add them in registers, and both gather and scatter their addends."""
    model = with_random_weights(like_llama_8b(**SHAPES[shape], num_hidden_layers=2, vocab_size=16_000))
    if placement == "nccl" and degree > torch.cuda.device_count():
        pytest.skip("NCCL needs a GPU for each rank")
    with torch_runner(model, device="cuda") as runner:
        expected = all_logits(runner, TOKENS[:600])
    # Each of the 380 other sequences of a step needs a DeltaNet state.
    with in_stages(model, num_stages, device="cuda", tensor_parallel_size=degree, state_blocks=512) as runner:
        assert [len(each.spec.devices) for each in runner.stages] == [degree] * num_stages
        assert all_logits(runner, TOKENS[:600]).tobytes() == expected.tobytes()
        sizes = [1, 1, 1, 7, 30], [0, 0, 12, 60, 380]
        row_counts = check_same_bits_in_any_chunk_and_batch(runner, TOKENS[:600], *sizes, expected)
    assert np.histogram(row_counts, [1, 17, 257, 9999])[0].all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("stored", [None, torch.uint8, torch.float8_e4m3fn], ids=str)
def test_this_gpu_can_add_slices_in_its_registers(dtype, stored):
    from baton.engine.torch.kernels.cuda.linear.sliced import joins_exactly
    from baton.engine.torch.kernels.cuda.linear.tiles import Operands

    assert joins_exactly(torch.device("cuda:0"), Operands(dtype, stored))


@pytest.mark.parametrize("collective", ["gather", "broadcast", "scatter"])
def test_a_graph_can_hold_each_collective_of_nccl(tmp_path, collective):
    group = RankGroup(str(tmp_path / "store"), 0, ("cuda:0",))
    run = getattr(group, collective)
    part = torch.zeros(1, 5, device="cuda:0")
    run(part)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        received = run(part).clone()  # a broadcast returns `part` itself
    part.fill_(3)
    graph.replay()
    assert received.flatten().tolist() == [3] * 5
    del graph
    group.abort()
