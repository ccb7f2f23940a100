"""Stop strings in a chat, against the router's reading of the same text."""

import random
from copy import copy

import pytest

from baton import SamplingParams
from baton.models.tokenizer import Tokenizer
from baton.outputs import Finish, FinishReason, Sample, join_deltas
from baton.requests.beams import BeamSearch
from baton.requests.builder import Request
from baton.requests.choices import IndependentChoices, StopCriteria
from baton.requests.replies import forms
from baton.requests.replies.forms import LLAMA, MISTRAL, QWEN, Thinking
from baton.requests.replies.parser import ReplyFormat
from baton.router.chat.reader import ChatRequest
from baton.transport import wire
from tests.support.models import END_ID, byte_level_tokenizer
from tests.support.replies import FORMS, calls_in, read, reading_of, work_of

_LIBRARY = byte_level_tokenizer()
_LIBRARY.add_special_tokens(["[TOOL_CALLS]", "[INST]"])
TOKENIZER = Tokenizer(_LIBRARY.to_str())
THINKS = ReplyFormat(Thinking.MAY_START, QWEN, {"f": {}})
HARMONY = reading_of("HARMONY")
CALL = '{"name": "f", "arguments": {"a": "Q"}}'
SAVE = "save", {"path": "Q", "text": "one\n\nQ"}
THOUGHT = "<|channel|>analysis<|message|>HALT<|end|><|start|>assistant"


def new_search(reading, **settings):
    """The request goes through its wire form, as on its way to a worker."""
    request = ChatRequest.of(Request("", [5], SamplingParams(**settings)), reading, False, TOKENIZER).request
    request = wire.request_from_wire(wire.request_to_wire(request))
    criteria = StopCriteria.of(request, frozenset([END_ID]), None)
    search = BeamSearch if request.params.use_beam_search else IndependentChoices
    return search(request, criteria, TOKENIZER), criteria


def generate(reading, text, **settings):
    """Return what a worker sends of a turn with this text, after checking that a recovery sends the same."""
    token_ids = [*TOKENIZER.encode(text), END_ID]
    search, criteria = new_search(reading, **settings)
    (whole,) = join_deltas(delta for token_id in token_ids for delta in search.advance([Sample(0, token_id)]))
    (recovered,) = new_search(reading, **settings)[0].choices
    assert recovered.replay(token_ids, [], criteria) == whole
    return whole


def sent(reading, text, stops):
    """The text that leaves, and the stop string that ended it."""
    whole = generate(reading, text, stop=stops)
    return whole.text, whole.finish.stop_reason if whole.finish.reason is FinishReason.STOP_WORDS else None


