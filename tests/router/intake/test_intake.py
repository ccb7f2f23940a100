"""What the launcher reads for the routers: chat templates, sampling defaults and profiles."""

import asyncio
import json
import pickle
import shutil
from dataclasses import replace

import pytest
import transformers

from baton import InvalidRequestError, SamplingParams, StartupError
from baton.chat import Chat
from baton.config import EngineConfig, IntakeConfig
from baton.errors import NotFoundError
from baton.requests.replies import forms
from baton.router.chat.template import ChatTemplate
from baton.router.intake.intake import Intake, IntakeSetup
from baton.transport.members import AdapterTemplate
from tests.support.models import VOCAB_SIZE

MESSAGES = [{"role": "user", "content": "<é> & 'b'"}, {"role": "assistant", "content": " c "}]
TRAINING = {"temperature": 1.0, "top_p": 1.0, "top_k": None, "stop_token_ids": None}


def read(model, **options):
    return pickle.loads(pickle.dumps(IntakeSetup.read(IntakeConfig(**options), model)))


def test_a_template_renders_as_in_transformers(tiny_folder):
    source = """{% set ns = namespace(count=0) %}
    {% for turn in messages[::-1] if turn.content %}
        {% set ns.count = ns.count + 2 * loop.length %}
        {% generation %}{{ dict(turn, last=loop.last) | tojson(indent=1) }}{{ eos_token }}{% endgeneration %}
        {% if loop.index > 5 %}{% break %}{% endif %}
    {% endfor %}
    {{ ns.count }}{{ '-' * 3 }}{{ range(2) | list }}{{ strftime_now('%%') }}
    """
    expected = transformers.AutoTokenizer.from_pretrained(tiny_folder).apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False
    )
    assert ChatTemplate(source, {"eos_token": "</s>"}).render({"messages": MESSAGES}) == expected


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute"),
        ("{{ namespace(__html__=range) }}", "may not have"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% for a in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "characters"),
        ("{{ 'a' * 99999999999 }}", "too large"),
        ("{{ 9 ** 999999 }}", "too large"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_template_is_confined(source, complaint):
    messages = json.loads(json.dumps(MESSAGES))
    with pytest.raises(InvalidRequestError, match=complaint):
        ChatTemplate(source + "{{ messages }}", {}).render({"messages": messages})
    assert messages == MESSAGES


def test_templates_are_found_where_transformers_keeps_them(tiny, tmp_path):
    model = replace(tiny, name=str(tmp_path))
    listed = [{"name": name, "template": name + "{{ messages }}"} for name in ("tool_use", "default")]
    config = {"chat_template": listed, "bos_token": {"content": "<s>"}, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    found = read(model).template
    assert (found.default[:7], found.tool_use[:8], found.special_tokens) == (
        "default",
        "tool_use",
        {"bos_token": "<s>"},
    )
    (tmp_path / "chat_template.jinja").write_text("file{{ messages }}")
    assert read(model).template.default == "file{{ messages }}"
    (tmp_path / "mine").write_bytes("\ufeffé\r\n{{ messages }}\r\n".encode())
    assert read(model, chat_template=str(tmp_path / "mine")).template.default == "é\n{{ messages }}\n"


@pytest.mark.parametrize(
    ("option", "content", "complaint"),
    [
        ("chat_template", b"\n{% for %}", "line 2 of the chat template"),
        ("chat_template", b"{{ messages | wat }}", "wat"),
        ("chat_template", b"hello", "never reads"),
        ("chat_template", "{{ messages }}".encode("utf-16"), "not UTF-8"),
        ("chat_template", None, "cannot read"),
        ("generation_config", None, "none, auto"),
        ("generation_config", b"{", "not JSON"),
        ("generation_config", b"[]", "an object"),
        ("generation_config", b'{"top_p": 2}', "top_p"),
    ],
)
def test_a_bad_file_stops_the_start(tiny, tmp_path, option, content, complaint):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(StartupError, match=complaint):
        read(tiny, **{option: str(tmp_path / "file")})


def defaults_of(setup):
    return lambda params: params.with_defaults(setup.sampling.values)


def test_a_generation_config_fills_in_only_what_a_request_left_open(tiny, tmp_path):
    folder = shutil.copytree(tiny.name, tmp_path / "model")
    content = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 9, "num_beams": 4, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(content))
    model = replace(tiny, name=str(folder))
    setup = read(model, generation_config="auto")
    assert setup == read(model, generation_config=str(folder))
    apply = defaults_of(setup)
    assert apply(SamplingParams(top_k=None)) == SamplingParams(temperature=0.6, top_k=20, max_tokens=9)
    assert apply(replace(SamplingParams(temperature=1), top_k=0, max_tokens=50)) == SamplingParams(max_tokens=50)
    assert apply(SamplingParams(use_beam_search=True)) == SamplingParams(use_beam_search=True, max_tokens=9)
    assert setup.describe()[:2] == [
        "  sampling defaults  temperature 0.6, top_k 20, top_p 1.0, min_p 0.0, repetition_penalty 1.0, max_tokens 9",
        "  not taken from the generation config: num_beams",
    ]
    assert defaults_of(read(model, generation_config="none"))(SamplingParams()) == SamplingParams()


def with_generation_config(model, folder, content):
    (folder / "generation_config.json").write_text(json.dumps(content))
    return replace(model, name=str(folder))


def test_the_models_generation_config_gives_the_defaults_apart_from_a_length(tiny, tmp_path):
    content = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 9}
    model = with_generation_config(tiny, tmp_path, content)
    apply = defaults_of(read(model))
    assert apply(SamplingParams()) == SamplingParams(temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1)
    assert apply(SamplingParams(temperature=1, top_k=0, top_p=1, repetition_penalty=1)) == SamplingParams()
    assert apply(SamplingParams(use_beam_search=True)) == SamplingParams(use_beam_search=True, repetition_penalty=1.1)
    assert read(model, sampling_profiles={"a": TRAINING}).sampling.apply(SamplingParams()) == SamplingParams()
    greedy = defaults_of(read(with_generation_config(tiny, tmp_path, {"do_sample": False, "temperature": 0.6})))
    assert greedy(SamplingParams()).greedy and not greedy(SamplingParams(temperature=0.5)).greedy


