"""When a request runs and where. It calls no worker."""
