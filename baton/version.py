"""The one place that names the release."""

__version__ = "0.3.0"

# Raise it with any change to the bits of a kernel or of the sampler. Workers of two versions share no KV and no stream.
ARITHMETIC_VERSION = 4
