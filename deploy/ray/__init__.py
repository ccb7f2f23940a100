"""All that Baton asks of Ray."""
