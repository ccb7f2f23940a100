"""How the images of a chat travel from a client to a router."""
