"""Matrix multiplication: its one kernel, the tiles that it is launched in, and what may replace it."""
