import base64
import codecs
import json
import random
import re
import sys
import threading
from functools import partial

import pytest

from baton import InvalidRequestError, checks
from baton.router.grpc import parsing as grpc_parsing
from baton.router.http import lifting, receiving
from baton.router.http.dialects import chat_completions
from baton.router.intake import bodies
from baton.v1 import inference_pb2 as pb


def num_fields(message):
    """By protobuf's own reading of the message."""
    total = 0
    for field, value in message.ListFields():
        if isinstance(value, bool | int | float | str):
            total += 1
        elif hasattr(value, "ListFields"):
            total += 1 + num_fields(value)
        elif hasattr(value, "items"):
            total += 3 * len(value)
        elif field.message_type:
            total += sum(1 + num_fields(each) for each in value)
        else:
            total += len(value) if isinstance(value[0], str) else 1
    return total


@pytest.mark.parametrize("seed", range(10))
def test_a_grpc_message_may_have_exactly_as_many_fields_as_the_limit(monkeypatch, seed):
    rng = random.Random(seed)
    call = {"id": "a", "function": {"name": "f", "arguments": '\n*"' * rng.randrange(1, 200)}}
    turn = {"role": "assistant", "tool_calls": [call] * rng.randrange(9), "generation_log_probs": [-0.5] * 9}
    params = {"seed": 2**64 - 1, "top_p": 0.5, "logit_bias": {7: 1}, "stop": ["", "a"], "bad_token_ids": [10] * 300}
    message = pb.ChatRequest(messages=[turn, {}] * rng.randrange(1, 9), params=params)
    monkeypatch.setattr(grpc_parsing, "MAX_FIELDS", num_fields(message))
    assert grpc_parsing.load(pb.ChatRequest, message.SerializeToString()) == message
    monkeypatch.setattr(grpc_parsing, "MAX_FIELDS", num_fields(message) - 1)
    with pytest.raises(InvalidRequestError, match="fields"):
        grpc_parsing.load(pb.ChatRequest, message.SerializeToString())


def test_a_chat_with_the_most_tool_calls_fits_both_doors():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call] * 16}] * 4096
    _, chat = chat_completions.parse(receiving.load_json(json.dumps({"messages": messages}).encode()))
    assert len(chat.messages) == 4096
    assert (
        len(grpc_parsing.load(pb.ChatRequest, pb.ChatRequest(messages=messages).SerializeToString()).messages) == 4096
    )


def test_any_bytes_are_a_message_or_a_refusal(monkeypatch):
    monkeypatch.setattr(grpc_parsing, "MAX_FIELDS", 8)
    rng = random.Random(0)
    refusals = 0
    for data in (b"\xff" * 64, b"\xfa" + b"\xff" * 8 + b"\x01\x00", *(rng.randbytes(16) for _ in range(2000))):
        try:
            assert grpc_parsing.load(pb.ChatRequest, data) == pb.ChatRequest.FromString(data)
        except InvalidRequestError:
            refusals += 1
    assert refusals > 1000


@pytest.mark.parametrize("item", [12345, -0.125, {}], ids=repr)
def test_other_threads_run_while_a_long_body_is_parsed(request, item):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    content = [item] * 2_000_000
    found = []
    turns = 0
    body = json.dumps(content).encode()
    parser = threading.Thread(target=lambda: found.append(receiving.load_json(body)))
    parser.start()
    while parser.is_alive():
        parser.join(0.0001)
        turns += 1
    assert found == [content]
    assert turns > 30  # a parser that kept the GIL would allow about five


def test_quotes_in_a_text_are_no_strings():
    content = {"prompt": '"' * 3 * receiving.MAX_STRINGS}
    assert receiving.load_json(json.dumps(content).encode()) == content


load_with_images = partial(receiving.load_json, takes_images=True)


def history_with_images(rng):
    """Give JSON with images in each API's form, between texts that look like images."""
    data = base64.b64encode(rng.randbytes(rng.randrange(800, 3000))).decode()
    url = f"data:image/png;base64,{data}"
    images = [{"image_url": {"url": url}}, {"image_url": url}, {"source": {"type": "base64", "data": data}}]
    texts = [json.dumps(images), {'a"url': url}, {"url": f'{url}" and more'}, {"data": f"{data}\\"}, "é😀" * 700]
    return rng.sample(images + texts, 8), 3 * len(data)


