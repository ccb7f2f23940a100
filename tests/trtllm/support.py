"""Clusters on the stand-in, and a look inside its engines."""

import random
import sys
from contextlib import contextmanager
from pathlib import Path

from baton.outputs import collect
from baton.requests.builder import Request
from baton.transport import wire
from baton.v1 import workers_pb2 as pb
from tests.support.clusters import in_process, wait_for
from tests.support.streams import channel_to
from tests.support.workloads import random_prompt

STANDIN = Path(__file__).parent / "standin"
CONFIG = Path(__file__).parents[2] / "deploy/configs/tensorrt-llm.yaml"
PROMPT = random_prompt(random.Random(0), 40)


@contextmanager
def on_standin(model, **settings):
    """The cluster has its `engines`, context first."""
    engines = sys.modules["tensorrt_llm.llm"].ENGINES
    num_others = len(engines)
    with in_process(model, backend="tensorrt_llm", **settings) as cluster:
        cluster.engines = engines[num_others:]
        yield cluster
        assert_nothing_held(cluster)


def held_blocks(cluster):
    return sum(engine.probe.held_blocks for engine in getattr(cluster, "engines", ()))


def assert_nothing_held(cluster):
    """It gives up long before the default transfer timeout would free what was stranded."""
    cluster.assert_idle()
    wait_for(lambda: not held_blocks(cluster), timeout_s=20)


def _request(params):
    return wire.request_to_wire(Request("id", PROMPT, params))


@contextmanager
def prefilled(cluster, params):
    """The handoff, while its stream is open."""
    with channel_to(cluster, "context") as channel:
        yield channel.prefill(_request(params))[0]


def decode(cluster, params, known_tokens=(), kv_source=None):
    """The outputs, and how often the worker said that it was done with the KV source."""
    with channel_to(cluster, "generation") as channel:
        recorded = channel.decode(_request(params), handoff=pb.Handoff(first_tokens=known_tokens, kv_source=kv_source))
    return collect("", recorded.pieces).outputs, sum(event.kv_released for event in recorded.events)
