"""`baton generate --input`, `baton chat` and `baton.LLM`."""

import asyncio
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from baton import LLM, AsyncClient, InvalidRequestError, OverloadedError, SamplingParams, StartupError, UnavailableError
from baton.concurrency import Pacer
from baton.deploy.cli.app import app
from baton.deploy.cli.batch import Answer
from baton.deploy.cli.resuming import ReplyFile, Run
from baton.deploy.staging import store_adapter
from baton.models.adapters import Factors
from baton.models.hub import describe
from baton.outputs import ModelInfo
from baton.router.flight import Flight
from baton.transport.members import AdapterTemplate
from tests.support.adapters import adapted_model, stored
from tests.support.chats import HELLO, chat, chat_fixture
from tests.support.clusters import BATON, has_ended, in_process, run, served, wait_for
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
        json.dumps({"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "p"}}]}).encode(): "functions",
    }
    result, replies = answer(cluster, tmp_path, b"".join(row + b'\n\n"fine"\n' for row in bad))
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, b"error: 11 of 22 rows failed")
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
    wait_for(lambda: all(map(has_ended, family)))


def run_batch(cluster, tmp_path, *flags):
    words = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--address", cluster.grpc_address]
    return CliRunner().invoke(app, ["generate", *map(str, words), "--max-tokens", "2", *flags])


@pytest.fixture
def output(tmp_path):
    """Each row has a random seed, so its line tells whether it was answered again."""
    (tmp_path / "in.jsonl").write_text('"a"\n{"bad": 1}\n"c"\n"d"\n"e"\n')
    return tmp_path / "out.jsonl"


def interrupt_after_three(cluster, output, monkeypatch):
    """Return the finished lines, which half of another one follows, as after a kill."""

    def write_three(self, answer, write=ReplyFile.write):
        if output.read_bytes().count(b"\n") == 3:
            raise KeyboardInterrupt
        write(self, answer)

    with monkeypatch.context() as patch:
        patch.setattr(ReplyFile, "write", write_three)
        run_batch(cluster, output.parent)
    finished = output.read_bytes()
    output.write_bytes(finished + b'{"choices": [{"te')
    return finished


def check_complete(result, output):
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (1, "error: 1 of 5 rows failed")
    assert ["choices" in json.loads(line) for line in output.read_bytes().splitlines()] == [1, 0, 1, 1, 1]
    assert {each.name for each in output.parent.iterdir()} == {"in.jsonl", "out.jsonl"}


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_run_that_was_interrupted_resumes(cluster, output, monkeypatch, flags):
    finished = interrupt_after_three(cluster, output, monkeypatch)
    check_complete(run_batch(cluster, output.parent, *flags), output)
    assert output.read_bytes().startswith(finished)


@pytest.mark.parametrize("change", ["sampling flags", "input", "weights", "server settings", "line 2", "later version"])
def test_a_run_that_would_mix_two_kinds_of_replies_is_refused(cluster, output, monkeypatch, change):
    finished = interrupt_after_three(cluster, output, monkeypatch)
    source, marker = output.with_name("in.jsonl"), output.with_name("out.jsonl.resume")
    flags = ["--top-k", "5"] if change == "sampling flags" else []
    if change == "input":
        source.write_text(source.read_text().replace('"e"', '"f"'))
    elif change == "weights":
        monkeypatch.setattr(type(cluster.router), "weights_digest", "other")
    elif change == "server settings":
        intake = cluster.router.intake
        monkeypatch.setattr(intake, "info", replace(intake.info, settings_digest="other"))
    elif change == "line 2":
        output.write_bytes(finished.replace(b"\n", b"\nmy notes\n", 1))
    elif change == "later version":
        marker.write_text(json.dumps(json.loads(marker.read_text()) | {"version": 3}))
    before = output.read_bytes(), marker.read_bytes()
    result = run_batch(cluster, output.parent, *flags)
    assert (result.exit_code, change in result.stderr, "--overwrite" in result.stderr) == (1, True, True), result.stderr
    assert (output.read_bytes(), marker.read_bytes()) == before
    check_complete(run_batch(cluster, output.parent, *flags, "--overwrite"), output)
    assert not output.read_bytes().startswith(finished)


@pytest.mark.parametrize("change", ["other weights", "other server settings", "another model", None])
def test_a_run_stops_when_its_server_changes_and_resumes_when_that_is_undone(cluster, output, monkeypatch, change):
    async def changing(self, prompt, params, generate=AsyncClient.generate, **fields):
        if prompt == "d":
            while output.read_bytes().count(b"\n") < 3:
                await asyncio.sleep(0.01)
            patch.setattr(*patches[change])
        return await generate(self, prompt, params, **fields)

    intake = cluster.router.intake
    patches = {
        "other weights": (type(cluster.router), "weights_digest", "other"),
        "other server settings": (intake, "info", replace(intake.info, settings_digest="other")),
        "another model": (intake, "info", replace(intake.info, model="other")),
        None: (type(cluster.router), "weights_digest", ""),  # of a new router, whose workers are not ready
    }
    with monkeypatch.context() as patch:
        patch.setattr(AsyncClient, "generate", changing)
        result = run_batch(cluster, output.parent, "--concurrency", "1")
    finished = output.read_bytes()
    if change:
        assert (result.exit_code, f"now has {change}" in result.stderr, finished.count(b"\n")) == (1, True, 3)
        result = run_batch(cluster, output.parent)
    check_complete(result, output)
    assert output.read_bytes().startswith(finished)


