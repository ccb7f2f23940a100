from collections import Counter

import pytest

from baton import InvalidRequestError
from baton.config import EngineConfig
from baton.deploy.control.nodes import GPU_SHARE, Demand, Node, demand_of, place
from baton.engine.footprint import weight_bytes


def nodes(*gpus, cpus=8):
    return [Node(f"id-{index}", f"10.0.0.{index}", cpus, count, count) for index, count in enumerate(gpus)]


def test_two_nodes_are_filled_and_each_gets_both_roles():
    demands = [Demand("context", 2)] * 4 + [Demand("generation", 4)] * 2
    cluster = nodes(0, 8, 8)
    found = [node for (node,) in place(demands, cluster)]
    assert Counter((demand.role, node.ip) for demand, node in zip(demands, found, strict=True)) == {
        ("context", "10.0.0.1"): 2,
        ("context", "10.0.0.2"): 2,
        ("generation", "10.0.0.1"): 1,
        ("generation", "10.0.0.2"): 1,
    }
    assert [node.free_gpus for node in cluster] == [0, 0, 0]


def test_workers_without_gpus_spread_and_spare_a_head_without_cpus():
    cluster = nodes(0, 0, 0)
    cluster[0].cpus = 0
    assert indices([Demand("generation"), Demand("context")] * 2, cluster) == [[1], [2]] * 2


def test_a_node_that_fell_silent_is_the_last_resort():
    assert [place([Demand("context", 1)], nodes(*gpus), avoid="id-0")[0][0].id for gpus in [(1, 1), (1, 0)]] == [
        "id-1",
        "id-0",
    ]


@pytest.mark.parametrize(
    ("demands", "message"),
    [
        (
            [Demand("context", 4)] * 5,
            r"5 new workers need 20, and 16 are free \(8 of 8 on 10.0.0.0, 8 of 8 on 10.0.0.1\)",
        ),
        ([Demand("context", 16)], "the largest has 8 GPUs: use --tensor-parallel-size 8 --pipeline-parallel-size 2"),
        ([Demand("context", 12)], "use --tensor-parallel-size 6 --pipeline-parallel-size 2"),
        ([Demand("context", 32)], "1 new workers need 32, and 16 are free"),
        ([Demand("context", 8, num_stages=3)], "1 new workers need 24"),
        ([Demand("context", 5, num_stages=3)], "each stage of a context worker needs 5 there"),
        ([Demand("context", 5)] * 3, "needs 5 there"),
        ([Demand("context", ip="10.0.0.9")], "10.0.0.9 is none of the Ray nodes: 10.0.0.0, 10.0.0.1"),
        ([Demand("context")] * 129, "2 nodes take 64 each"),
    ],
)
def test_a_cluster_that_is_too_small_is_refused_with_the_numbers(demands, message):
    with pytest.raises(InvalidRequestError, match=message):
        place(demands, nodes(8, 8))


def indices(demands, cluster, avoid=None):
    """For each worker, the index of each stage's node."""
    return [[int(node.id.removeprefix("id-")) for node in each] for each in place(demands, cluster, avoid)]


@pytest.mark.parametrize(
    ("gpus", "degree", "num_stages", "expected"),
    [
        ((4, 8), 2, 4, [1, 1, 1, 1]),  # one node holds them all
        ((8, 8), 8, 2, [1, 0]),
        ((2, 4, 2, 4), 2, 4, [3, 3, 1, 1]),  # as few nodes as it needs
        ((3, 5), 2, 3, [0, 1, 1]),  # a GPU that is left over serves no stage
    ],
)
def test_stages_share_a_node_where_they_fit_and_otherwise_spread(gpus, degree, num_stages, expected):
    assert indices([Demand("generation", degree, num_stages=num_stages)], cluster := nodes(*gpus)) == [expected]
    assert [node.free_gpus for node in cluster] == [each - degree * expected.count(at) for at, each in enumerate(gpus)]


def test_a_worker_with_many_stages_is_not_spread_by_smaller_ones():
    demands = [Demand("generation", 1)] * 2 + [Demand("context", 1, num_stages=4)]
    assert indices(demands, nodes(4, 4)) == [[1], [1], [0] * 4]


def test_a_fixed_host_binds_only_the_last_stage():
    assert indices([Demand("generation", 4, "10.0.0.1", num_stages=3)], nodes(8, 4)) == [[0, 0, 1]]


def test_stages_rather_spread_than_take_a_node_that_fell_silent():
    assert indices([Demand("generation", 4, num_stages=2)], nodes(8, 4, 4), avoid="id-0") == [[2, 1]]


@pytest.mark.parametrize(
    ("cpus", "share_of_weights", "options", "expected"),
    [
        (4, 1.1, {}, [1, 1]),
        (1, 1.1, {}, [2, 1]),
        (4, 0.7, {}, [2, 1]),
        (4, 1.1, {"tensor_parallel_size": 2, "threads": 2}, [2, 1]),
        (1, 1.1, {"pipeline_parallel_size": 4}, [2, 2, 1, 1]),  # with too few CPUs, each node takes as many
    ],
)
def test_cpu_stages_spread_for_want_of_cpus_or_memory(architecture, cpus, share_of_weights, options, expected):
    engine = EngineConfig(**{"pipeline_parallel_size": 2} | options)
    cluster = nodes(0, 0, 0, cpus=cpus)
    cluster[0].cpus = 0  # the head
    for node in cluster:
        node.memory_bytes = share_of_weights * weight_bytes(architecture, engine)
    assert indices([demand_of("generation", engine, architecture, cluster)], cluster) == [expected]


def test_only_workers_of_one_rank_share_the_only_gpu(architecture):
    engines = EngineConfig(), EngineConfig(pipeline_parallel_size=2)
    assert [demand_of("context", each, architecture, nodes(1)).gpus for each in engines] == [GPU_SHARE, 1]
