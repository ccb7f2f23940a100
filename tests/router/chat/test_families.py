"""Each family's tools and thoughts, from the prompt to the parsed reply.

Baton's own templates are checked in CI. `make acceptance` adds the real ones that TRL, llama.cpp and Xinference
ship.
"""

import base64
import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace

import llguidance
import pytest
import transformers

from baton import InvalidRequestError, SamplingParams
from baton.chat import Chat
from baton.models.hub import describe
from baton.models.source import Source
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo, as_unstreamed
from baton.requests.choices import TextStream
from baton.requests.replies import forms
from baton.requests.replies.forms import Thinking
from baton.router.chat.prompt import ChatBuilder
from baton.router.chat.template import TemplateSource
from baton.router.chat.typescript import as_typescript
from baton.router.intake.model_files import read_template
from tests.support import chats
from tests.support.clusters import in_process
from tests.support.models import byte_level_tokenizer, save_tiny_model
from tests.support.packages import overlay, source_files
from tests.support.replies import calls_in, read

# All keys are in the order of the alphabet, in which Kimi and Gemma put them.
PROPERTIES = {
    "city": {"description": "Where", "type": "string"},
    "days": {"type": "integer"},
    "more": {"properties": {"hot": {"type": "boolean"}, "tags": {"type": "array"}}, "type": "object"},
}
WEATHER = {"name": "weather", "description": "Look", "parameters": {"properties": PROPERTIES, "type": "object"}}
CLOCK = {"name": "clock", "description": "Tell", "parameters": {"properties": {}, "type": "object"}}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, CLOCK)]
CALLS = [("weather", {"city": '\n7 "é" <b>\n', "days": 2, "more": {"hot": True, "tags": ["a", 1.5]}}), ("clock", {})]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it hot?"}]
THOUGHTS = "Hm, so."


@dataclass(frozen=True)
class Family:
    form: forms.CallForm
    ends: str  # the tokens that end a turn, with spaces between them
    special: str  # its other special tokens
    added: str = ""  # the added tokens that are not special
    thinks: str = "on request"  # or "always", or "never"
    writes_calls: bool = True
    writes_text_before_calls: bool = True


_THINK = "<think> </think>"
_QWEN_TAGS = f"{_THINK} <tool_call> </tool_call> <tool_response> </tool_response>"
QWEN = Family(forms.QWEN, "<|im_end|>", "<|im_start|>", _QWEN_TAGS)
QWEN_XML = replace(QWEN, form=forms.QWEN_XML)
DEEPSEEK_V32 = Family(
    forms.DEEPSEEK_V32,
    "<｜end▁of▁sentence｜>",
    "<｜begin▁of▁sentence｜>",
    f"{_THINK} <｜User｜> <｜Assistant｜> ｜DSML｜",
)
DEEPSEEK_V4 = replace(DEEPSEEK_V32, form=forms.DEEPSEEK_V4)
GLM = Family(
    forms.GLM_COMPACT,
    "<|user|> <|observation|>",
    "[gMASK] <sop> <|system|> <|assistant|>",
    f"{_QWEN_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>",
)
GEMMA = Family(
    forms.GEMMA,
    "<turn|> <|tool_response>",
    '<|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> <|"|>',
)
GRANITE = Family(forms.QWEN, "<|end_of_text|>", "<|start_of_role|> <|end_of_role|>", _QWEN_TAGS, "never")
MISTRAL = Family(
    forms.MISTRAL_WITH_IDS,
    "</s>",
    "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [CALL_ID] "
    "[ARGS] [TOOL_RESULTS] [TOOL_CONTENT] [/TOOL_RESULTS]",
    thinks="never",
)
KIMI = Family(
    forms.KIMI,
    "<|im_end|>",
    "<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|>",
    " ".join([_THINK, *sorted(forms.KIMI.markers)]),
)
MINIMAX = Family(forms.MINIMAX, "[e~[", "]~!b[ ]~b]", f"{_THINK} <minimax:tool_call> </minimax:tool_call>", "always")

