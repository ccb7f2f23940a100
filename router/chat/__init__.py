"""Makes a prompt of a conversation (`prompt.py`), and a message of the text that is generated (`reader.py`)."""
