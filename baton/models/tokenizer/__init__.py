"""A model's tokenizer: `loading` reads it from the model's files, and `text` turns text into ids and back."""

from baton.models.tokenizer.text import TextCursor, Tokenizer

__all__ = ["TextCursor", "Tokenizer"]