def test_odd_values_in_the_models_generation_config_are_named_and_stop_no_start(tiny, tmp_path):
    content = {"temperature": 0.6, "top_k": None, "top_p": 2, "repetition_penalty": 0, "do_sample": "true"}
    setup = read(with_generation_config(tiny, tmp_path, content | {"max_new_tokens": -1}))
    assert defaults_of(setup)(SamplingParams()) == SamplingParams(temperature=0.6)
    named = [line.split(": ")[1].split()[0] for line in setup.describe() if "not taken" in line]
    assert named == ["top_p", "repetition_penalty", "do_sample"]
    assert defaults_of(read(with_generation_config(tiny, tmp_path, [])))(SamplingParams()) == SamplingParams()


def intake_of(model, folder, source="{{ messages[0].content }}", engine=None, **options):
    (folder / "template").write_text(source)
    config = IntakeConfig(chat_template=folder / "template", **options)
    return Intake(IntakeSetup.read(config, model, engine or EngineConfig()), model, 1000)


def prompt_of(intake, model=None, **fields):
    chat = Chat.parse({"messages": MESSAGES[:1], **fields})
    token_ids = asyncio.run(intake.tokenize(chat, None, 0, model))
    assert asyncio.run(intake.build_chat(chat, SamplingParams(), False, 0, model)).request.prompt_ids == token_ids
    return intake.tokenizer.decode(token_ids)


def test_a_model_answers_to_each_of_its_names(tiny, tmp_path):
    intake = intake_of(tiny, tmp_path, served_model_name=["a", "b", "a"])
    assert (intake.info.model, intake.names, intake.check_model("b")) == ("a", ("a", "b"), None)
    with pytest.raises(NotFoundError):
        intake.check_model(tiny.name)
    assert IntakeConfig(served_model_name="one").served_model_name == ("one",)
    for names in ("", ["a", ""], 7):
        with pytest.raises(StartupError, match="--served-model-name"):
            IntakeConfig(served_model_name=names)


def test_default_template_kwargs_give_way_to_all_that_a_request_says(tiny, tmp_path):
    source = "{{ messages | length }} {{ thinking }} {{ tone }}"
    defaults = {"enable_thinking": False, "tone": "dry", "unread": 1}
    intake = intake_of(tiny, tmp_path, source, default_chat_template_kwargs=defaults)
    assert prompt_of(intake) == "1 False dry"
    assert prompt_of(intake, chat_template_kwargs={"enable_thinking": True, "tone": "warm"}) == "1 True warm"
    assert prompt_of(intake, reasoning_effort="high") == prompt_of(intake, thinking_token_budget=9) == "1 True dry"
    setup = read(tiny, chat_template=tmp_path / "template", default_chat_template_kwargs=defaults)
    assert "kwargs has unread, which" in setup.describe()[-1]
    for wrong in ({"messages": []}, "[1]", {"a": float("nan")}):
        with pytest.raises(StartupError, match="--default-chat-template-kwargs"):
            read(tiny, default_chat_template_kwargs=wrong)


