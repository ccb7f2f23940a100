"""The torch-level model's kernels: Triton's in `cuda`, and their twins in `plain`."""