def test_a_reply_that_the_cluster_aborts_is_asked_for_again(cluster, output, monkeypatch):
    async def aborted(self, ticket, known):
        self.abort()
        await asyncio.sleep(60)

    bodies = {"completions": {"prompt": "a"}, "chat/completions": {"messages": HELLO}, "responses": {"input": "a"}}
    rows = ["a", *({"url": f"/v1/{path}", "body": body} for path, body in bodies.items())]
    output.with_name("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with monkeypatch.context() as patch:
        patch.setattr(Flight, "_attempt", aborted)
        result = run_batch(cluster, output.parent)
    assert (result.stderr.count("cut the reply short"), "retry the 4" in result.stderr) == (4, True), result.stderr
    assert run_batch(cluster, output.parent).exit_code == 0


def test_a_finished_run_and_any_other_file_are_kept_unless_overwriting_is_asked_for(cluster, output):
    output.touch()
    check_complete(run_batch(cluster, output.parent), output)
    for content in (output.read_bytes(), b"my thesis"):
        output.write_bytes(content)
        result = run_batch(cluster, output.parent)
        assert (result.exit_code, "is not empty" in result.stderr, output.read_bytes()) == (1, True, content)
    check_complete(run_batch(cluster, output.parent, "--overwrite"), output)


def test_a_users_file_under_the_markers_name_is_kept(cluster, output):
    (own := output.with_name("out.jsonl.resume")).write_text("my resume")
    result = run_batch(cluster, output.parent, "--overwrite")
    assert (result.exit_code, "in the way" in result.stderr, own.read_text()) == (1, True, "my resume")


def test_a_run_whose_server_stops_keeps_every_finished_row(cluster, tmp_path, monkeypatch):
    async def failing(self, prompt, params, generate=AsyncClient.generate, **fields):
        sent.append(number := int(prompt))
        if number in lost:
            raise UnavailableError("the cluster is shutting down")
        return await generate(self, prompt, params, **fields)

    monkeypatch.setattr(AsyncClient, "generate", failing)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"id": at, "prompt": str(at)}) + "\n" for at in range(100)))
    finished = {}
    for lost in ({20, 22, 24, *range(32, 100)}, {22, 99}, set()):  # rows finish in any order
        sent = []
        result = run_batch(cluster, tmp_path)
        assert (result.exit_code, "run the command again" in result.stderr) == (bool(lost), bool(lost))
        assert sorted(sent) == [at for at in range(100) if at not in finished]
        replies = list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
        assert [(each["id"], "error" in each) for each in replies] == [(at, at in lost) for at in range(100)]
        assert all(replies[at] == reply for at, reply in finished.items())
        finished = {each["id"]: each for each in replies if "error" not in each}
    assert {each.name for each in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


INFO = ModelInfo("tiny", 333, 2048, frozenset(), "0", "digest", {"red": "1"}, "settings")
RUN = Run([(1, '"a"'), (3, '"é"'), (4, '"c"'), (5, '"d"')], {"max_tokens": 2, "stop": ["x"]}, INFO)
DONE = Answer({"choices": []})
LOST = Answer({"error": "gone"}, "gone", transient=True)


def test_a_marker_of_version_1_resumes(tmp_path):
    (tmp_path / "out").write_text('{"choices": []}\n{"error": "gone"}\n')
    (tmp_path / "out.resume").write_text(
        '{"version": 1, "run": "41eb42f31b43d1ea4f9c8745db9db22dc7c52d10f960928c510669ae7fc745cd", "retry_from": 1}'
    )
    with pytest.raises(InvalidRequestError, match="was begun with"):
        ReplyFile(tmp_path / "out", replace(RUN, flags={}))
    with ReplyFile(tmp_path / "out", RUN) as file:
        assert (file.pending, (tmp_path / "out").read_text()) == ([1, 2, 3], '{"choices": []}\n')


def test_rows_that_were_tried_again_outlast_an_interruption_and_a_second_run_is_kept_out(tmp_path):
    with ReplyFile(tmp_path / "out", RUN) as file:
        for each in (LOST, LOST, DONE, LOST):
            file.write(each)
    with pytest.raises(KeyboardInterrupt), ReplyFile(tmp_path / "out", RUN) as file:
        assert file.pending == [0, 1, 3]
        file.write(DONE)
        with pytest.raises(InvalidRequestError, match="another run is writing"):
            ReplyFile(tmp_path / "out", RUN, overwrite=True)
        raise KeyboardInterrupt
    with ReplyFile(tmp_path / "out", RUN) as file:
        assert (file.pending, file.num_failed) == ([1, 3], 0)


@pytest.mark.parametrize(
    "content",
    [
        '{"id": 1, "choices": []}\n{"id": 3, "choices": []}\n',  # the user has deleted the line of a row that failed
        '{"id": 1, "choices": []}\n{"my": "notes"}',
    ],
)
def test_an_unfinished_file_that_was_edited_is_neither_continued_nor_cut(tmp_path, content):
    labelled = replace(RUN, rows=[(at, json.dumps({"id": at, "prompt": "a"})) for at in (1, 2, 3, 4)])
    with ReplyFile(tmp_path / "out", labelled) as file:
        file.write(LOST)
    (tmp_path / "out").write_text(content)
    with pytest.raises(InvalidRequestError, match="reply to row 2"):
        ReplyFile(tmp_path / "out", labelled)
    assert (tmp_path / "out").read_text() == content


def test_only_the_adapters_that_rows_name_must_stay_the_same():
    changed = replace(INFO, adapters={"red": "2"})
    assert RUN.digests() == replace(RUN, info=changed).digests()
    for row in ('{"model": "red"}', '{"body": {"model": "red"}}'):
        assert Run([(1, row)], {}, INFO).digests() != Run([(1, row)], {}, changed).digests()


def test_an_adapters_template_counts_in_its_digest(tmp_path):
    factors = {"module": Factors(np.ones((1, 2), np.float32), np.ones((2, 1), np.float32))}
    templates = None, AdapterTemplate("a"), AdapterTemplate("b"), AdapterTemplate("a"), AdapterTemplate("a", "<end>")
    assert len({store_adapter(factors, tmp_path, each).digest for each in templates}) == 4


def test_a_plain_row_may_name_an_adapter_which_brings_its_template_or_any_name_of_the_model(cluster, tmp_path, output):
    model = describe(cluster.folder)
    adapted_model(cluster.folder).save_pretrained(tmp_path / "red")
    digest, files = stored(model, tmp_path / "red", tmp_path / "store")
    fields = {"temperature": 0, "logprobs": 0}
    rows = [{"model": name, "prompt": "the fox"} | fields for name in ("red", "a", "b")]
    rows.append({"model": "red", "messages": HELLO, "temperature": 0, "logprobs": True})
    output.with_name("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with in_process(model, context=0, enable_lora=True, intake={"served_model_name": ["a", "b"]}) as adapted:
        adapted.backends[0].set_adapters({digest: files})
        templates = {"red": AdapterTemplate("{{ messages[0].content.replace('quick ', '') }}")}

        async def announce():
            adapted.router.follow(replace(adapted.router.view, adapters={"red": digest}, adapter_templates=templates))

        run(announce())
        assert run_batch(adapted, tmp_path).exit_code == 0
        expected = [
            adapted.client.generate("the fox", model=name, max_tokens=2, **fields).outputs[0].logprobs
            for name in ("red", "a")
        ]
        as_chat = adapted.client.generate("the fox", model="red", max_tokens=2, add_special_tokens=False, **fields)
        asked = {"model": "red", "messages": HELLO}
        counted = adapted.http.post("/v1/messages/count_tokens", json=asked).json()["input_tokens"]
        tokenized = adapted.http.post("/tokenize", json=asked).json()["count"]
    found = [json.loads(line)["choices"][0]["logprobs"] for line in output.read_bytes().splitlines()]
    assert expected[0] != expected[1]
    assert found == [*expected, expected[1], as_chat.outputs[0].logprobs]
    assert counted == tokenized == as_chat.usage.prompt_tokens


@pytest.mark.acceptance
def test_a_batch_outlasts_its_server_and_refuses_one_with_another_kv_dtype(cluster, tmp_path, output):
    rows = ({"id": at, "prompt": "the", "max_tokens": 1 if at < 32 else 300, "ignore_eos": True} for at in range(100))
    output.with_name("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    serve = cluster.folder, "--context", "0", "--kv-blocks", "512", "--device", "cpu"
    with served(*serve) as first:
        words = ["--input", tmp_path / "in.jsonl", "--output", output, "--address", first.grpc_address]
        with subprocess.Popen([*BATON, "generate", *words, "--max-tokens", "2", "--concurrency", "1"]) as batch:
            wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") >= 32)
            first.process.terminate()
    finished = [line for line in output.read_bytes().splitlines() if b'"choices"' in line]
    assert (batch.returncode, 32 <= len(finished) < 100) == (1, True)
    with served(*serve, "--kv-dtype", "float32") as other:
        assert "other server settings" in run_batch(other, tmp_path).stderr
    with served(*serve) as again:
        assert run_batch(again, tmp_path).exit_code == 0
    lines = output.read_bytes().splitlines()
    assert set(finished) < set(lines)
    assert [(each["id"], "choices" in each) for each in map(json.loads, lines)] == [(at, True) for at in range(100)]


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
