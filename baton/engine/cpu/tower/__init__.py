"""A vision tower on the compiled CPU path. `encoder.py` runs it."""
