"""Builds the tokenizers that are published as lists of ranked bytes: Kimi's tiktoken.model and Mistral's tekken.json.

Their makers run them with tiktoken, which keeps joining the two neighbours whose joined bytes have the lowest rank.
Byte-level BPE gives the same ids if every way of splitting a token in two is a merge, in the order of the ranks.
"""

import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors

from baton.errors import UnsupportedError
from baton.models.tokenizer.text import SPELLED_BYTES

# Kimi's files lack these facts. They stand in the code of its tokenizer's class, which Baton never runs.
_KIMI_CLASS = "TikTokenTokenizer"
_KIMI_NUM_ADDED = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PIECES = (
    r"\p{Han}+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)

# An early tekken.json does not list its special tokens. It has these, in the order of their ids.
_EARLY_TEKKEN_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

_SPELLING = {byte: character for character, byte in SPELLED_BYTES.items()}


def read_tiktoken(file: Path) -> tuple[str, int | None]:
    """Return Kimi's tokenizer in the form of a tokenizer.json, and its end id. The added tokens have the last ids."""
    config = json.loads(file.with_name("tokenizer_config.json").read_bytes())
    if config.get("tokenizer_class") != _KIMI_CLASS:
        raise UnsupportedError(f"tokenizer_class, beside {file.name},", config.get("tokenizer_class"), [_KIMI_CLASS])
    lines = [line.split() for line in file.read_bytes().splitlines() if line]
    ranks = {b64decode(token): int(rank) for token, rank in lines}
    named = config.get("added_tokens_decoder", {})
    added = {}
    for token_id in range(len(ranks), len(ranks) + _KIMI_NUM_ADDED):
        token = named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        added[token_id] = AddedToken(token["content"], special=token.get("special", True), normalized=False)
    tokenizer = _byte_level(ranks, "|".join(_KIMI_PIECES), added)
    end = config.get("eos_token", "[EOS]")
    return tokenizer.to_str(), tokenizer.token_to_id(end["content"] if isinstance(end, dict) else end)


def read_tekken(file: Path) -> tuple[str, int | None]:
    """Return Mistral's tokenizer in the form of a tokenizer.json, and its end id. Special tokens have the first ids."""
    content = json.loads(file.read_bytes())
    config = content["config"]
    num_special = config["default_num_special_tokens"]
    used = content["vocab"][: config["default_vocab_size"] - num_special]  # the file has more than the model knows
    ids = {b64decode(token["token_bytes"]): num_special + token["rank"] for token in used}
    listed = {token["rank"]: token["token_str"] for token in content.get("special_tokens") or ()}
    named = listed or dict(enumerate(_EARLY_TEKKEN_TOKENS))
    added = {
        token_id: AddedToken(named.get(token_id, f"<SPECIAL_{token_id}>"), special=True, normalized=False)
        for token_id in range(num_special)
    }
    tokenizer = _byte_level(ids, config["pattern"], added)
    start = TEKKEN_TOKENS["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))]
    )
    return tokenizer.to_str(), tokenizer.token_to_id(TEKKEN_TOKENS["eos_token"])


def _byte_level(ids: Mapping[bytes, int], pattern: str, added: Mapping[int, AddedToken]) -> tokenizers.Tokenizer:
    """Return a tokenizer that cuts a text into the matches of `pattern`, and joins bytes in the order of `ids`."""
    vocabulary = {token.decode("latin-1").translate(_SPELLING): token_id for token, token_id in ids.items()}
    merges = _merges(sorted(vocabulary, key=vocabulary.__getitem__))
    vocabulary |= {token.content: token_id for token_id, token in added.items()}
    # As in tiktoken, a piece that is a token stays whole, even if no merges lead to it.
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(added.values()))
    return tokenizer


def _merges(tokens: Sequence[str]) -> list[tuple[str, str]]:
    known = set(tokens)
    splits = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    return [(left, right) for left, right in splits if left in known and right in known]
