"""The torch-level model, for GPUs and for tensor parallelism. A worker is rank 0, and other ranks are its children."""
