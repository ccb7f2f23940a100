"""Where images stand in a prompt. `make acceptance` adds the real templates that TRL ships."""

import itertools
import re

import pytest
import transformers

from baton import InvalidRequestError, SamplingParams
from baton.chat import Image
from baton.images.messages import Layout, Tile
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.router.chat.prompt import ChatBuilder
from baton.router.chat.template import ChatTemplate, TemplateSource
from baton.router.images.families import FAMILIES
from tests.support.image_chats import chat_of, said
from tests.support.models import byte_level_tokenizer
from tests.support.packages import overlay

QWEN = FAMILIES["Qwen2VLImageProcessorPil"]
SMOLVLM = FAMILIES["Idefics3ImageProcessorPil"]
GEMMA3 = FAMILIES["Gemma3ImageProcessorPil"]
GEMMA4 = FAMILIES["Gemma4ImageProcessorPil"]

_PARTS = (
    "{% for part in message.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}"
)
_STRING = "{% if message.content is string %}{{ message.content }}{% else %}"
_BODIES = {
    "takes both": _STRING + _PARTS + "{% endif %}",
    "takes only lists": _PARTS,
    "takes only strings": "{{ message.content }}",
    "drops all but a user's": _STRING + "{% if message.role == 'user' %}" + _PARTS + "{% endif %}{% endif %}",
    "refuses lists": "{{ message.content + '' }}",
}
OWN = {
    name: "{% for message in messages %}<s>{{ message.role }}\n" + body + "</s>{% endfor %}<s>assistant\n"
    for name, body in _BODIES.items()
}
REAL = {
    **dict.fromkeys(["smolvlm", "smolvlm_v2", "idefics3"], SMOLVLM),
    **dict.fromkeys(["qwen3_vl", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"], QWEN),
    "gemma3": GEMMA3,
    **dict.fromkeys(["gemma4", "gemma4_v5", "gemma4_v9", "gemma4_v10"], GEMMA4),
}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look", "parameters": {"type": "object"}}}]
ANSWER = {"role": "assistant", "content": "I see."}
# Image number n has n + 2 tokens, so that a prompt shows which stands where.
IMAGES = [Image(b"", str(number)) for number in range(8)]


class Model:
    """A template, and a tokenizer in which the family's tokens are added but not special."""

    def __init__(self, source, family):
        self.source = source
        self.family = family
        self.library = byte_level_tokenizer()
        self.library.add_tokens([family.image_token, *family.markers])
        self.tokenizer = Tokenizer(self.library.to_str())
        self.token_id = self.tokenizer.added_ids[family.image_token]
        self.names = {"bos_token": "<s>", "eos_token": "</s>"}
        info = ModelInfo("", self.library.get_vocab_size(), 10**6, frozenset([self.library.token_to_id("</s>")]))
        self.builder = ChatBuilder(TemplateSource(source, None, self.names), info, self.tokenizer, family)

    def request(self, *messages, params=None, **fields):
        chat = chat_of(*messages, **fields)
        layouts = [Layout((Tile(1, int(image.name) + 2, image.name.encode()),)) for image in chat.images]
        return self.builder.build(chat, params or SamplingParams(), False, layouts).request

    def text(self, request):
        """Return the prompt with each image's number in brackets, and check that its spans cover its image tokens."""
        token_ids = request.prompt_ids
        covered = [at for span in request.image_spans for at in range(span.start, span.stop)]
        assert covered == [at for at, each in enumerate(token_ids) if each == self.token_id]
        assert all(span.num_tokens == int(span.digest) + 2 for span in request.image_spans)
        runs = itertools.groupby(token_ids, self.token_id.__eq__)
        return "".join(
            f"[{len(list(run)) - 2}]" if is_image else self.tokenizer.decode(list(run)) for is_image, run in runs
        )


@pytest.fixture(scope="module")
def real_templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    overlay(folder, "--no-deps", "--no-compile", "trl")
    return {file.stem: file.read_text() for file in folder.glob("trl/chat_templates/*.jinja")}


@pytest.fixture(scope="module", params=[*OWN, *(pytest.param(name, marks=pytest.mark.acceptance) for name in REAL)])
def model(request):
    if request.param in OWN:
        return Model(OWN[request.param], QWEN)
    return Model(request.getfixturevalue("real_templates")[request.param], REAL[request.param])


@pytest.fixture(scope="module")
def plain():
    return Model(OWN["takes both"], QWEN)


def calling(*ids):
    calls = [{"id": each, "type": "function", "function": {"name": "look", "arguments": "{}"}} for each in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def test_a_users_images_render_as_transformers_renders_them(model):
    if "image" not in model.source:
        pytest.skip("transformers cannot show this template an image")
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=model.library, **model.names)
    for parts in [IMAGES[0], " What? "], ["This:\n", IMAGES[0], IMAGES[0], " and", IMAGES[0]], [IMAGES[0]]:
        content = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts]
        expected = theirs.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=model.source,
            tokenize=False,
            add_generation_prompt=True,
        )
        spelled = model.family.spell(Layout((Tile(1, 2, b""),))).replace(model.family.image_token, "[0]")
        assert model.text(model.request(said("user", *parts))) == expected.replace(model.family.placeholder, spelled)


