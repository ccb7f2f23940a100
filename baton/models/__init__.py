"""A model without torch: its description, its checkpoint and its tokenizer."""
