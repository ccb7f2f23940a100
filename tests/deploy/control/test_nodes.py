from collections import Counter

import pytest

from baton import InvalidRequestError
from baton.deploy.control.nodes import Demand, Node, place


def nodes(*gpus, cpus=8):
    return [Node(f"id-{index}", f"10.0.0.{index}", cpus, count, count) for index, count in enumerate(gpus)]


def test_two_nodes_are_filled_and_each_gets_both_roles():
    demands = [Demand("context", 2)] * 4 + [Demand("generation", 4)] * 2
    found = place(demands, cluster := nodes(0, 8, 8))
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
    assert [node.id for node in place([Demand("generation"), Demand("context")] * 2, cluster)] == ["id-1", "id-2"] * 2


def test_a_node_that_fell_silent_is_the_last_resort():
    assert [place([Demand("context", 1)], nodes(*gpus), avoid="id-0")[0].id for gpus in [(1, 1), (1, 0)]] == [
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
        ([Demand("context", 16)], "a context worker needs 16 there, and free are 8 of 8"),
        ([Demand("context", 5)] * 3, "needs 5 there"),
        ([Demand("context", ip="10.0.0.9")], "10.0.0.9 is none of the Ray nodes: 10.0.0.0, 10.0.0.1"),
        ([Demand("context")] * 129, "2 nodes take 64 each"),
    ],
)
def test_a_cluster_that_is_too_small_is_refused_with_the_numbers(demands, message):
    with pytest.raises(InvalidRequestError, match=message):
        place(demands, nodes(8, 8))
