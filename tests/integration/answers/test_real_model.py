"""SmolLM2 through Ray actors, against transformers."""

import inspect
import json
import math
import textwrap
from pydoc_data.topics import topics

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from baton import SamplingParams
from baton.engine.cpu.kernels.base.dots import HAS_INT8
from baton.models.hub import describe
from tests.support.clusters import in_process, served
from tests.support.models import REAL_MODEL, load_reference
from tests.support.quantized import FORMATS, quantize
from tests.support.workloads import bits, generate_together
from tests.support.writers import written_by

CODE = inspect.getsource(textwrap)  # a long text that every Python has
QUICK_PROMPTS = ["The capital of France is", "我喜欢在周末和朋友一起", "Party time! 🎉🎂🎈 Let's"]
MORE_PROMPTS = [
    "Hello",
    "\n",
    "def fibonacci(n):\n    ",
    "SELECT name, COUNT(*) FROM orders WHERE",
    '{"name": "Ada", "languages": [',
    "#include <stdio.h>\nint main(void) {",
    "17 + 25 =",
    "Der schnelle braune Fuchs springt über",
    "Привет! Как дела?",
    "今天天气很好，我们去公园",
    "👩‍👩‍👧‍👦 🇯🇵 🙂🙂🙂",
    "   leading spaces\tand\ttabs",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "Once upon a time, " * 30,
    193,  # this many tokens of CODE
    1024,
    2000,
]


def chat(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def real():
    precise = "--kv-dtype", "float32", "--compute-dtype", "float32"
    with served(REAL_MODEL, *precise, "--kv-blocks", 1024, "--max-local-prefill-length", 0) as cluster:
        yield cluster
        cluster.assert_idle()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(describe(REAL_MODEL).weight_files[0].rpartition("/")[0])


@pytest.fixture(scope="module")
def reference(tokenizer):
    return load_reference(tokenizer.name_or_path)


@pytest.mark.parametrize(
    "prompt",
    QUICK_PROMPTS + [pytest.param(prompt, marks=pytest.mark.acceptance) for prompt in MORE_PROMPTS],
    ids=lambda prompt: ascii(prompt)[:30],
)
def test_greedy_tokens_and_logits_equal_transformers(real, tokenizer, reference, prompt):
    prompt_ids = tokenizer(CODE).input_ids[:prompt] if isinstance(prompt, int) else tokenizer(prompt).input_ids
    options = {"max_new_tokens": 24, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected = reference.generate(torch.tensor([prompt_ids]), attention_mask=torch.ones(1, len(prompt_ids)), **options)
    with real.counting("generation") as grew:
        sent = prompt_ids if isinstance(prompt, int) else prompt
        (output,) = real.client.generate(sent, max_tokens=24, temperature=0, return_generation_logits=True).outputs
    assert output.token_ids == expected.sequences[0, len(prompt_ids) :].tolist()
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    np.testing.assert_allclose(output.generation_logits, torch.cat(expected.logits), atol=1e-3, rtol=0)
    assert (grew["kv_bytes_received"] > 0, grew["prompt_tokens_computed"]) == (len(output.token_ids) > 1, 0)


def test_an_emoji_that_starts_at_the_first_token_streams_whole(real):
    news = real.client.stream("Smile:", guided_decoding={"choice": ["🦩!"]})
    assert next(output.text for part in news for output in part.outputs if output.text).startswith("🦩")


def test_a_stop_string_that_ends_inside_a_token_is_never_sent(real):
    news = real.client.stream("The capital of France is", temperature=0, stop="ris. Pa", max_tokens=9)
    assert "".join(output.text for part in news for output in part.outputs) == " Pa"


@pytest.mark.acceptance
def test_beams_equal_transformers(real, tokenizer, reference):
    prompt_ids = tokenizer(chat("Name a fruit.")).input_ids
    options = {"num_beams": 4, "num_return_sequences": 4, "return_dict_in_generate": True, "output_scores": True}
    expected = reference.generate(torch.tensor([prompt_ids]), max_new_tokens=20, **options)
    beams = real.client.generate(prompt_ids, use_beam_search=True, n=4, max_tokens=20).outputs
    texts = tokenizer.batch_decode(expected.sequences[:, len(prompt_ids) :], skip_special_tokens=True)
    assert [beam.text for beam in beams] == texts
    assert [beam.score for beam in beams] == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
SCHEMAS = {
    "a person": record(name=STRING, age=INTEGER | {"minimum": 0, "maximum": 120}),
    "a review's sentiment": record(sentiment={"enum": ["positive", "neutral", "negative"]}, sure={"type": "boolean"}),
    "three colours": {"type": "array", "items": STRING, "minItems": 3, "maxItems": 3},
    "a place": record(city=STRING, position=record(lat={"type": "number"}, lon={"type": "number"})),
    "a meeting": record(title=STRING | {"maxLength": 30}, day=STRING | {"format": "date"}),
    "a product": record(code=STRING | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}, price={"type": "number", "minimum": 0}),
    "a pet": record(kind={"const": "pet"}, nickname={"type": ["string", "null"]}),
    "an order": record(items={"type": "array", "items": record(name=STRING, count=INTEGER), "maxItems": 3}),
    "a result": {"anyOf": [record(value=INTEGER), record(error=STRING)]},
    "a line": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=INTEGER, y=INTEGER)}},
}