def test_an_adapters_own_template_makes_its_prompts_and_decides_its_form_of_calls(tiny, tmp_path):
    intake = intake_of(tiny, tmp_path, "base {{ messages | length }}", default_chat_template_kwargs={"tone": "dry"})
    own = "{{ eos_token }}{{ tone }} {{ messages | length }}{{ tools or '' }}{# [TOOL_CALLS] #}"
    intake.set_adapters(
        ["own", "plain", "broken"], {"own": AdapterTemplate(own), "broken": AdapterTemplate("{% for %}")}
    )
    assert [prompt_of(intake, name) for name in (None, "plain", "own")] == ["base 1", "base 1", "</s>dry 1"]
    chat = Chat.parse({"messages": MESSAGES[:1], "tools": [{"function": {"name": "f"}}]})
    built = [asyncio.run(intake.build_chat(chat, SamplingParams(), False, 0, name)) for name in ("plain", "own")]
    assert [each.reply_format.form for each in built] == [forms.QWEN, forms.MISTRAL]
    with pytest.raises(InvalidRequestError, match="adapter's chat template cannot be used: line 1"):
        prompt_of(intake, "broken")
    intake.set_adapters(["own"], {"own": AdapterTemplate("new {{ messages | length }}")})
    assert prompt_of(intake, "own") == "new 1"


def test_a_chat_with_an_adapter_also_ends_on_the_adapters_own_end_token(tiny):
    intake = Intake(read(tiny), tiny, 1000)
    intake.set_adapters(["own"], {"own": AdapterTemplate("{{ messages | length }}{{ eos_token }}", eos_token="<s>")})
    chat = Chat.parse({"messages": MESSAGES[:1]})
    (end_id,) = intake.tokenizer.encode("<s>", add_special_tokens=False)
    assert prompt_of(intake, "own") == "1<s>"
    for settings, stops in [({"stop_token_ids": [7]}, [7, end_id]), ({"ignore_eos": True}, [])]:
        built = asyncio.run(intake.build_chat(chat, SamplingParams(**settings), False, 0, "own"))
        assert list(built.request.params.stop_token_ids) == stops


def test_an_adapter_can_chat_where_the_model_cannot(tiny):
    intake = Intake(read(tiny), tiny, 1000)
    intake.set_adapters(["own"], {"own": AdapterTemplate("{{ messages | length }}{{ eos_token }}")})
    assert (intake.can_chat(None), intake.can_chat("own"), prompt_of(intake, "own")) == (False, True, "1</s>")


def test_the_settings_digest_changes_with_each_setting_that_decides_a_reply(tiny, tmp_path):
    def digest(**options):
        return intake_of(tiny, tmp_path, **options).info.settings_digest

    with_generation_config(tiny, tmp_path, {"top_k": 20})
    adapted = intake_of(tiny, tmp_path)
    adapted.set_adapters(["own"], {"own": AdapterTemplate("{{ messages }}")})
    others = [
        digest(source="{{ messages }}"),
        digest(default_chat_template_kwargs={"tone": "dry"}),
        digest(generation_config=str(tmp_path)),
        digest(sampling_profiles={"a": TRAINING}),
        digest(engine=EngineConfig(kv_dtype="float32")),
    ]
    assert len({digest(), *others}) == 1 + len(others)
    assert digest() == digest(engine=EngineConfig(kv_blocks=7, threads=1)) == adapted.info.settings_digest


@pytest.mark.parametrize(
    ("profiles", "complaint"),
    [
        *(({"a": {key: TRAINING[key] for key in TRAINING.keys() - {left}}}, f"a lacks {left}") for left in TRAINING),
        ({"a": TRAINING | {"temperature": None}}, "a.temperature"),
        ({"a": TRAINING | {"top_p": "0.9"}}, "a.top_p"),
        ({"a": TRAINING | {"stop_token_ids": [VOCAB_SIZE]}}, "vocabulary"),
        ({"a": TRAINING | {"min_p": None}}, "min_p"),
        ({"a": None}, "sampling_profiles.a"),
        (TRAINING, "sampling_profiles.temperature must be an object"),
        ({}, "one or more"),
    ],
)
def test_a_bad_profile_stops_the_start(tiny, profiles, complaint):
    with pytest.raises(StartupError, match=complaint):
        read(tiny, sampling_profiles=profiles)
