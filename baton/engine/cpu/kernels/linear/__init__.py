"""The kernels of linear layers: matrix multiplication, the formats of its weights, and LoRA."""
