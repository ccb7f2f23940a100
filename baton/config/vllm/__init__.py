"""What the flags of `vllm serve` mean in Baton.

`flags.py` lists them, and `reading.py` judges one with its value, from a command line or from a config file.
"""
