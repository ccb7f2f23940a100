"""The preparing process, which turns image files into tiles. A router starts it, and imports only `messages`."""
