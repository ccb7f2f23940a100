"""What the flags of `vllm serve` mean in Baton.

`flags.py` lists them, `reading.py` judges one with its value, and `entries.py` finds one in a config file.
"""
