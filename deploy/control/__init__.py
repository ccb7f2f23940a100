"""The controller, which keeps a cluster's processes as they should be. Start reading at `controller.py`."""
