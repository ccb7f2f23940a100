"""A model's tensors: which there are, how they are read, and which part each rank holds."""