@pytest.mark.parametrize(
    ("reading", "kept", "stop", "rest"),
    [
        (THINKS, "<think> Question:</think> Four. ", "Question:", " five"),
        (THINKS, "\n<think>\na\n</think>\n\nFour", "\n", "five"),
        (THINKS, "<think>a", "</think>", "b"),
        (THINKS, "<think>a", "b</think>c", "d"),
        (THINKS, "", "\n", "no thoughts"),
        (THINKS, "a <think>", "Q", "</think>"),
        (THINKS, "<think>Q</think>!", "Q!", ""),
        (THINKS, f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>\nok", "\n", ""),
        (THINKS, f"<tool_call>\n{CALL}\n", "</tool_call>", ""),
        (THINKS, "Let me check.", "\n\n", "<tool or not"),
        (THINKS, "Let me check.", "\n\n", ""),
        (THINKS, f"It looks so: {CALL}, and ", "Q", ""),
        (THINKS, '<tool_call>{"name": "f", "arguments": {"a": "\\"</tool_call>Q"}}</tool_call>a', "Q", ""),
        (ReplyFormat(Thinking.STARTED), "Q</think>a", "Q", ""),
        (ReplyFormat(form=MISTRAL), "a", "Q", f"[TOOL_CALLS][{CALL}]"),
        (ReplyFormat(form=LLAMA, functions={"f": {}}), '{"name": "Bob", "a": "', "Q", '"}'),
        (HARMONY, f"{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>one; ", "HALT", " two."),
        (HARMONY, f"{THOUGHT}<|channel|>final one; ", "HALT", " two."),
        (HARMONY, "<|channel|>final<|message|>one ", "final", " two."),
        (HARMONY, "No header; ", "HALT", " two."),
        (reading_of("HARMONY", thinking=Thinking.NO), "one; ", "HALT", " two."),
        (reading_of("HARMONY", thinking=Thinking.STARTED), "HALT<|channel|>final<|message|>one; ", "HALT", ""),
    ],
)
def test_a_stop_string_watches_the_content_unless_it_has_a_marker(reading, kept, stop, rest):
    assert sent(reading, kept + stop + rest, [stop]) == (kept, stop)


@pytest.mark.parametrize(
    ("form", "text"),
    [(LLAMA, f" {CALL}"), (LLAMA, '{"type":"function", ' + CALL[1:]), (MISTRAL, f"[TOOL_CALLS][{CALL}]")],
)
def test_a_call_is_not_cut(form, text):
    assert sent(ReplyFormat(form=form, functions={"f": {}}), text, ["Q"]) == (text, None)


@pytest.mark.parametrize("name", FORMS)
def test_a_stop_string_in_the_layout_before_a_call_does_not_lose_it(name):
    form = getattr(forms, name)
    call = form.spell([SAVE])
    before = {"LLAMA": "\n\n", "HARMONY": "<|channel|>final<|message|>Let me check.<|end|><|start|>assistant"}
    texts = [before.get(name, "Let me check.\n\n") + call]
    if name not in ("LLAMA", "HARMONY", "MISTRAL", "GRANITE", "NEMOTRON"):
        texts += ["Let me check.\n\n" + call.removeprefix(form.opener), call.removeprefix(form.opener)]
    for text in texts:
        assert sent(reading_of(name), text, ["\n\n", "Q"]) == (text, None)
        assert calls_in(read(reading_of(name), [text])[0]) == [SAVE]


def test_under_a_grammar_a_call_without_its_opener_is_content():
    """The grammar took it for free text, so it may break a strict schema or name a tool that is not allowed."""
    text = f"{CALL}</tool_call>"
    request = Request("", [5], SamplingParams(guided_decoding={"grammar": "start: /.*/"}))
    guided = ChatRequest.of(request, THINKS, False, TOKENIZER).reply_format
    assert (read(guided, [text])[0]["content"], read(THINKS, [text])[0]["content"]) == (text, "")


def test_a_stop_string_that_waits_for_a_call_does_not_wait_for_ever():
    whole = generate(THINKS, "Done." + "\n" * 500, stop="\n\n")
    assert (whole.text, whole.finish.stop_reason) == ("Done.", "\n\n") and len(whole.token_ids) < 50


def test_a_stop_string_that_waits_for_a_call_keeps_to_the_limits_on_tokens():
    num_tokens = len(TOKENIZER.encode("a\n\n"))
    assert generate(THINKS, "a\n\nb", stop="\n\n", max_tokens=num_tokens).finish.stop_reason == "\n\n"
    assert generate(THINKS, "a\n\nb\n\nc", stop="\n\n", min_tokens=num_tokens + 1).text == "a\n\nb"


def test_beams_that_fork_while_a_stop_string_waits_end_apart():
    search, criteria = new_search(THINKS, stop="\n\n", use_beam_search=True)

    def grown(beam, text):
        for token_id in TOKENIZER.encode(text):
            beam = beam.extended(Sample(0, token_id, score=0.0), criteria)
        return beam

    parent = grown(copy(search.live[0]), "So.\n\n")
    calling = grown(parent, "<tool_call>\n\n")
    talking = grown(parent, "Q")
    assert (calling.finish, talking.finish) == (None, Finish(FinishReason.STOP_WORDS, "\n\n"))
    assert [join_deltas(beam.deltas)[0].text for beam in (calling, talking)] == ["So.\n\n<tool_call>\n\n", "So."]


def test_a_stray_special_token_is_dropped_although_a_stop_string_holds_text_back():
    reading = ReplyFormat(form=MISTRAL, functions={"f": {}})
    text = f"a[INST]b, a[INST]c.[TOOL_CALLS][{CALL}]"
    assert sent(reading, text, ["ab!", "a[INST]c!"]) == (text.replace("[INST]", ""), None)
    assert sent(reading, text, ["ac"]) == ("ab, ", "ac")
    assert generate(reading, text, skip_special_tokens=False).text == text


@pytest.mark.parametrize("form", [None, QWEN])
@pytest.mark.parametrize("thinking", list(Thinking))
def test_the_content_is_that_of_the_whole_reply_up_to_its_first_stop(thinking, form):
    rng = random.Random(0)
    reading = ReplyFormat(thinking, form, {"f": {}})
    num_stopped = 0
    for _ in range(150):
        text = "".join(rng.choices(["<think>", "</think>", "<", "Q", "a", "\n", " "], k=rng.randrange(9)))
        text += f"<tool_call>{CALL}</tool_call>" * (bool(form) and rng.random() < 0.5)
        stop = rng.choice(["Q", "\n", "aQ", " a", "<"])
        content = read(reading, [text])[0]["content"]
        assert read(reading, [sent(reading, text, [stop])[0]])[0]["content"] == content.partition(stop)[0], text
        num_stopped += stop in content
    assert num_stopped > 5


@pytest.mark.parametrize("stops", [["HALT"], [" ", "tool"]], ids=["never seen", "always seen"])
@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("QWEN", "", " "),
        ("QWEN", "So", " "),
        ("QWEN", "", "<tool_call>"),
        ("QWEN", "<think>", "a "),
        ("QWEN_XML", "<tool_call><function=save><parameter=text>", "a "),
        ("LLAMA", "", " "),
        ("HARMONY", "", " "),
    ],
)
def test_a_workers_work_is_in_proportion_to_length(name, start, repeated, stops):
    def work(size):
        search, _ = new_search(reading_of(name), stop=stops)
        token_ids = TOKENIZER.encode(start) + TOKENIZER.encode(repeated) * (size // len(repeated))
        return work_of(lambda: [search.advance([Sample(0, token_id)]) for token_id in token_ids])

    assert work(2048) < 5 * work(512)
