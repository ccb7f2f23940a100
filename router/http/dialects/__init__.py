"""The APIs in which a client can ask for text. Each dialect only translates its requests and its replies."""
