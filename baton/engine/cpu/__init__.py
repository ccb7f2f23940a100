"""The compiled model, for a CPU worker with one rank. It never imports torch."""
