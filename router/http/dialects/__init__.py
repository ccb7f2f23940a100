"""The dialects that agents speak. Each only translates to and from the one chat."""
