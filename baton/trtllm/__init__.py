"""TensorRT-LLM as a backend. It computes the tokens and moves the KV; Baton judges them and makes the text."""
