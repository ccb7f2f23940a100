"""Read a model's tokenizer from its files. Only the launcher needs this, and with it transformers."""

from pathlib import Path
from typing import Any

from baton.errors import StartupError
from baton.models.source import Source

_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")


def fetch_tokenizer(source: Source) -> list[str]:
    """Fetch the tokenizer's files, and return the names of all files that `read_tokenizer` may read."""
    if source.find("tokenizer.json") is None:
        raise StartupError(f"model {source.name!r} has no tokenizer.json")
    for file in _SETTINGS_FILES:
        source.find(file)
    return ["tokenizer.json", *_SETTINGS_FILES, "added_tokens.json", "config.json"]


def read_tokenizer(folder: Path) -> tuple[str, int | None]:
    """Return the tokenizer in the form of a tokenizer.json, and its end id."""
    tokenizer = load_tokenizer(str(folder))
    return tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id


def load_tokenizer(source: str, commit: str | None = None) -> Any:
    """Load the tokenizer in tokenizer.json. `AutoTokenizer` would rebuild it as the class that the config names."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(source, revision=commit)
