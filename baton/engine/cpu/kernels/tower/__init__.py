"""The kernels that only a vision tower has. Its matmuls are those of the language model."""
