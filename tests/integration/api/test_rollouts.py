"""What an RL trainer needs of a conversation: the very ids and logprobs, turn after turn."""

import asyncio
import threading

import aiohttp
import pytest

from baton import AsyncClient
from tests.support.chats import HELLO, chat, chat_fixture, events, post_chat
from tests.support.clusters import run

NUM_TURNS = 3
SETTINGS = {"max_tokens": 6, "return_token_ids": True, "logit_bias": {2: 5}}  # some turns end by themselves

cluster = chat_fixture("qwen", kv_blocks=4096)


def ids_of(turn):
    return turn["prompt_token_ids"] + turn["generation_token_ids"]


@pytest.mark.parametrize("count", [40, pytest.param(300, marks=pytest.mark.acceptance)])
@pytest.mark.parametrize("door", ["http", "grpc"])
def test_concurrent_rollouts_keep_their_ids_and_equal_a_rescoring(cluster, door, count):
    num_threads = []

    async def rollout(ask, seed):
        messages = [{"role": "user", "content": f"game {seed}"}]
        for turn in range(NUM_TURNS):
            messages += [await ask(messages, seed), {"role": "user", "content": f"and {turn}?"}]
            num_threads.append(threading.active_count())
        return messages[1::2]

    async def play():
        connector = aiohttp.TCPConnector(limit=0)
        async with AsyncClient(cluster.grpc_address) as client, aiohttp.ClientSession(connector=connector) as session:

            async def over_grpc(messages, seed):
                return (await client.chat(messages, seed=seed, **SETTINGS)).outputs[0].message

            async def over_http(messages, seed):
                body = {"messages": messages, "seed": seed, **SETTINGS}
                async with session.post(f"{cluster.http.base_url}/v1/chat/completions", json=body) as response:
                    return (await response.json())["choices"][0]["message"]

            ask = over_http if door == "http" else over_grpc
            rollouts = await asyncio.gather(*(rollout(ask, seed) for seed in range(count)))
            rescoring = (client.generate(ids_of(turns[-1]), max_tokens=1, prompt_logprobs=0) for turns in rollouts)
            return rollouts, await asyncio.gather(*rescoring)

    before = threading.active_count()
    with cluster.counting() as growth:
        rollouts, rescored = run(play())
    assert max(num_threads) - before < 20
    assert growth["kv_bytes_received"] > 0
    for turns, scores in zip(rollouts, rescored, strict=True):
        for turn, following in zip(turns, [*turns[1:], None], strict=True):
            start, end = len(turn["prompt_token_ids"]), len(ids_of(turn))
            assert turn["generation_log_probs"] == scores.prompt_logprobs[start - 1 : end - 1] != []
            assert following is None or following["prompt_token_ids"][:end] == ids_of(turn)
    turns = [turn for each in rollouts for turn in each]
    assert 0 < sum(turn["generation_token_ids"][-1] == 2 for turn in turns) < len(turns)
    retokenized = [cluster.tokenizer(turn["content"], add_special_tokens=False).input_ids for turn in turns]
    drifted = sum(ids != turn["generation_token_ids"][: len(ids)] for ids, turn in zip(retokenized, turns, strict=True))
    assert drifted > len(turns) / 4  # so text alone would not have done


def test_a_stream_carries_the_ids_in_its_last_delta(cluster):
    whole = chat(cluster, seed=1, **SETTINGS)["choices"][0]["message"]
    *deltas, last = (
        each["choices"][0]["delta"] for each in events(post_chat(cluster, seed=1, stream=True, **SETTINGS))
    )
    for name in ("prompt_token_ids", "generation_token_ids", "generation_log_probs"):
        assert last[name] == whole[name]
        assert not any(name in delta for delta in deltas)


def test_an_aborted_turn_is_resumed_from_its_ids_even_if_it_has_none(cluster):
    whole = cluster.client.chat(HELLO, temperature=0, max_tokens=6, return_token_ids=True).outputs[0].message
    for cut in (0, 2):
        begun = {"role": "assistant", "prompt_token_ids": whole["prompt_token_ids"]}
        begun["generation_token_ids"] = whole["generation_token_ids"][:cut]
        settings = {"max_tokens": 6 - cut, "return_token_ids": True, "continue_final_message": True}
        rest = cluster.client.chat([*HELLO, begun], temperature=0, **settings).outputs[0].message
        assert ids_of(rest) == ids_of(whole)


def test_a_reply_gets_the_room_that_is_left_and_no_room_is_a_400(cluster):
    limit = cluster.client.model_info().max_model_len

    def after(num_ids):
        turn = {"role": "assistant", "prompt_token_ids": [5] * num_ids, "generation_token_ids": [2]}
        return post_chat(cluster, [*HELLO, turn, *HELLO], max_tokens=500, ignore_eos=True)

    assert after(limit - 100).json()["usage"]["total_tokens"] == limit
    refusal = after(limit - 5)
    assert (refusal.status_code, "context length" in refusal.json()["error"]["message"]) == (400, True)
