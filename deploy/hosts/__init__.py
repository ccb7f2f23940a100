"""The processes of routers and workers. Ray's actors are these classes, but nothing here needs Ray."""
