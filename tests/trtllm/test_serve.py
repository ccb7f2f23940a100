"""The config for two GPUs under `baton serve`, with the stand-in in each worker's process."""

import os
import signal

import pytest

from baton import InvalidRequestError, SamplingParams
from baton.admin import Admin
from tests.support.clusters import served
from tests.trtllm.support import CONFIG, PROMPT, STANDIN

GREEDY = SamplingParams(temperature=0, max_tokens=300, ignore_eos=True)


@pytest.mark.acceptance
def test_it_hands_off_recovers_sleeps_and_refuses_an_update(tiny_folder):
    paths = os.pathsep.join([str(STANDIN), *filter(None, [os.environ.get("PYTHONPATH")])])
    with (
        served(tiny_folder, "-c", CONFIG, env=os.environ | {"PYTHONPATH": paths}) as cluster,
        Admin(cluster.grpc_address) as admin,
    ):
        assert "TensorRT-LLM" in cluster.printed
        wanted = cluster.client.generate(PROMPT, GREEDY).outputs[0].token_ids
        assert cluster.total("handoffs_received") == 1

        pid = cluster.workers("generation")[0]["pid"]
        stream = cluster.client.stream(PROMPT, GREEDY)
        news = [next(stream) for _ in range(3)]
        os.kill(pid, signal.SIGKILL)
        assert [i for part in [*news, *stream] for each in part.outputs for i in each.token_ids] == wanted
        assert cluster.workers("generation")[0]["pid"] != pid

        with pytest.raises(InvalidRequestError, match="cannot update weights"):
            admin.update_weights(tiny_folder)
        admin.sleep()
        admin.wake()
        assert cluster.client.generate(PROMPT, GREEDY, max_tokens=5).outputs[0].token_ids == wanted[:5]
        cluster.assert_idle()