OWN = {
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": replace(DEEPSEEK_V4, added=f"{DEEPSEEK_V4.added} <｜latest_reminder｜>"),
    "mistral3": MISTRAL,
}
REAL = {
    **dict.fromkeys(["glm5", "glm5_1", "glm5_2", "GLM-4.7-Flash"], GLM),
    "glm5_3": replace(GLM, thinks="always"),
    **dict.fromkeys(["gemma4_v5", "gemma4_v10"], GEMMA),
    **dict.fromkeys(["gemma4", "gemma4_v9"], replace(GEMMA, writes_text_before_calls=False)),
    **dict.fromkeys(["nemotron_3_nano", "nemotron_3_super", "nemotron_3_ultra", "nemotron_3_5_lightning"], QWEN_XML),
    "NVIDIA-Nemotron-Nano-v2": Family(forms.NEMOTRON, "<SPECIAL_12>", "<SPECIAL_10> <SPECIAL_11>"),
    **dict.fromkeys(["ibm-granite-granite-4.0", "ibm-granite-granite-4.1"], GRANITE),
    **dict.fromkeys(["MiniMax-M2", "MiniMax-M2.5", "MiniMax-M2.7"], MINIMAX),
    **dict.fromkeys(["qwen3_vl", "Qwen3-Next-Instruct"], replace(QWEN, thinks="never")),
    **dict.fromkeys(["Qwen3-VL-Thinking", "Qwen3-Next-Thinking"], replace(QWEN, thinks="always")),
    "qwen3_coder_next": replace(QWEN_XML, thinks="never"),
    **dict.fromkeys(["smollm3", "smollm3_v2"], replace(QWEN, writes_calls=False)),
    "Mistral-Small-3.2-24B-Instruct-2506": MISTRAL,
    "moonshotai-Kimi-K2": replace(KIMI, thinks="never"),
    "Kimi-K2.5": KIMI,
}


