"""Speculative decoding: guess the next few tokens, and check them all in one step."""
