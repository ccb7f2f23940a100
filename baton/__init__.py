"""Baton serves language models, with the same answer however a request is split, batched or cached."""

from baton.client import Client
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.outputs import CompletionOutput, RequestOutput, Usage
from baton.params import GuidedDecoding, SamplingParams

__all__ = [
    "BatonError",
    "Client",
    "CompletionOutput",
    "GuidedDecoding",
    "InvalidRequestError",
    "RequestOutput",
    "SamplingParams",
    "UnavailableError",
    "Usage",
]
