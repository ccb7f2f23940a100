"""One parser for each shape that a call can have. `finder.py` finds a call, and picks the parser."""
