"""A picture that comes in by any door gives the tokens that transformers gives for it."""

import base64
import io
import json
import random
import threading
from dataclasses import dataclass
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import anthropic
import grpc
import jsonschema
import PIL.Image
import pytest
from typer.testing import CliRunner

from baton import LLM, AsyncClient, InvalidRequestError, OverloadedError
from baton.concurrency import until
from baton.deploy.cli.app import app
from baton.errors import AuthenticationError
from baton.router.access import Gatekeeper
from baton.router.flight import Flight
from baton.transport import rpc
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.support.chats import chat, chatting, post_chat
from tests.support.clusters import run
from tests.support.image_chats import data_url, file_of
from tests.support.models import END_ID
from tests.support.proxies import breaking, in_order
from tests.support.vision import REAL_VISION_MODEL, VisionReference, draw_circle, draw_picture, save_vision_model

QUESTION = "the quick fox"
NUM_TOKENS = 10
GREEDY = {"temperature": 0, "max_tokens": NUM_TOKENS}
MIB = 2**20


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = save_vision_model(tmp_path_factory.mktemp("vision"), "smolvlm")
    intake = {"allowed_media_domains": ["127.0.0.1"]}
    with chatting(folder, intake=intake, compute_dtype="float32", kv_dtype="float32") as running:
        yield running


@dataclass
class Case:
    """A picture, and what transformers makes of it before `QUESTION`."""

    picture: PIL.Image.Image
    png: bytes
    prompt_ids: list[int]
    token_ids: list[int]
    text: str


@pytest.fixture(scope="module")
def cases(cluster):
    reference = VisionReference(cluster.folder)
    found = []
    for picture in draw_picture(1), draw_picture(2):
        inputs = reference.inputs(user({"type": "image", "image": picture}, {"type": "text", "text": QUESTION}))
        token_ids = reference.greedy(inputs, NUM_TOKENS)
        if END_ID in token_ids:  # it is the tokenizer's end, at which transformers does not stop
            token_ids = token_ids[: token_ids.index(END_ID) + 1]
        text = cluster.tokenizer.decode(token_ids, skip_special_tokens=True)
        found.append(Case(picture, file_of(picture), inputs["input_ids"][0].tolist(), token_ids, text))
    assert found[0].prompt_ids == found[1].prompt_ids and found[0].text != found[1].text  # only the pixels differ
    return found


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def chat_image(data):
    return {"type": "image_url", "image_url": {"url": data_url(data), "detail": "high"}, "uuid": "the same for all"}


def responses_image(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def messages_image(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def in_chat(data, question=QUESTION):
    return user(chat_image(data), {"type": "text", "text": question})


def in_responses(data, question=QUESTION):
    return user(responses_image(data), {"type": "input_text", "text": question})


def in_messages(data, question=QUESTION):
    return user(messages_image(data), {"type": "text", "text": question})


def claude_of(cluster):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=str(cluster.http.base_url), api_key="none", max_retries=0, http_client=http)


def test_the_openai_package_sends_a_picture_in_chat_and_in_responses(cluster, cases):
    for case in cases:
        reply = cluster.openai.chat.completions.create(
            model="tiny", messages=in_chat(case.png), extra_body={"return_token_ids": True}, **GREEDY
        )
        assert (reply.choices[0].token_ids, reply.usage.prompt_tokens) == (case.token_ids, len(case.prompt_ids))
        response = cluster.openai.responses.create(
            model="tiny", input=in_responses(case.png), temperature=0, max_output_tokens=NUM_TOKENS
        )
        assert (response.output_text, response.usage.input_tokens) == (case.text, len(case.prompt_ids))


def test_the_anthropic_package_sends_a_picture_and_counts_its_tokens(cluster, cases):
    with claude_of(cluster) as claude:
        for case in cases:
            given = {"model": "tiny", "messages": in_messages(case.png)}
            with claude.messages.stream(**given, max_tokens=NUM_TOKENS, extra_body={"temperature": 0}) as stream:
                assert stream.get_final_text() == case.text
            assert claude.messages.count_tokens(**given).input_tokens == len(case.prompt_ids)


def test_tokenize_the_list_of_models_and_the_schema_know_of_images(cluster, cases):
    body = {"messages": in_chat(cases[0].png)}
    assert cluster.http.post("/tokenize", json=body).json()["tokens"] == cases[0].prompt_ids
    assert cluster.http.get("/v1/models").json()["data"][0]["takes_images"] and cluster.client.model_info().takes_images
    route = cluster.http.get("/openapi.json").json()["paths"]["/v1/chat/completions"]["post"]
    schema = jsonschema.Draft202012Validator(route["requestBody"]["content"]["application/json"]["schema"])
    assert schema.is_valid(body) and not schema.is_valid({"messages": user({"type": "image_url", "image_url": {}})})


def test_a_picture_in_a_tools_result_gives_one_answer_in_all_three_apis(cluster, cases):
    ask = {"role": "user", "content": QUESTION}
    answers = []
    for case in cases:
        call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "a", "content": [chat_image(case.png)]}
        reply = chat(cluster, [ask, {"role": "assistant", "content": "", "tool_calls": [call]}, result], **GREEDY)
        answers.append(reply["choices"][0]["message"]["content"])

        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": [responses_image(case.png)]}
        response = cluster.openai.responses.create(model="tiny", input=[ask, call, result], extra_body=GREEDY)
        assert response.output_text == answers[-1]

        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        (result,) = user({"type": "tool_result", "tool_use_id": "a", "content": [messages_image(case.png)]})
        message = cluster.http.post("/v1/messages", json={"messages": [ask, call, result], **GREEDY}).json()
        assert message["content"][0]["text"] == answers[-1]
    assert answers[0] != answers[1]


