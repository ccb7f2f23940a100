"""Former names, until their last importers have moved."""

from baton.router.http.dialects.chat_completions import parse as parse_chat
from baton.router.http.dialects.completions import CompletionOptions as Call
from baton.router.http.dialects.completions import parse as parse_completion
from baton.router.http.receiving import load_json as load

__all__ = ["Call", "load", "parse_chat", "parse_completion"]
