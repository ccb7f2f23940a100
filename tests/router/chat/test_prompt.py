"""Prompts on templates with the habits of real ones. `make acceptance` adds the real ones that TRL ships."""

import json
import random
from contextlib import suppress

import pytest
import transformers

from baton import InvalidRequestError, SamplingParams
from baton.chat import Chat
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.router.chat.prompt import ChatBuilder
from baton.router.chat.template import ChatTemplate, TemplateSource
from tests.support.chats import HELLO, TEMPLATES, TOOLS
from tests.support.models import byte_level_tokenizer
from tests.support.packages import overlay

LIBRARY = byte_level_tokenizer()
TOKENIZER = Tokenizer(LIBRARY.to_str())
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
THEIRS = transformers.PreTrainedTokenizerFast(tokenizer_object=LIBRARY, **SPECIAL)

_TOOLS = "{{ tools | tojson }}"
_EACH = "{% for turn in messages %}[{{ turn.role }}]"
_NULL_CONTENT = (
    _EACH + "{% if turn.content is none %}{% for call in turn.tool_calls %}"
    "{{ call.function.name + ' ' + call.function.arguments }}{% endfor %}{% else %}{{ turn.content }}{% endif %}"
    "{% endfor %}"
)
HABITS = {
    "no tools, and calls only beside null content": _NULL_CONTENT,
    "tools, but no calls": _TOOLS + _EACH + "{{ turn.content }}{% endfor %}",
    "arguments as text": _TOOLS + _NULL_CONTENT,
    "one call a turn": _TOOLS + _EACH + "{% if turn.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}"
    "{{ turn.content }}{{ turn.tool_calls | default('') | tojson }}{% endfor %}",
    "alternating, and no system": _EACH + "{% if turn.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('alternate') }}{% endif %}{{ turn.content | trim }}<eot>{% endfor %}",
}
DESCRIBED = [{"type": "function", "function": {"name": "clock", "description": "d"} | TOOLS[1]["function"]}]
CITIES = ["Oslo", "Bern"]
CALLS = [
    {"id": f"call{city}0", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
    for city in CITIES
]
RESULTS = [{"role": "tool", "tool_call_id": f"call{city}0", "content": f"rain-{city[::-1]}"} for city in CITIES]


def builder(source):
    return ChatBuilder(TemplateSource(source, None, SPECIAL), ModelInfo("", 333, 10**6, frozenset([1])), TOKENIZER)


def prompt(source, **fields):
    return TOKENIZER.decode(builder(source).prompt_ids(Chat.parse(fields), False, must_fit=True))


def check_against_transformers(source):
    """Returns how many conversations both took."""
    rng = random.Random(0)
    ours = builder(source)
    takes_tools = "tools" in ChatTemplate(source, {}).variables
    num_compared = 0
    for _ in range(60):
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 2)
        continues = rng.random() < 0.7
        words = ["a", "the fox", " ", "\n", "é", '{"v": ', "\t"]
        messages = [{"role": role, "content": "".join(rng.choices(words, k=rng.randint(0, 3)))} for role in roles]
        messages = messages[: len(messages) - rng.randrange(2)]
        if rng.random() < 0.2 and messages[-1]["role"] == "assistant":
            messages[-1] |= rng.choice([{"reasoning_content": "hm"}, {"content": "<think>\nhm\n</think>\n\nso "}])
        options = {"continue_final_message": continues, "add_generation_prompt": not continues and rng.random() < 0.7}
        if takes_tools and rng.random() < 0.3:
            options["tools"] = DESCRIBED
        variables = (
            {"enable_thinking": rng.random() < 0.5} if "enable_thinking" in source and rng.random() < 0.5 else {}
        )
        expected = None
        with suppress(Exception):  # a template may refuse a conversation in any way
            expected = THEIRS.apply_chat_template(
                messages, chat_template=source, tokenize=False, **options, **variables
            )
        if expected is not None:
            chat = Chat.parse({"messages": messages, "chat_template_kwargs": variables} | options)
            assert TOKENIZER.decode(ours.prompt_ids(chat, False, must_fit=True)) == expected, (messages, options)
            num_compared += 1
    return num_compared


def check_calls_come_back(source, content=None):
    messages = [*HELLO, {"role": "assistant", "content": content, "tool_calls": CALLS}, *RESULTS[::-1]]
    text = prompt(source, messages=messages, tools=DESCRIBED)
    assert [text.count(city) > 0 and f"rain-{city[::-1]}" in text for city in CITIES] == [True, True], text
    return text


@pytest.mark.parametrize("source", [*TEMPLATES.values(), HABITS["alternating, and no system"]], ids=len)
def test_a_prompt_is_the_one_that_transformers_makes_for_any_messages_and_options(source):
    assert check_against_transformers(source) > 10


@pytest.mark.parametrize("content", [None, "Let me look."])
@pytest.mark.parametrize("habit", HABITS)
def test_calls_and_results_that_are_sent_back_reach_the_prompt(habit, content):
    assert (content or "") in check_calls_come_back(HABITS[habit], content)


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_own_result():
    text = check_calls_come_back(HABITS["one call a turn"])
    places = [text.index(each) for each in ("Oslo", "rain-olsO", "Bern", "rain-nreB")]
    assert places == sorted(places)


def test_a_level_of_effort_turns_thinking_on():
    optional = _EACH + "{% endfor %}{% if SWITCH %}<think>{% else %}</think>{% endif %}"
    for switch in ("enable_thinking", "thinking"):
        source = optional.replace("SWITCH", switch)
        assert prompt(source, messages=HELLO, reasoning_effort="medium").endswith("<think>")
        assert prompt(source, messages=HELLO, reasoning_effort="none").endswith("</think>")
    always = optional.replace("SWITCH", "true")
    for hint in ({"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": True}}):
        assert prompt(always, messages=HELLO, **hint) == prompt(always, messages=HELLO)
    with pytest.raises(InvalidRequestError, match="always thinks"):
        prompt(always, messages=HELLO, reasoning_effort="none")


@pytest.mark.parametrize(
    ("said", "thinking", "begun"),
    [
        ("<think>\nhm", "STARTED", ""),
        ('<think>hm</think>\n\n{"v": ', "NO", '{"v": '),
        ("```json\n[1", "NO", "[1"),
        (' {"v": ', "NO", '{"v": '),
        ('Sure: {"v": {}, "', "NO", '{"v": {}, "'),
        ("[Answer] ", "NO", ""),
        ('Like {"v": 1}:', "NO", 'Like {"v": 1}:'),
    ],
)
def test_a_final_message_leaves_the_model_where_it_ends(said, thinking, begun):
    chat = Chat.parse({"messages": [*HELLO, {"role": "assistant", "content": said}], "continue_final_message": True})
    source = _EACH + "{{ turn.content }}{% endfor %}{# </think> #}"
    built = builder(source).build(chat, SamplingParams(guided_decoding={"json": {}}), streaming=False)
    assert (built.reply_format.thinking.name, built.request.begun) == (thinking, begun)


@pytest.mark.acceptance
def test_the_templates_of_real_families(tmp_path):
    overlay(tmp_path, "--no-deps", "trl")
    families = ("llama", "qwen2_5", "qwen3.", "deepseek", "gemma.", "gemma3", "phi", "glm4")
    files = [each for each in tmp_path.glob("trl/chat_templates/*.jinja") if each.name.startswith(families)]
    assert len(files) >= 8
    for file in files:
        print(file.name, check_against_transformers(source := file.read_text()))
        check_calls_come_back(source)