class Model:
    """A template, and a small tokenizer with its family's markers."""

    def __init__(self, source, family):
        self.source = source
        self.family = family
        self.library = byte_level_tokenizer()
        self.library.add_special_tokens(f"{family.ends} {family.special}".split())
        self.library.add_tokens(family.added.split())
        self.tokenizer = Tokenizer(self.library.to_str())
        self.end_ids = frozenset(map(self.library.token_to_id, family.ends.split()))
        start = family.special.split()[0] if forms.DSML in family.added else "<s>"
        self.names = {"bos_token": start, "eos_token": family.ends.split()[0]}
        info = ModelInfo("", self.library.get_vocab_size(), 10**6, self.end_ids)
        self.builder = ChatBuilder(TemplateSource(source, None, self.names), info, self.tokenizer)
        self.thinking = {"enable_thinking": True} if family.thinks == "on request" else {}

    def build(self, messages, params=None, **fields):
        chat = Chat.parse({"messages": messages, "chat_template_kwargs": self.thinking} | fields)
        return self.builder.build(chat, params or SamplingParams(), streaming=False)

    def ids(self, messages, **fields):
        return self.build(messages, **fields).request.prompt_ids

    def text(self, messages, **fields):
        return self.tokenizer.decode(self.ids(messages, **fields))

    def their_text(self, messages, **variables):
        """Transformers takes a call's arguments as an object."""
        messages = deepcopy(messages)
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=self.library, **self.names)
        options = {"chat_template": self.source, "tokenize": False, "add_generation_prompt": True}
        return theirs.apply_chat_template(messages, **options, **variables)

    def exchange(self, content=""):
        """Return a turn with thoughts and calls, and the results."""
        is_kimi = self.family.form == forms.KIMI
        ids = [f"functions.{name}:{at}" if is_kimi else f"abcdefgh{at}" for at, (name, _) in enumerate(CALLS)]
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": forms.as_json(arguments)}}
            for call_id, (name, arguments) in zip(ids, CALLS, strict=True)
        ]
        thoughts = {"reasoning_content": THOUGHTS} if self.family.thinks != "never" else {}
        results = [{"role": "tool", "tool_call_id": each, "content": f"result {at}"} for at, each in enumerate(ids)]
        return [{"role": "assistant", "content": content, "tool_calls": calls, **thoughts}, *results]

    def reply_ids(self, content=""):
        """Return the ids of the turn with calls, as the template writes it, and of the token that ends it."""
        start = self.text(ASKED, tools=TOOLS)
        whole = self.text([*ASKED, *self.exchange(content)], tools=TOOLS)
        if whole.startswith(start):
            reply = whole.removeprefix(start)
        else:  # the prompt has opened thoughts, which this template writes in no earlier turn
            opened = start.removesuffix("<think>\n")
            assert whole.startswith(opened)
            reply = f"{THOUGHTS}\n</think>\n\n{whole.removeprefix(opened)}"
        token_ids = self.tokenizer.encode(reply, add_special_tokens=False)
        return token_ids[: next(at for at, each in enumerate(token_ids) if each in self.end_ids) + 1]

    def as_sent(self, built, token_ids):
        """Return the text that a worker makes of these ids."""
        stream = TextStream.of(built.request, self.tokenizer)
        for token_id in token_ids:
            stream.push(token_id)
        return stream.take(final=True)

    def grammar_takes(self, built, text):
        theirs = llguidance.LLTokenizer(self.library.to_str(), eos_token=min(self.end_ids))
        guide = built.request.params.guided_decoding
        grammar = (
            llguidance.grammar_from("grammar", guide.grammar)
            if guide.grammar
            else llguidance.LLMatcher.grammar_from_json_schema(guide.json)
        )
        matcher = llguidance.LLMatcher(theirs, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(self.tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()


def own_template(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if model_type == "mistral3":
        (folder / "tekken.json").write_text(json.dumps({"config": {"version": "v11"}}))
    return read_template(Source(str(folder)), None).default


@pytest.fixture(scope="module")
def real_templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    overlay(folder, "--no-deps", "--no-compile", "trl", "xinference==4.1.0")
    listed = [
        each for file in folder.glob("xinference/model/llm/models/*.json") for each in json.loads(file.read_bytes())
    ]
    of_xinference = {each["model_name"]: each.get("chat_template") for each in listed}
    of_trl = {file.stem: file.read_text() for file in folder.glob("trl/chat_templates/*.jinja")}
    return of_xinference | of_trl | source_files(folder, "llama-cpp-python", "models/templates/*.jinja")


@pytest.fixture(scope="module", params=[*OWN, *(pytest.param(name, marks=pytest.mark.acceptance) for name in REAL)])
def model(request, tmp_path_factory):
    if request.param in OWN:
        return Model(own_template(tmp_path_factory.mktemp("model"), request.param), OWN[request.param])
    return Model(request.getfixturevalue("real_templates")[request.param], REAL[request.param])


def test_a_conversation_renders_as_transformers_renders_it(model):
    answer = {"role": "assistant", "content": "It is.", "reasoning_content": "So."}
    exchange = model.exchange() if model.family.writes_calls else []
    tools = json.loads(json.dumps(TOOLS, sort_keys=model.family.form == forms.KIMI))
    variables = model.thinking | {"thinking": True} if model.thinking else {}
    variables["tools_ts_str"] = as_typescript([tool["function"] for tool in tools])  # Kimi's tokenizer passes this
    for messages in (ASKED, [*ASKED, *exchange], [*ASKED, *exchange, answer, ASKED[1]]):
        assert model.text(messages, tools=TOOLS) == model.their_text(messages, tools=tools, **variables)


@pytest.mark.parametrize("content", ["", "Let me look."])
def test_a_reply_as_the_template_writes_it_is_parsed_back_at_any_cut(model, content):
    if content and not model.family.writes_text_before_calls:
        pytest.skip("this template cannot write such a turn")
    built = model.build(ASKED, tools=TOOLS)
    assert built.reply_format.form == model.family.form
    text = model.as_sent(built, model.reply_ids(content)[:-1])
    message, label = whole = read(built.reply_format, [text])
    assert (calls_in(message), label) == (CALLS, "tool_calls"), text
    assert message["content"] == (content if content in text else "")
    assert message.get("reasoning_content") == (THOUGHTS if THOUGHTS in text else None)
    assert THOUGHTS in text or model.family.thinks == "never" or not model.family.writes_calls
    streaming = replace(built.reply_format, streams_calls=True)
    for parts in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        streamed, label = read(streaming, parts)
        assert (as_unstreamed(streamed), label) == whole, parts


def test_after_text_beside_calls_and_their_results_the_model_can_still_reply(model):
    prompts = [model.text([*ASKED, *model.exchange(content)], tools=TOOLS) for content in ("", "Let me look.")]
    plain, with_text = (prompt.partition("result 0")[2] for prompt in prompts)
    assert plain == with_text != ""


def test_thinking_is_turned_on_and_off(model):
    def asked(**fields):
        with suppress(InvalidRequestError):
            return model.build(ASKED, **{"chat_template_kwargs": {}} | fields)
        return None

    on, off = (asked(chat_template_kwargs={"enable_thinking": each}) for each in (True, False))
    assert (on is None, off is None) == (model.family.thinks == "never", model.family.thinks == "always")
    if on:
        assert asked(reasoning_effort="low").reply_format.thinking == on.reply_format.thinking != Thinking.NO
    if on and off:
        # Gemma's small models only lack the token that asks for thoughts.
        assert off.reply_format.thinking is Thinking.NO or model.family.form == forms.GEMMA
        assert off.request.prompt_ids != on.request.prompt_ids
        assert asked(thinking_token_budget=0).request.prompt_ids == off.request.prompt_ids
    none = asked(reasoning_effort="none")
    assert (none and none.request.prompt_ids) == (off and off.request.prompt_ids)


def test_an_effort_of_none_never_becomes_a_templates_default():
    def asked(level):
        source = "{{ messages[0].content }}{{ LEVEL }}{# </think> #}".replace("LEVEL", level)
        return Model(source, replace(QWEN, thinks="always")).text(ASKED, reasoning_effort="none")

    assert asked("reasoning_effort | default('medium')") == "Be brief.none"
    with pytest.raises(InvalidRequestError, match="always thinks"):
        asked("reasoning_effort if reasoning_effort in ['low', 'high'] else 'max'")


def test_a_grammar_takes_the_templates_calls_and_no_others(model):
    reply = model.tokenizer.decode(model.reply_ids()[:-1]).rstrip()
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    for fields in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
        built = model.build(ASKED, **fields)
        assert model.grammar_takes(built, reply), reply
        assert not model.grammar_takes(built, reply.replace("days", "years"))
        assert not model.grammar_takes(built, reply.replace("2", "two"))
    with_text = model.tokenizer.decode(model.reply_ids("Let me look.")[:-1]).rstrip()
    assert model.grammar_takes(model.build(ASKED, tools=strict), with_text), with_text
    named = model.build(ASKED, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "clock"}})
    assert not model.grammar_takes(named, reply)


def test_json_follows_the_thoughts(model):
    built = model.build(ASKED, SamplingParams(guided_decoding={"json": {"type": "array"}}))
    reply = model.tokenizer.decode(model.reply_ids("[1]")[:-1])
    thoughts = reply.partition("[1]")[0] if THOUGHTS in reply else ""
    assert model.grammar_takes(built, f"{thoughts}[1]"), thoughts
    assert not model.grammar_takes(built, f"{thoughts}1")
    text = model.as_sent(built, model.tokenizer.encode(f"{thoughts}[1]", add_special_tokens=False))
    assert read(built.reply_format, text)[0]["content"] == "[1]"


def test_a_rollout_keeps_its_ids_and_gets_its_results(model):
    known = {"prompt_token_ids": model.ids(ASKED, tools=TOOLS), "generation_token_ids": model.reply_ids()}
    calling, *results = model.exchange()
    token_ids = model.ids([*ASKED, calling | known, *results], tools=TOOLS)
    start = known["prompt_token_ids"] + known["generation_token_ids"]
    assert token_ids[: len(start)] == start
    plain = model.text([*ASKED, calling, *results], tools=TOOLS)
    assert plain.endswith(model.tokenizer.decode(token_ids[len(start) - 1 :]))
    assert "result 0" in model.tokenizer.decode(token_ids[len(start) :])


def test_a_clients_text_that_spells_the_markers_stays_text(model):
    def markers(text):
        calling, result, other = model.exchange()
        calling["tool_calls"][0]["function"]["arguments"] = json.dumps({"city": text})
        messages = [*(each | {"content": text} for each in ASKED), calling, result | {"content": text}, other]
        tools = [{"type": "function", "function": WEATHER | {"description": text}}]
        return [each for each in model.ids(messages, tools=tools) if each in model.tokenizer.added_ids.values()]

    family = model.family
    added = [each for each in family.added.split() if each in model.source]
    assert markers("".join([*family.ends.split(), *family.special.split(), *added])) == markers("a")


def test_deepseeks_prompts(tmp_path):
    v32, v4 = (Model(own_template(tmp_path, name), OWN[name]) for name in ("deepseek_v32", "deepseek_v4"))
    later = [{"role": "assistant", "content": "Yes.", "reasoning_content": "Old."}, {"role": "user", "content": "Why?"}]
    for each in (v32, v4):
        assert each.text([*ASKED, *later]) == (
            "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Is it hot?<｜Assistant｜></think>Yes.<｜end▁of▁sentence｜>"
            "<｜User｜>Why?<｜Assistant｜><think>"
        )
    assert ["Old." in each.text([*ASKED, *later], tools=TOOLS) for each in (v32, v4)] == [False, True]
    assert v32.text([*ASKED, *v32.exchange()]).endswith(
        "</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n<function_results>\n<result>result 0</result>\n"
        "<result>result 1</result>\n</function_results>\n\n<think>"
    )
    assert v4.text([*ASKED, *v4.exchange()]).endswith(
        "</｜DSML｜tool_calls><｜end▁of▁sentence｜><｜User｜><tool_result>result 0</tool_result>\n\n"
        "<tool_result>result 1</tool_result><｜Assistant｜><think>"
    )


def test_deepseek_v4s_levels_of_effort_follow_its_release(tmp_path):
    def words():
        model = Model(own_template(tmp_path, "deepseek_v4"), DEEPSEEK_V4)
        prompts = (model.text(ASKED, reasoning_effort=each) for each in ("low", "high", "max"))
        return [prompt.partition("Reasoning Effort: ")[2].partition(" ")[0] for prompt in prompts]

    assert words() == ["", "", "Absolute"]
    (tmp_path / "encoding").mkdir()
    (tmp_path / "encoding/encoding_dsv4.py").write_text('raise SystemExit("Reasoning Effort: Beyond maximum")')
    assert words() == ["", "Absolute", "Beyond"]


@pytest.mark.acceptance
@pytest.mark.parametrize("version", ["V3.2", "V4"])
def test_deepseeks_prompts_are_those_of_llama_cpps_templates(real_templates, tmp_path, version):
    name = f"deepseek_{version.lower().replace('.', '')}"
    ours = Model(own_template(tmp_path, name), OWN[name])
    theirs = Model(real_templates[f"deepseek-ai-DeepSeek-{version}"], OWN[name])
    calling, result, _ = ours.exchange("Let me look.")
    exchange = [calling | {"tool_calls": calling["tool_calls"][:1]}, result]
    for messages in (ASKED, [*ASKED, *exchange], [*ASKED, *exchange, {"role": "assistant", "content": "a"}, ASKED[1]]):
        for thinks in (False, True):
            expected = theirs.their_text(messages, tools=[TOOLS[0]], thinking=thinks, enable_thinking=thinks)
            if not thinks:  # the encoder opens no thoughts then, although one of these templates does
                expected = expected.replace("<think></think>", "</think>")
            assert ours.text(messages, tools=[TOOLS[0]], chat_template_kwargs={"thinking": thinks}) == expected


def test_a_cluster_serves_deepseeks_format_with_a_tokenizer_of_kimis_kind(tmp_path):
    """The weights are random, so the limit on thoughts and the grammar decide what the reply is."""
    template = own_template(tmp_path, "deepseek_v4")
    save_tiny_model(tmp_path, vocab_size=512, max_position_embeddings=4096)
    (tmp_path / "chat_template.jinja").write_text(template)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 256}')
    lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    markers = f"{DEEPSEEK_V4.ends} {DEEPSEEK_V4.special} {DEEPSEEK_V4.added}".split()
    added = {256 + at: {"content": marker, "special": True} for at, marker in enumerate(markers)}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    asked = {"tools": chats.TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False, "stop": "city"}
    with in_process(describe(str(tmp_path))) as cluster:
        (choice,) = chats.chat(cluster, **asked, thinking_token_budget=5, seed=0, max_tokens=300)["choices"]
    assert (choice["finish_reason"], bool(choice["message"]["reasoning_content"])) == ("tool_calls", True)
    assert calls_in(choice["message"]) in [[("weather", {"city": city})] for city in ("Oslo", "Zürich")]


