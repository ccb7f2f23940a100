"""What the launcher reads for the routers: chat templates, sampling defaults and profiles."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import transformers

from baton import InvalidRequestError, SamplingParams, StartupError
from baton.config import IntakeConfig
from baton.router.chat.template import ChatTemplate
from baton.router.intake.intake import IntakeSetup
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


def test_a_generation_config_fills_in_only_what_a_request_left_open(tiny, tmp_path):
    folder = shutil.copytree(tiny.name, tmp_path / "model")
    content = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 9, "num_beams": 4, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(content))
    model = replace(tiny, name=str(folder))
    setup = read(model, generation_config="auto")
    assert setup == read(model, generation_config=str(folder))
    apply = setup.sampling.apply
    assert apply(SamplingParams(top_k=None)) == SamplingParams(temperature=0.6, top_k=20, max_tokens=9)
    assert apply(replace(SamplingParams(temperature=1), top_k=0, max_tokens=50)) == SamplingParams(max_tokens=50)
    assert apply(SamplingParams(use_beam_search=True)) == SamplingParams(use_beam_search=True, max_tokens=9)
    assert setup.describe()[:2] == [
        "  sampling defaults  temperature 0.6, top_k 20, top_p 1.0, min_p 0.0, repetition_penalty 1.0, max_tokens 9",
        "  not taken from the generation config: num_beams",
    ]
    assert read(model).sampling.apply(SamplingParams()) == SamplingParams()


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