def test_each_door_fetches_a_url_from_an_allowed_host(cluster, cases, tmp_path):
    case = cases[1]
    (tmp_path / "a.png").write_bytes(case.png)
    question = {"type": "text", "text": QUESTION}
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.png"
            messages = user({"type": "image_url", "image_url": url}, question)
            assert chat(cluster, messages, **GREEDY)["choices"][0]["message"]["content"] == case.text
            assert cluster.client.chat(messages, **GREEDY).outputs[0].token_ids == case.token_ids
            items = user({"type": "input_image", "image_url": url}, question)
            assert (
                cluster.openai.responses.create(model="tiny", input=items, extra_body=GREEDY).output_text == case.text
            )
            turns = user({"type": "image", "source": {"type": "url", "url": url}}, question)
            reply = cluster.http.post("/v1/messages", json={"messages": turns, **GREEDY}).json()
            assert reply["content"][0]["text"] == case.text
            with pytest.raises(InvalidRequestError, match="--allowed-media-domains"):
                cluster.client.chat(user({"type": "image_url", "image_url": url.replace("127.0.0.1", "localhost")}))
        finally:
            server.shutdown()


def test_a_model_that_takes_images_is_not_told_that_it_reads_only_text(cluster, cases):
    def answers(system, said, document):
        turns = [*user(document), {"role": "assistant", "content": [said]}, *user({"type": "text", "text": QUESTION})]
        body = {"system": [system], "messages": turns, **GREEDY}
        count = cluster.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
        return count, cluster.http.post("/v1/messages", json=body).json()["content"]

    def line(what):
        return {"type": "text", "text": f"[{what} was left out here, because it cannot be shown to the model.]"}

    image = messages_image(cases[0].png)
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
    assert answers(image, image, pdf) == answers(line("An image"), line("An image"), line("A document"))


def test_a_broken_image_is_refused_by_its_place_in_the_clients_own_request(cluster, cases):
    secret = b"a private thing, and no picture"
    texts = [{"type": "text", "text": "a"}] * 2
    result = {"type": "tool_result", "tool_use_id": "a", "content": [*texts, messages_image(secret)]}
    by_id = {"type": "input_image", "file_id": "file-1"}
    for path, body, named in [
        ("/v1/chat/completions", {"messages": user(*texts, chat_image(secret))}, "messages[0].content[2]"),
        ("/v1/responses", {"instructions": "a", "input": user(*texts, responses_image(secret))}, "input[0].content[2]"),
        ("/v1/responses", {"input": user(by_id)}, "input[0].content[0] has a file_id"),
        ("/v1/messages", {"system": "a", "messages": user(result)}, "messages[0].content[0].content[2]"),
    ]:
        response = cluster.http.post(path, json=body)
        assert response.status_code == 400 and named in response.json()["error"]["message"], response.text
        assert "private" not in response.text and base64.b64encode(secret).decode()[:12] not in response.text
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[3\]"):
        cluster.client.chat(user("a", "b", cases[0].png, secret))