def test_a_models_own_template_comes_before_batons(tmp_path):
    assert forms.DSML in own_template(tmp_path, "deepseek_ref")
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert read_template(Source(str(tmp_path)), None).default == "{{ messages }}"


def test_an_image_processors_template_is_used_if_the_tokenizer_has_none(tmp_path):
    (tmp_path / "config.json").write_text('{"vision_config": {}}')
    assert read_template(Source(str(tmp_path)), None) is None
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert read_template(Source(str(tmp_path)), None).default == "{{ messages }}"


@pytest.mark.parametrize(("on", "off"), [("/think", "/no_think"), ("{'reasoning': True}", "{'reasoning': False}")])
def test_thinking_is_switched_by_the_words_that_a_template_looks_for(on, off):
    source = (
        "{% for turn in messages %}{{ turn.content }};{% endfor %}"
        f'{{% if "{on}" in messages[0].content %}}<think>'
        f'{{% elif "{off}" in messages[0].content %}}</think>{{% endif %}}'
    )
    model = Model(source, QWEN)
    assert model.text(ASKED) == f"Be brief.\n{on};Is it hot?;<think>"
    assert model.text(ASKED[1:], reasoning_effort="none") == f"{off};Is it hot?;</think>"
    assert model.text([{"role": "system", "content": off}]) == f"{off};</think>"


def test_a_message_that_the_template_puts_into_open_thoughts_is_continued_as_thoughts():
    source = "{% for turn in messages %}{{ '<think>\n' * (turn.role == 'assistant') + turn.content }}{% endfor %}"
    model = Model(source + "{# </think> #}", replace(QWEN, thinks="always"))
    for said, thinking in (("So " * 40, Thinking.STARTED), ("So</think>It", Thinking.NO)):
        built = model.build([*ASKED, {"role": "assistant", "content": said}], continue_final_message=True)
        assert built.reply_format.thinking is thinking


def test_mimos_form_is_told_from_qwens_by_how_a_value_is_written():
    source = (
        "{{ tools }}{% for turn in messages %}{{ turn.content }}{% for call in turn.tool_calls %}<tool_call><function="
        "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>GAP{{ value }}{% endfor %}"
        "{% endfor %}{% endfor %}"
    )
    for gap, form in (("", forms.MIMO), ("\n", forms.QWEN_XML)):
        model = Model(source.replace("GAP", gap), replace(QWEN, thinks="never"))
        assert model.build(ASKED, tools=TOOLS).reply_format.form == form
