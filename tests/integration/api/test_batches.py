"""`baton generate --input`, `baton chat` and `baton.LLM`."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from baton import LLM, InvalidRequestError, OverloadedError, SamplingParams, StartupError
from baton.concurrency.pacing import Pacer
from baton.deploy.cli.app import app
from baton.deploy.cli.batch import Answer
from baton.deploy.cli.resuming import ReplyFile
from baton.models.hub import describe
from tests.support.chats import HELLO, chat, chat_fixture
from tests.support.clusters import BATON, in_process, wait_for
from tests.support.workloads import bits

cluster = chat_fixture("plain")
cramped = chat_fixture("plain", context=0, max_batch_size=32, router={"max_queued_requests": 32})

ROWS = [
    {"id": "é", "prompt": "the fox", "n": 2},
    {"prompt": "日本語 \u2028 \x85 العربية 😀", "max_completion_tokens": 2, "return_token_ids": True},
    {"custom_id": 7, "messages": HELLO, "temperature": 0},
    "just text",
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def answer(cluster, tmp_path, content, *flags):
    """The finished process, and the replies."""
    (tmp_path / "in.jsonl").write_bytes(content)
    words = ["--input", tmp_path / "in.jsonl", "--address", cluster.grpc_address, "--seed", "1", "--max-tokens", "5"]
    result = subprocess.run([*BATON, "generate", *words, *flags], capture_output=True, check=False)
    return result, [json.loads(line) for line in result.stdout.splitlines()]


def test_a_file_as_people_save_it_gives_the_results_of_a_clean_one(cluster, tmp_path):
    result, clean = answer(cluster, tmp_path, CLEAN.encode())
    assert (result.returncode, result.stderr.splitlines()[-1]) == (0, b"4 of 4 rows")
    first = cluster.client.generate("the fox", n=2, seed=1, max_tokens=5).outputs
    assert (clean[0]["id"], [each["text"] for each in clean[0]["choices"]]) == ("é", [each.text for each in first])
    second = cluster.client.generate(ROWS[1]["prompt"], seed=1, max_tokens=2).outputs[0]
    assert clean[1]["choices"][0]["token_ids"] == second.token_ids
    third = cluster.client.chat(HELLO, temperature=0, max_tokens=5).outputs[0]
    assert (clean[2]["custom_id"], clean[2]["choices"][0]["message"]) == (7, third.message)
    windows = "\ufeff\r\n" + CLEAN.replace("\n", " \r\n\t\r\n")
    joined = "".join("\ufeff" + json.dumps(row) + "\r" for row in ROWS).rstrip()
    for content in (windows, joined):
        assert answer(cluster, tmp_path, content.encode())[1] == clean


def test_a_bad_row_is_reported_by_line_and_loses_no_other(cluster, tmp_path):
    bad = {
        b'{"prompt": "a",}': "not JSON",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "\\ud800", "id": "\\ud800"}': "prompt",
        b"[1, 2]": "an object",
        b'{"Prompt": "a"}': "'Prompt'",
        b'{"prompt": ["a", "b"]}': "a row of its own",
        b'{"prompt": [1.5]}': "prompt",
        b'{"prompt": [9999]}': "vocabulary",
        b'{"prompt": "a", "model": "gpt"}': "model",
        b'{"prompt": "a", "stream": true}': "stream",
    }
    result, replies = answer(cluster, tmp_path, b"".join(row + b'\n\n"fine"\n' for row in bad))
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, b"error: 10 of 20 rows failed")
    for at, named in enumerate(bad.values()):
        assert (replies[2 * at]["line"], named in replies[2 * at]["error"]) == (3 * at + 1, True)
        assert f"in.jsonl, line {3 * at + 1}: ".encode() in result.stderr
        assert replies[2 * at + 1] == replies[1] and replies[1]["choices"]


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.acceptance)])
def test_more_rows_than_the_queue_holds_all_finish_in_order(cramped, tmp_path, count):
    rows = "".join(json.dumps({"id": at, "prompt": [5] * (1 + at % 7), "max_tokens": 1}) + "\n" for at in range(count))
    result, _ = answer(cramped, tmp_path, rows.encode(), "--output", tmp_path / "out.jsonl")
    replies = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert result.returncode == 0
    assert [(each["id"], each["usage"]["prompt_tokens"]) for each in replies] == [
        (at, 1 + at % 7) for at in range(count)
    ]


def test_a_json_array_is_not_mistaken_for_rows(cluster, tmp_path):
    result, replies = answer(cluster, tmp_path, json.dumps(["a", "b"], indent=1).encode())
    assert (result.returncode, b"one JSON array" in result.stderr, replies) == (1, True, [])


def test_the_input_is_never_overwritten(cluster, tmp_path):
    result, _ = answer(cluster, tmp_path, CLEAN.encode(), "--output", tmp_path / "." / "in.jsonl")
    assert (result.returncode, (tmp_path / "in.jsonl").read_bytes()) == (1, CLEAN.encode())


def test_the_pacer_bounds_its_calls_and_retries_only_an_overload():
    open_calls = 0
    peak = 0
    refusals = 0

    async def call(number):
        nonlocal open_calls, peak, refusals
        if open_calls == 3 and refusals < 20:
            refusals += 1
            raise OverloadedError("full", 0.001)
        open_calls += 1
        peak = max(peak, open_calls)
        await asyncio.sleep(0.002)
        open_calls -= 1
        if number == 50:
            raise InvalidRequestError("bad")
        return number

    async def batch():
        pacer = Pacer(5)
        return await asyncio.gather(*(pacer.run(lambda n=n: call(n)) for n in range(200)), return_exceptions=True)

    results = asyncio.run(batch())
    assert isinstance(results.pop(50), InvalidRequestError)
    assert (results, refusals, peak) == ([*range(50), *range(51, 200)], 20, 5)


def test_chat_in_a_terminal_remembers_until_it_is_reset(cluster):
    def said(*turns):
        messages = [{"role": role, "content": text} for role, text in zip(roles, ("be brief", *turns), strict=False)]
        return cluster.client.chat(messages, seed=1, max_tokens=6).outputs[0].text

    roles = "system", "user", "assistant", "user"
    words = ["chat", "--system", "be brief", "--address", cluster.grpc_address, "--seed", "1", "--max-tokens", "6"]
    result = CliRunner().invoke(app, words, input="one\n\ntwo\r\n/reset\ntwo\n")
    expected = said("one"), said("one", said("one"), "two"), said("two")
    assert (result.exit_code, result.stdout_bytes.decode()) == (0, "".join(each + "\n" for each in expected))
    assert len(set(expected)) == 3


@pytest.mark.parametrize("count", [50, pytest.param(10_000, marks=pytest.mark.acceptance)])
def test_an_llm_runs_a_cluster_of_its_own_and_leaves_no_process(cluster, count):
    profile = {"temperature": 1e-05, "top_p": 1, "top_k": None, "stop_token_ids": None}
    settings = [SamplingParams(max_tokens=1 + at % 3, seed=at) for at in range(count)]
    before = set(psutil.Process().children(recursive=True))
    with LLM(cluster.folder, context=0, kv_blocks=512, device="cpu", sampling_profiles={"only": profile}) as llm:
        family = set(psutil.Process().children(recursive=True)) - before
        replies = llm.generate([[5, 6 + at % 200] for at in range(count)], settings)
        assert [each.usage.seed for each in replies] == list(range(count))
        assert bits(replies[-1]) == bits(
            cluster.client.generate([5, 6 + (count - 1) % 200], settings[-1], temperature=1e-05)
        )

        async def awaited():
            return await llm.chat_async(HELLO, settings[2])

        assert bits(asyncio.run(awaited())) == bits(*llm.chat(HELLO, settings[2]))
        assert bits(llm.generate_async("the", settings[2]).result()) == bits(*llm.generate("the", settings[2]))
        with pytest.raises(InvalidRequestError, match=r"prompts\[1\]: prompt"):
            llm.generate(["the", ""], max_tokens=1)
    assert family and not psutil.wait_procs(family, timeout=0)[1]


def test_an_llm_that_cannot_start_says_why(tmp_path):
    with pytest.raises(StartupError, match="neither a folder"):
        LLM(tmp_path / "nothing")
    with pytest.raises(StartupError, match="generations"):
        LLM(tmp_path, generations=2)


@pytest.mark.acceptance
def test_an_llm_works_beside_a_ray_of_the_callers_and_ends_with_a_caller_that_is_killed(cluster):
    script = f"""