def test_the_python_clients_take_a_picture_in_every_form(cluster, cases, tmp_path):
    async def ask(messages):
        async with AsyncClient(cluster.grpc_address) as client:
            return await client.chat(messages, **GREEDY)

    for case in cases:
        path = tmp_path / "picture.png"
        path.write_bytes(case.png)
        exif = PIL.Image.Exif()
        exif[0x0112] = 6  # the orientation of a picture that lies on its left side
        on_its_side = PIL.Image.open(io.BytesIO(file_of(case.picture.rotate(90, expand=True), exif=exif)))
        pictures = case.picture, on_its_side, case.picture.convert("CMYK"), {"type": "image", "image": case.picture}
        for image in case.png, path, chat_image(case.png), *pictures:
            assert cluster.client.chat(user(image, QUESTION), **GREEDY).outputs[0].token_ids == case.token_ids
        assert run(ask(user(path, QUESTION))).outputs[0].token_ids == case.token_ids
    as_text = cluster.client.chat(user(str(path)), return_token_ids=True, **GREEDY).outputs[0]
    assert str(path) in cluster.tokenizer.decode(as_text.message["prompt_token_ids"])
    with pytest.raises(InvalidRequestError, match=r"content\[0\] cannot be read.*gone.png"):
        cluster.client.chat(user(tmp_path / "gone.png"))


def test_the_async_client_reads_no_file_on_its_event_loop(cluster, cases, tmp_path):
    threads = []

    class WatchedPath:
        def __fspath__(self):
            threads.append(threading.current_thread())
            return str(tmp_path / "a.png")

    async def ask(messages):
        async with AsyncClient(cluster.grpc_address) as client:
            whole = await client.chat(messages, **GREEDY)
            outputs = [each async for news in client.stream_chat(messages, **GREEDY) for each in news.outputs]
        assert whole.outputs[0].token_ids == [each for output in outputs for each in output.token_ids]
        assert len(threads) == 2 and threading.current_thread() not in threads

    (tmp_path / "a.png").write_bytes(cases[0].png)
    run(ask(user(WatchedPath(), QUESTION)))


def test_grpc_takes_parts_and_refuses_those_that_say_too_much_or_nothing(cluster, cases):
    with rpc.client_channel(cluster.grpc_address) as channel:

        def ask(**message):
            return InferenceStub(channel).Chat(pb.ChatRequest(messages=[{"role": "user", **message}], params=GREEDY))

        assert ask(parts=[{"image": cases[0].png}, {"text": QUESTION}]).choices[0].token_ids == cases[0].token_ids
        for message, named in [
            ({"content": "a", "parts": [{"text": "b"}]}, "both content and parts"),
            ({"parts": [{"text": "a"}, {}]}, r"parts\[1\] needs"),
            ({"parts": [{"text": "a"}, {"image": b"no picture"}]}, r"parts\[1\]"),
        ]:
            with pytest.raises(grpc.RpcError, match=named):
                ask(**message)


def test_a_stream_with_a_picture_goes_on_at_another_router_but_not_with_another_picture(cluster, cases, monkeypatch):
    def token_ids(stream):
        return [token_id for news in stream for output in news.outputs for token_id in output.token_ids]

    resumptions = []
    init = Flight.__init__
    monkeypatch.setattr(Flight, "__init__", lambda *given: resumptions.append(given[-1]) or init(*given))
    messages = user(cases[0].png, QUESTION)
    settings = {"seed": 1, "max_tokens": 200, "ignore_eos": True, "logprobs": 5}
    with breaking(cluster.grpc_address, 3000) as lost, in_order([lost, cluster.grpc_address]) as client:
        resumed = token_ids(client.stream_chat(messages, **settings))
    assert resumptions[0] is None and resumptions[1] is not None
    assert resumed == token_ids(cluster.client.stream_chat(messages, **settings))

    with rpc.client_channel(cluster.grpc_address) as channel:
        request = pb.ChatRequest(messages=[{"role": "user", "parts": [{"image": cases[0].png}]}], params=GREEDY)
        first, *_ = InferenceStub(channel).ChatStream(request)
        request.resume.CopyFrom(first.resume)
        request.messages[0].parts[0].image = cases[1].png
        with pytest.raises(grpc.RpcError, match="other images"):
            InferenceStub(channel).Chat(request)


