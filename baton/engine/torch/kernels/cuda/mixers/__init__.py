"""The Triton kernels of the parts that keep something of a sequence."""
