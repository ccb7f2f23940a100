"""OpenAI's Responses. Nothing is stored, so every request brings its whole conversation."""
