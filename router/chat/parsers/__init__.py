"""The parsers of tool calls. A slip is read where it can mean only one thing, and any other text stays text."""
