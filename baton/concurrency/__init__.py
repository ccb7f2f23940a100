"""The few things that Baton adds to asyncio."""