import sys, baton, psutil
from baton.deploy.ray.local import local_ray
with local_ray(), baton.LLM({cluster.folder!r}, context=0, kv_blocks=64) as llm:
    import ray
    (reply,) = llm.generate("the", max_tokens=3, ignore_eos=True)
    count = ray.get(ray.remote(num_cpus=0)(lambda ids: len(ids)).remote(reply.outputs[0].token_ids))
before = set(psutil.Process().children())
llm = baton.LLM({cluster.folder!r}, context=0, kv_blocks=64)
(child,) = set(psutil.Process().children()) - before
print(child.pid, count, flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        pid, num_tokens = map(int, caller.stdout.readline().split())
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        caller.kill()
    assert num_tokens == 3
    wait_for(lambda: all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(family, timeout=0.1)[1]))


def run_batch(cluster, tmp_path, *flags):
    words = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--address", cluster.grpc_address]
    return CliRunner().invoke(app, ["generate", *map(str, words), "--max-tokens", "2", *flags])


@pytest.mark.parametrize("change", ["nothing", "flags", "input", "weights"])
def test_a_run_that_was_stopped_resumes_unless_something_changed(cluster, tmp_path, monkeypatch, change):
    def stop_after_three(self, answer, write=ReplyFile.write):
        if self.num_rows == 3:
            raise KeyboardInterrupt
        write(self, answer)

    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('"a"\n{"bad": 1}\n"c"\n"d"\n"e"\n')
    with monkeypatch.context() as patch:
        patch.setattr(ReplyFile, "write", stop_after_three)
        run_batch(cluster, tmp_path)
    finished = output.read_bytes()  # each row has a random seed, so it tells whether it was answered again
    output.write_bytes(finished + b'{"choices": [{"te')  # as a kill leaves it
    if change == "input":
        source.write_text(source.read_text().replace('"e"', '"f"'))
    if change == "weights":
        monkeypatch.setattr(type(cluster.router), "weights_digest", "other")
    result = run_batch(cluster, tmp_path, *["--top-k", "5"] * (change == "flags"))
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (1, "error: 1 of 5 rows failed")
    whole = output.read_bytes()
    assert (whole.startswith(finished), len(list(map(json.loads, whole.splitlines())))) == (change == "nothing", 5)
    run_batch(cluster, tmp_path)
    assert not output.read_bytes().startswith(finished), "a finished run starts anew"
    assert set(tmp_path.iterdir()) == {source, output}