def test_an_agents_history_shows_every_image_of_every_role_beside_its_text(model):
    request = model.request(
        said("system", "s0", IMAGES[0]),
        said("developer", "s1", IMAGES[1]),
        said("user", "s2", IMAGES[2]),
        said("assistant", "s3", IMAGES[3]),
        {"role": "user", "content": "go"},
        calling("call00000", "call00001"),
        said("tool", "s5", IMAGES[5], tool_call_id="call00001"),  # results are put in the order of their calls
        said("tool", "s4", IMAGES[4], tool_call_id="call00000"),
        said("system", "s6", IMAGES[6]),
        said("user", "s7", IMAGES[7]),
        tools=TOOLS,
        reasoning_effort="low",
    )
    text = model.text(request)
    assert re.findall(r"s\d|\[\d\]", text) == [each for n in range(8) for each in (f"s{n}", f"[{n}]")]
    assert "look" in text and "go" in text and "'type'" not in text
    assert all(text.count(marker) == text.count(model.family.markers[0]) >= 8 for marker in model.family.markers)


def test_a_typed_image_token_stays_text(model):
    family = model.family
    typed = " ".join([family.image_token, family.placeholder, *family.markers])
    turns = [{"role": "user", "content": typed}, {"role": "assistant", "content": typed}]
    halves = said("user", family.placeholder[:-2], IMAGES[0], family.placeholder[-2:], typed)
    for messages, num_images in ([*turns, halves], 1), ([*turns, said("user", "a")], 0):
        request = model.request(*messages)
        assert len(request.image_spans) == num_images
        assert model.text(request).count(typed) == 2 + num_images


def test_a_template_that_drops_a_turn_with_an_image_is_refused():
    forgetful = Model(OWN["takes both"].replace("in messages", "in messages[-3:]"), QWEN)
    with pytest.raises(InvalidRequestError, match="drops or repeats an image"):
        forgetful.request(said("user", IMAGES[0]), ANSWER, said("user", "a"), ANSWER, said("user", "b"))


def test_a_turn_that_carries_its_ids_keeps_the_earlier_images(model):
    asked = said("user", IMAGES[0], "a", IMAGES[1])
    first = model.request(asked)
    generated = [40, model.token_id, 41]  # a model may write the image token, which then is a plain one
    carrier = ANSWER | {"prompt_token_ids": first.prompt_ids, "generation_token_ids": generated}
    second = model.request(asked, carrier, said("user", IMAGES[2]))
    assert second.prompt_ids[: len(first.prompt_ids) + 3] == first.prompt_ids + generated
    assert second.image_spans[:2] == first.image_spans
    last = second.image_spans[2]
    assert second.prompt_ids[last.start - 1 : last.stop + 1].count(model.token_id) == last.num_tokens == 4
    later = ANSWER | {"prompt_token_ids": second.prompt_ids, "generation_token_ids": [40]}
    third = model.request(asked, carrier, said("user", IMAGES[2]), later, said("user", "b"))
    assert third.image_spans == second.image_spans


def test_ids_that_do_not_match_the_earlier_images_are_refused(plain):
    ids = plain.request(said("user", IMAGES[0], IMAGES[1])).prompt_ids
    carrier = ANSWER | {"prompt_token_ids": ids, "generation_token_ids": [40]}
    for parts in ["a"], IMAGES[:1], IMAGES[:3], [IMAGES[1], IMAGES[0]], [IMAGES[0], IMAGES[2]]:
        with pytest.raises(InvalidRequestError, match=r"messages\[1\].prompt_token_ids do not match"):
            plain.request(said("user", *parts), carrier, said("user", "b"))


def test_truncation_never_leaves_a_part_of_a_tile(plain):
    asked = said("user", IMAGES[3], "a", IMAGES[4])
    whole = plain.request(asked)
    lengths = set()
    for num_kept in range(1, len(whole.prompt_ids) + 1):
        request = plain.request(asked, params=SamplingParams(truncate_prompt_tokens=num_kept))
        plain.text(request)
        assert request.prompt_ids == whole.prompt_ids[-num_kept:][-len(request.prompt_ids) :]
        lengths.add(len(request.prompt_ids))
    assert len(lengths) == len(whole.prompt_ids) - 4 - 5  # only the cuts inside the tiles of 5 and 6 tokens have moved


def test_a_reply_continues_a_turn_that_has_an_image(plain):
    params = SamplingParams(guided_decoding={"regex": "It is .*"})
    turns = said("user", "a"), said("assistant", IMAGES[0], "It is")
    request = plain.request(*turns, params=params, continue_final_message=True)
    assert plain.text(request).endswith("[0]<|vision_end|>It is")
    assert request.begun == "It is"


@pytest.mark.acceptance
def test_a_template_that_reads_strings_still_gets_strings(real_templates):
    """TRL's other templates are those of Idefics, SmolVLM and LLaVA, which drop or refuse a string."""
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    given_parts = {name for name, source in real_templates.items() if ChatTemplate(source, names)._needs_parts}
    assert "smolvlm" in given_parts
    assert all(name.startswith(("idefics", "smolvlm", "llava")) for name in given_parts)
