"""Checks and limits on values from outside, whichever entry point they came through."""
