"""The vision tower on a GPU. `encoder.py` is what a worker calls."""
