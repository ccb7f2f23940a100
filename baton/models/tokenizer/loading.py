"""Read a model's tokenizer from its files. Only the launcher needs this, and with it transformers."""

from pathlib import Path
from typing import Any

from baton.errors import StartupError
from baton.models.source import Source
from baton.models.tokenizer.ranks import read_tekken, read_tiktoken

# The tokenizer is in the first of these files that a model has.
_VOCABULARY_FILES = ("tokenizer.json", "tiktoken.model", "tekken.json")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")


def fetch_tokenizer(source: Source) -> list[str]:
    """Fetch the tokenizer's files, and return the names of all files that `read_tokenizer` may read."""
    vocabulary = next((file for file in _VOCABULARY_FILES if source.find(file)), None)
    if vocabulary is None:
        raise StartupError(f"model {source.name!r} has no {', and no '.join(_VOCABULARY_FILES)}")
    for file in _SETTINGS_FILES:
        source.find(file)
    return [vocabulary, *_SETTINGS_FILES, "added_tokens.json", "config.json"]


def read_tokenizer(folder: Path) -> tuple[str, int | None]:
    """Return the tokenizer in the form of a tokenizer.json, and its end id."""
    file = next(folder / name for name in _VOCABULARY_FILES if (folder / name).is_file())
    if file.name == "tiktoken.model":
        return read_tiktoken(file)
    if file.name == "tekken.json":
        return read_tekken(file)
    tokenizer = load_tokenizer(str(folder))
    return tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id


def load_tokenizer(source: str, commit: str | None = None) -> Any:
    """Load the tokenizer in tokenizer.json. `AutoTokenizer` would rebuild it as the class that the config names."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(source, revision=commit)
