"""The sizes that every entry point holds a request to. docs/api.md lists them."""

MAX_BODY_BYTES = 32 * 2**20  # of an HTTP body or a gRPC message
MAX_LOGIT_BYTES = 2**31
MAX_PROMPT_LENGTH = 2**24  # characters or ids
MAX_TEMPLATE_KWARGS_LENGTH = 2**20  # characters, as JSON
