"""The HTTP front door, in the form of OpenAI's API."""
