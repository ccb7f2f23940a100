"""A GPU's memory: how much of it the KV pool gets, and how bytes move in and out."""
