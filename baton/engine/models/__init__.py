"""Models: weights in, logits out."""
