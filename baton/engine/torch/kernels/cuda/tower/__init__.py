"""The kernels of a vision tower, as `kernels/tower.py` describes them."""
