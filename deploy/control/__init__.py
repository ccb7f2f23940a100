"""The controller, which keeps a cluster's processes as they should be. It reaches Ray only through `Runtime`."""
