"""`baton verify`: it serves the same requests in every way, on real processes, and compares the bits of the replies.

Start reading at `procedure.py`. It sends the requests of `workload.py` through the trials of `trials.py`, on clusters
that `clusters.py` starts with the settings of `configs.py`. Then `judging.py` turns the replies into a table.
"""