@pytest.mark.parametrize("escapes", [{}, {"/": "\\/"}, {"+": "\\u002B"}], ids=["plain", "php", "dotnet"])
def test_a_body_means_the_same_with_its_images_lifted_out(monkeypatch, escapes):
    monkeypatch.setattr(bodies, "HUGE_BODY_BYTES", 0)
    rng = random.Random(0)
    for _ in range(50):
        monkeypatch.setattr(lifting, "_WINDOW_BYTES", rng.randrange(1, 5000))
        content, num_image_bytes = history_with_images(rng)
        text = json.dumps(content, ensure_ascii=False, indent=rng.choice([None, 2]))
        body = text.translate(str.maketrans(escapes)).encode()
        assert load_with_images(body) == content
        assert len(lifting.LiftedImages(body).rest) < len(body) - num_image_bytes + 200
        with pytest.raises(InvalidRequestError, match="not JSON"):
            load_with_images(body[: rng.randrange(len(body))])


def test_a_body_with_images_is_refused_or_read_exactly_as_by_pythons_parser(monkeypatch):
    def outcome(load, body):
        try:
            return load(body)
        except (ValueError, InvalidRequestError):
            return "refused"

    monkeypatch.setattr(bodies, "HUGE_BODY_BYTES", 0)
    image = b'"url":"data:' + b"A" * 2000 + b'"'
    body = b'{%s, "a": [{"data": "%s", "data": "%s"}]}' % (image, b"B" * 1100, b"C" * 1100)
    inserted = b"\n", b"\0", b"\x7f", b"\xff", b"\xed\xa0\x80", "é".encode(), b'"', b"\\", b"\\\\", b'\\"', b"\\ud800"
    places = [match.start() + offset for match in re.finditer(b'"', body) for offset in (0, 1, 1050)]
    changed = [body[:at] + each + body[at:] for at in places for each in inserted]
    # In UTF-16, the bytes of a text in Chinese can look like an image.
    lookalike = json.dumps(image.replace(b":A", b":AA").decode("utf-16-le"), ensure_ascii=False)
    for each in (*changed, codecs.BOM_UTF8 + body, body.decode().encode("utf-32"), lookalike.encode("utf-16")):
        assert outcome(load_with_images, each) == outcome(json.loads, each)


def test_a_grpc_message_means_the_same_in_slices(monkeypatch):
    monkeypatch.setattr(grpc_parsing, "MAX_FIELDS", 100)
    monkeypatch.setattr(grpc_parsing, "_SLICE_BYTES", 300)
    rng = random.Random(0)
    for _ in range(50):
        parts = [{"text": "a"}, *({"image": rng.randbytes(rng.randrange(100, 400)), "name": "b"} for _ in range(3))]
        turns = [{"role": "user", "parts": rng.sample(parts, rng.randrange(2, 5)), "name": "c"} for _ in range(3)]
        message = pb.ChatRequest(messages=[*turns, {"content": "d"}], params={"seed": 1})
        data = message.SerializeToString()
        assert grpc_parsing.load(pb.ChatRequest, data) == message
        with pytest.raises(InvalidRequestError, match="not a baton"):
            grpc_parsing.load(pb.ChatRequest, data[: message.messages[0].ByteSize() - 20])


def test_only_images_may_exceed_the_limit_on_a_body(monkeypatch):
    monkeypatch.setattr(checks, "MAX_BODY_BYTES", 2**20)
    monkeypatch.setattr(checks, "MAX_BRACKETS", 2**10)
    url = "data:image/png;base64," + "A" * 2**23
    assert load_with_images(json.dumps({"url": url}).encode()) == {"url": url}
    message = pb.ChatRequest(messages=[{"parts": [{"image": b"[" * 2**21}, {"text": "a"}, {"image_url": url}]}] * 2)
    assert grpc_parsing.load(pb.ChatRequest, message.SerializeToString()) == message

    for key in "text", "data":
        with pytest.raises(InvalidRequestError, match="apart from its images"):
            load_with_images(json.dumps({"url": url, key: "a " * 2**20}).encode())
    for text, named in ("a " * 2**20, "apart from its images"), ("[" * 2**11, "brackets"):
        message.messages[1].parts[1].text = text
        with pytest.raises(InvalidRequestError, match=named):
            grpc_parsing.load(pb.ChatRequest, message.SerializeToString())
