"""What a model with a vision tower makes of pixels, as far as that is the same on every device."""
