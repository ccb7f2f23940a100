"""The HTTP front door, with OpenAI's and Anthropic's APIs. `sending.py` tells the life of a request here."""
