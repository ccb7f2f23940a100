"""The processes of routers, workers and stages. Ray's actors are these classes, but nothing here needs Ray."""