def test_the_command_line_sends_a_file_and_the_rows_of_a_batch(cluster, cases, tmp_path):
    def baton(*words):
        flags = ["--address", cluster.grpc_address, "--temperature", "0", "--max-tokens", str(NUM_TOKENS)]
        result = CliRunner().invoke(app, [*map(str, words), *flags])
        assert result.exit_code == 0, result.output
        return result.stdout_bytes.decode()

    first, second = cases
    (tmp_path / "a.png").write_bytes(first.png)
    assert baton("chat", "--image", tmp_path / "a.png", QUESTION) == f"{first.text}\n"
    rows = [{"messages": in_chat(first.png)}, {"url": "/v1/responses", "body": {"input": in_responses(second.png)}}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    plain, openais = map(json.loads, baton("generate", "--input", tmp_path / "in.jsonl").strip().split("\n"))
    assert plain["choices"][0]["message"]["content"] == first.text
    assert openais["response"]["body"]["output"][0]["content"][0]["text"] == second.text


def test_images_may_make_a_request_larger_than_text_may(cluster, cases):
    padded = cases[0].png + random.Random(0).randbytes(12 * MIB)  # a decoder stops at the picture's end
    expected = chat(cluster, user(*[chat_image(cases[0].png)] * 3), **GREEDY)["choices"][0]["message"]["content"]
    body = {"messages": user(*[chat_image(padded)] * 3), **GREEDY}
    assert chat(cluster, **body)["choices"][0]["message"]["content"] == expected

    async def as_row():
        async with AsyncClient(cluster.grpc_address) as client:
            return await client.answer_row("/v1/chat/completions", json.dumps(body).encode())

    assert json.loads(run(as_row())[1])["choices"][0]["message"]["content"] == expected
    assert cluster.client.chat(user(padded, padded, padded), **GREEDY).outputs[0].message["content"] == expected

    refusal = post_chat(cluster, user(*[{"type": "text", "text": "a" * 12 * MIB}] * 3))
    assert (refusal.status_code, "apart from its images" in refusal.text) == (400, True)
    with rpc.client_channel(cluster.grpc_address) as channel, pytest.raises(grpc.RpcError, match="larger than max"):
        InferenceStub(channel).Chat(pb.ChatRequest(messages=[{"role": "user", "parts": [{"image": padded}] * 3}]))


def test_a_large_call_is_counted_while_it_arrives_and_learns_why_it_is_refused(cluster, cases, monkeypatch):
    unread = cluster.router.intake.unread
    messages = user(cases[0].png + bytes(12 * MIB), QUESTION)

    async def ask(*addresses):
        async with in_order(addresses, AsyncClient) as client:
            return await client.chat(messages, **GREEDY)

    async def leave_halfway():
        async with rpc.client_channel(cluster.grpc_address, aio=True) as channel:
            call = InferenceStub(channel).ChatStreamInPieces()
            await call.write(pb.RequestPiece(data=bytes(MIB)))
            assert await until(lambda: unread.total == MIB, 30)
            call.cancel()
            assert await until(lambda: unread.total == 0, 30)

            # A refused call makes room for the others at once, although its client is still sending.
            with monkeypatch.context() as patch:
                patch.setattr("baton.router.intake.intake.MAX_UNREAD_BYTES", MIB)
                call = InferenceStub(channel).ChatStreamInPieces()
                for expected in MIB, 0:
                    await call.write(pb.RequestPiece(data=bytes(MIB)))
                    assert await until(lambda expected=expected: unread.total == expected, 10)
                await call.done_writing()
                assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

    def refuse(*_):
        raise AuthenticationError("no key")

    run(leave_halfway())
    with breaking(cluster.grpc_address, 2**40, num_asked_bytes=MIB) as lost:
        assert run(ask(lost, cluster.grpc_address)).outputs[0].token_ids == cases[0].token_ids
    for error, *change in [
        (OverloadedError, "baton.router.intake.intake.MAX_UNREAD_BYTES", MIB),
        (InvalidRequestError, "baton.checks.MAX_BODY_BYTES_WITH_IMAGES", MIB),
        (AuthenticationError, Gatekeeper, "check_grpc", refuse),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            with pytest.raises(error):
                cluster.client.chat(messages)
            with pytest.raises(error):
                run(ask(cluster.grpc_address))


@pytest.mark.acceptance
def test_a_script_sends_pictures_to_its_own_cluster(cluster, cases):
    with LLM(cluster.folder, device="cpu", kv_blocks=64, compute_dtype="float32", kv_dtype="float32") as llm:
        replies = llm.chat([user(case.picture, QUESTION) for case in cases], **GREEDY)
    assert [reply.outputs[0].token_ids for reply in replies] == [case.token_ids for case in cases]


@pytest.mark.acceptance
def test_a_real_model_names_the_colour_that_each_package_shows_it():
    question = "What colour is the circle?"
    red, green, blue = (file_of(draw_circle(colour)) for colour in ("red", "green", "blue"))
    one_tile = {"mm_processor_kwargs": {"do_image_splitting": False}}
    with chatting(REAL_VISION_MODEL, context=0, intake=one_tile) as real, claude_of(real) as claude:
        reply = real.openai.chat.completions.create(model="tiny", messages=in_chat(red, question), **GREEDY)
        assert "red" in reply.choices[0].message.content.lower()
        response = real.openai.responses.create(model="tiny", input=in_responses(green, question), extra_body=GREEDY)
        assert "green" in response.output_text.lower()
        message = claude.messages.create(
            model="tiny", messages=in_messages(blue, question), max_tokens=NUM_TOKENS, extra_body={"temperature": 0}
        )
        assert "blue" in message.content[0].text.lower()
