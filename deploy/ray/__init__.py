"""Starting Ray, joining it, and running the controller's processes on it."""