@pytest.mark.acceptance
def test_sampled_json_finishes_and_validates(real):
    finished = 0
    for subject, schema in SCHEMAS.items():
        wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        reply = real.complete(
            chat(f"Describe {subject} in JSON."), response_format=wanted, n=20, seed=0, max_tokens=200
        )
        for choice in reply["choices"]:
            if choice["finish_reason"] == "stop":
                jsonschema.validate(json.loads(choice["text"]), schema, format_checker=jsonschema.FormatChecker())
                finished += 1
    print(f"{finished} of 200 finished")
    assert finished >= 180


@pytest.mark.acceptance
def test_a_draft_model_changes_no_answer():
    target = "HuggingFaceTB/SmolLM2-360M-Instruct"
    requests = [
        (chat("List the planets."), SamplingParams(max_tokens=48, temperature=temperature, seed=0, logprobs=0))
        for temperature in (0, 0.7)
    ]
    with in_process(describe(target), context=0, kv_blocks=64, threads=2) as plain:
        expected = [bits(plain.client.generate(*request)) for request in requests]
    drafts = "--speculation", "draft", "--draft-model", REAL_MODEL, "--no-adaptive-drafts"  # or the clock would decide
    with served(target, *drafts, "--kv-blocks", 64) as cluster:
        assert [bits(output) for output in generate_together(cluster.client, requests)] == expected
        assert cluster.total("drafts_accepted") > 20


def long_prompts(tokenizer):
    return [tokenizer(text).input_ids[:2000] for text in [CODE, *topics.values()][:8]]


def perplexity(tokenizer, name, **settings):
    prompts = long_prompts(tokenizer)
    with in_process(describe(name), context=0, kv_blocks=160, threads=2, **settings) as cluster:
        replies = [cluster.client.generate(prompt, max_tokens=1, prompt_logprobs=0) for prompt in prompts]
    return math.exp(-np.mean([logprob for reply in replies for logprob in reply.prompt_logprobs]))


@pytest.mark.acceptance
def test_narrow_arithmetic_keeps_perplexity_within_one_percent(tokenizer):
    expected = perplexity(tokenizer, REAL_MODEL, compute_dtype="float32")
    for settings in [{"quantization": "int8"}, {"compute_dtype": "bfloat16"}]:
        ours = perplexity(tokenizer, REAL_MODEL, **settings)
        print(f"perplexity {ours:.4f} with {settings}, and {expected:.4f} without")
        assert ours != expected == pytest.approx(ours, rel=0.01)


@pytest.mark.acceptance
@pytest.mark.skipif(not HAS_INT8, reason="needs AVX2")
@pytest.mark.parametrize("form", ["int4", "awq"])
def test_inputs_in_int8_cost_four_bit_weights_at_most_three_thousandths_of_their_perplexity(tokenizer, tmp_path, form):
    quantize(tokenizer.name_or_path, tmp_path / form, FORMATS[form])
    ours, expected = (perplexity(tokenizer, str(tmp_path / form), compute_dtype=each) for each in ("auto", "float32"))
    print(f"perplexity of {form}: {ours:.4f} with inputs in int8, and {expected:.4f} in float32")
    assert ours != expected and ours < 1.003 * expected


@pytest.mark.acceptance
@pytest.mark.skipif(not HAS_INT8, reason="needs AVX2")
def test_modelopts_nvfp4_has_the_perplexity_of_the_weights_that_the_library_dequantizes(tokenizer, tmp_path_factory):
    folder, twin = written_by("modelopt:W4A16_NVFP4", tokenizer.name_or_path, tmp_path_factory)
    reference = load_reference(twin)
    prompts = [torch.tensor([prompt]) for prompt in long_prompts(tokenizer)]
    counts = [prompt.numel() - 1 for prompt in prompts]
    with torch.no_grad():
        losses = [reference(prompt, labels=prompt).loss.item() for prompt in prompts]
    expected = math.exp(np.average(losses, weights=counts))
    in_int8, in_floats = (perplexity(tokenizer, folder, compute_dtype=each) for each in ("auto", "float32"))
    unquantized = perplexity(tokenizer, REAL_MODEL, compute_dtype="float32")
    print(f"perplexity of {sum(counts)} tokens: {unquantized:.4f} unquantized, and {expected:.4f} in transformers")
    print(f"perplexity of NVFP4: {in_int8:.4f} with inputs in int8, and {in_floats:.4f} in float32")
    assert unquantized < in_floats == pytest.approx(expected, rel=1e-3)
    assert in_int8 != in_floats == pytest.approx(in_int8, rel=3e-3)
