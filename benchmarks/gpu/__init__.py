"""What to measure on a GPU. `make gpu-report` runs all of it, and the GPU tests."""
