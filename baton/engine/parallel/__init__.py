"""Tensor parallelism. A worker is rank 0, and its other ranks are its child processes."""
