"""A GPU's memory: how much of it the KV pool gets, and how blocks and logits move in and out."""