def test_a_run_resumes_from_the_first_row_that_found_no_server(tmp_path):
    with pytest.raises(KeyboardInterrupt), ReplyFile(tmp_path / "out", "run") as file:
        for each in (Answer({}), Answer({"error": "gone"}, "gone", transient=True), Answer({})):
            file.write(each)
        raise KeyboardInterrupt
    with ReplyFile(tmp_path / "out", "run") as file:
        assert (file.num_rows, file.num_failed, (tmp_path / "out").read_text()) == (1, 0, "{}\n")


def test_the_weights_digest_tells_checkpoints_of_one_name_apart(cluster, split):
    ours, same = cluster.client.model_info(), split.client.model_info()
    with in_process(describe(cluster.folder, with_weights=False), context=0) as other:
        assert ours.weights_digest == same.weights_digest != other.client.model_info().weights_digest


def test_rows_in_openais_batch_format_are_answered_in_it(cluster, tmp_path):
    bodies = {
        "/v1/chat/completions": {"model": "tiny", "messages": HELLO, "logprobs": True},
        "/v1/completions": {"prompt": ["a", "b"], "max_completion_tokens": 1},
        "/v1/embeddings": {},
    }
    rows = [{"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()]
    rows.append(rows[0] | {"body": {"messages": []}})
    result, replies = answer(cluster, tmp_path, "\n".join(map(json.dumps, rows)).encode())
    chatted, completed, unknown, refused = replies
    assert [each["custom_id"] for each in replies] == [each["custom_id"] for each in rows]
    assert (chatted["error"], chatted["response"]["status_code"]) == (None, 200)
    assert chatted["response"]["body"]["choices"] == chat(cluster, logprobs=True, seed=1, max_tokens=5)["choices"]
    assert completed["response"]["body"]["usage"]["completion_tokens"] == 2
    assert (unknown["response"], "url must be one of" in unknown["error"]["message"]) == (None, True)
    assert (refused["response"]["status_code"], refused["response"]["body"]["error"]["param"]) == (400, "messages")
    assert result.stderr.splitlines()[-1] == b"error: 2 of 4 rows failed"
