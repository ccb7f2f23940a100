"""Tokenizers that are published as ranked bytes give tiktoken's ids. `make acceptance` runs tiktoken itself."""

import base64
import json
import random
import shutil
from collections import Counter
from itertools import pairwise

import llguidance
import pytest
import regex

from baton.errors import StartupError
from baton.models.hub import describe
from baton.models.source import Source
from baton.models.tokenizer import Tokenizer
from baton.router.intake.model_files import read_special_tokens
from tests.support.packages import overlay

_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|[^\r\n\p{{L}}\p{{N}}]?(?:{_CAPITAL}*{_SMALL}+|{_CAPITAL}+{_SMALL}*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = [
    *("the", "Fox", "HTTPServer", "I'M", "it's", "aaa", "é", "e\u0301", "ǅ", "straße", "Привет", "مرحبا", "नमस्ते"),
    *("你好", "世界", "々", "𠀀", "かな", "한글", "。", "😀", "👩‍👩‍👧", "1", "2025", "٣", "½", ".", "->", "/", "\0"),
    *(" ", " ", "   ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\u2028", "\x85"),
]


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(WORDS, k=rng.randrange(12))) for _ in range(count)]


def joined(parts, pair):
    at = list(pairwise(parts)).index(pair)
    return [*parts[:at], b"".join(pair), *parts[at + 2 :]]


@pytest.fixture(scope="module")
def ranks():
    """Learn tokens from texts that are not cut into pieces, so that only the pattern keeps a token from being used."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    samples = [[bytes([byte]) for byte in text.encode()] for text in texts(60)]
    while len(ranks) < 500:
        ((pair, _),) = Counter(pair for sample in samples for pair in pairwise(sample)).most_common(1)
        ranks.setdefault(b"".join(pair), len(ranks))
        samples = [joined(each, pair) if pair in pairwise(each) else each for each in samples]
    return ranks | {b"unmerged": len(ranks)}


def by_hand(text, pattern, ranks):
    token_ids = []
    for piece in regex.findall(pattern, text, regex.VERSION1):
        parts = [piece.encode()] if piece.encode() in ranks else [bytes([byte]) for byte in piece.encode()]
        while pairs := [pair for pair in pairwise(parts) if b"".join(pair) in ranks]:
            parts = joined(parts, min(pairs, key=lambda pair: ranks[b"".join(pair)]))
        token_ids += map(ranks.get, parts)
    return token_ids


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A model without a tokenizer."""
    shutil.copy(f"{tiny_folder}/config.json", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 2**18}))
    return tmp_path


def save_as_kimi(folder, ranks, **settings):
    """The config names code, which would end the test if it ran."""
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    named = {0: ("[BOS]", True), 1: ("[EOS]", True), 22: ("<think>", False)}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "eos_token": "[EOS]",
        "added_tokens_decoder": {
            len(ranks) + at: {"content": content, "special": special} for at, (content, special) in named.items()
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return describe(str(folder), with_weights=False)


def test_kimis_tokenizer_is_built_from_its_ranks(folder, ranks):
    model = save_as_kimi(folder, ranks)
    ours = Tokenizer(model.tokenizer_json)
    for text in ["unmerged", *texts(400)]:
        assert ours.encode(text) == by_hand(text, KIMI_PATTERN, ranks), text
        assert b"".join(map(ours.token_bytes, ours.encode(text))).decode() == ours.decode(ours.encode(text)) == text
    first = len(ranks)
    marked = ours.encode(f"[BOS]<think>a<|reserved_token_{first + 255}|>")
    assert marked == [first, first + 22, ord("a"), first + 255]
    assert [each in ours.special_ids for each in marked] == [True, False, False, True]
    assert first + 1 in model.end_ids
    assert llguidance.LLTokenizer(model.tokenizer_json, eos_token=first + 1).tokenize_str("the") == ours.encode("the")


def test_a_tiktoken_file_of_another_class_is_refused(folder, ranks):
    with pytest.raises(StartupError, match=r"tokenizer_class, beside tiktoken\.model, to 'Other'"):
        save_as_kimi(folder, ranks, tokenizer_class="Other")


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[ARGS]"]])
def test_mistrals_tokenizer_is_built_from_its_ranks(folder, ranks, listed):
    pattern = r" ?\p{L}+|\p{N}|[^\p{L}\p{N}]+"
    content = {
        "config": {"pattern": pattern, "default_num_special_tokens": 30, "default_vocab_size": 430},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in ranks.items()],
    }
    if listed:
        content["special_tokens"] = [{"rank": rank, "token_str": each} for rank, each in enumerate(listed)]
    (folder / "tekken.json").write_text(json.dumps(content))
    model = describe(str(folder), with_weights=False)
    ours = Tokenizer(model.tokenizer_json)
    used = {token: rank for token, rank in ranks.items() if rank < 400}
    for text in texts(100):
        assert ours.encode(text) == [1, *(30 + each for each in by_hand(text, pattern, used))], text
    assert ours.decode([3, 29]) == ("[ARGS]" if listed else "[INST]") + "<SPECIAL_29>"
    assert 2 in model.end_ids
    assert read_special_tokens(Source(str(folder))) == {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.acceptance
def test_a_real_vocabulary_gives_the_ids_of_tiktoken(folder, tmp_path_factory, monkeypatch):
    """No package has Kimi's vocabulary, so its pattern is tried on Mistral's."""
    packages = tmp_path_factory.mktemp("packages")
    overlay(packages, "--no-deps", "tiktoken", "mistral-common")
    monkeypatch.syspath_prepend(packages)
    import tiktoken

    file = shutil.copy(packages / "mistral_common/data/tekken_240911.json", folder / "tekken.json")
    content = json.loads(file.read_bytes())
    ranks = {base64.b64decode(each["token_bytes"]): each["rank"] for each in content["vocab"][: 2**17 - 1000]}
    samples = [*texts(5000), *("".join(map(chr, range(start, start + 64))) for start in range(0, 0xD000, 64))]

    def check(model, pattern, first_id):
        ours = Tokenizer(model.tokenizer_json)
        theirs = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        for text in samples:
            assert ours.encode(text, False) == [first_id + each for each in theirs.encode(text)], text

    check(describe(str(folder), with_weights=False), content["config"]["pattern"], 1000)
    check(save_as_kimi(folder, ranks), KIMI_PATTERN, 0)
