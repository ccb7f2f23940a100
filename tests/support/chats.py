"""Tiny chat models. Their templates are short, and use each family's markers and form of tool calls."""

import json
from contextlib import contextmanager

import openai
import pytest
import tokenizers
import torch
import transformers

from baton.models.hub import describe
from tests.support.clusters import in_process
from tests.support.models import OTHER_END_ID, byte_level_tokenizer, save_tiny_model

_TURN_START = "{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for turn in messages %}"
TEMPLATES = {
    "plain": "{{ bos_token }}{% for turn in messages %}{{ turn.role + ': ' + turn.content }}<eot>\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
    "qwen": _TURN_START + "<s>{{ turn.role }}\n{{ turn.content.split('</think>')[-1] }}"
    "{% for call in turn.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<eot>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif force_thinking %}<think>\n{% endif %}{% endif %}",
    "llama": _TURN_START + "<|start_header_id|>{{ turn.role }}\n{{ turn.content | trim }}"
    '{% for call in turn.tool_calls %}{"name": "{{ call.function.name }}", "parameters": '
    "{{ call.function.arguments | tojson }}}{% endfor %}<eot>{% endfor %}<|start_header_id|>assistant\n",
    "mistral": _TURN_START + "{% if turn.tool_calls %}[TOOL_CALLS]{{ turn.tool_calls | tojson }}</s>"
    "{% elif turn.role == 'assistant' %} {{ turn.content }} </s>{% else %}[INST]{{ turn.content }}[/INST]{% endif %}"
    "{% if turn.tool_call_id and turn.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 letters') }}"
    "{% endif %}{% endfor %}",
}
TEMPLATES["agent"] = TEMPLATES["qwen"] + "{% if messages[-1].content.endswith('last rain') %}<done>{% endif %}"
_ADDED = dict.fromkeys(["qwen", "agent"], ("<think>", "</think>", "<tool_call>", "</tool_call>"))
_SPECIAL = {"llama": ["<|start_header_id|>", "<|python_tag|>"], "mistral": ["[TOOL_CALLS]", "[INST]", "[/INST]"]}

HELLO = [{"role": "user", "content": "the quick fox"}]


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters} | ({"strict": True} if strict else {}),
    }


TOOLS = [tool("weather", city={"enum": ["Oslo", "Zürich"]}), tool("clock")]


def save_chat_model(folder, family, /, script=(), **overrides):
    """Its tokenizer and its template both add BOS. With a `script` of distinct tokens, that is all it ever says."""
    save_tiny_model(folder, **{"max_position_embeddings": 2048} | overrides)
    library = byte_level_tokenizer()
    library.add_special_tokens(_SPECIAL.get(family, []))
    library.add_tokens([*_ADDED.get(family, ()), *(each for each in script if library.token_to_id(each) is None)])
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=library, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATES[family]
    tokenizer.save_pretrained(folder)
    if script:
        _teach(folder, [library.token_to_id(each) for each in script])
    return str(folder)


THOUGHT_TOKENS = ["<think>", "\nHm, ", "is it ", "rain?\n", "</think>"]
_CALL_PARTS = '\n{"name": "wea', 'ther", "arguments": ', '{"ci', 'ty": "Zü', "ri", 'ch"}}\n'
CALL_TOKENS = ["<tool_call>", *_CALL_PARTS, "</tool_call>"]
BEFORE_CALL = (*THOUGHT_TOKENS, "Let me ", "look.")


def save_agent_model(folder, before_call=BEFORE_CALL):
    """It asks for the weather in Zürich until a result ends in "last rain", and then says that it rains."""
    script = [*before_call, *CALL_TOKENS, "<eot>", "<done>", "It rai", "ns."]
    return save_chat_model(folder, "agent", script, hidden_size=96, vocab_size=420)


@torch.no_grad()
def _teach(folder, token_ids):
    """Each token of the script predicts the next, and any other predicts the first."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    embeddings = model.model.embed_tokens.weight
    embeddings[:, 0] = 1
    for position, token_id in enumerate([*token_ids, OTHER_END_ID]):
        model.lm_head.weight[token_id, position] = 8
        embeddings[token_id] = torch.eye(embeddings.shape[1])[position + 1]
    model.save_pretrained(folder)


@contextmanager
def chatting(folder, **settings):
    """A cluster with the real `openai` client, and transformers' tokenizer."""
    intake = {"served_model_name": "tiny"} | settings.pop("intake", {})
    with in_process(describe(folder), intake=intake, **settings) as cluster:
        options = {"base_url": f"{cluster.http.base_url}/v1", "api_key": "none", "max_retries": 0}
        with openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(trust_env=False)) as cluster.openai:
            cluster.openai_options = options
            cluster.folder = folder
            cluster.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            yield cluster


def chat_fixture(family, **settings):
    """One cluster for a module."""

    @pytest.fixture(scope="module")
    def cluster(tmp_path_factory):
        with chatting(save_chat_model(tmp_path_factory.mktemp(family), family), **settings) as running:
            yield running

    return cluster


def post_chat(cluster, messages=HELLO, **fields):
    return cluster.http.post("/v1/chat/completions", content=json.dumps({"messages": messages, **fields}))


def chat(cluster, messages=HELLO, **fields):
    response = post_chat(cluster, messages, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def events(response):
    """Either each is named after its type, or none is and the stream ends with [DONE]."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *blocks, rest = response.text.split("\n\n")
    blocks = [block for block in blocks if not block.startswith((": ping", "event: ping"))]
    is_named = response.url.path in ("/v1/responses", "/v1/messages")
    assert rest == "" and (is_named or blocks.pop() == "data: [DONE]")
    found = [json.loads(block.partition("data: ")[2], parse_constant=pytest.fail) for block in blocks]
    names = [f"event: {each['type']}\n" if is_named else "" for each in found]
    assert [block.partition("data: ")[0] for block in blocks] == names
    return found
