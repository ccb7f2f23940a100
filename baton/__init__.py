"""Baton serves language models, with the same answer however a request is split, batched or cached."""

from baton.admin import Admin
from baton.chat import Message
from baton.client import AsyncClient, Client
from baton.errors import (
    AuthenticationError,
    BatonError,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    StorageError,
    UnavailableError,
)
from baton.llm import LLM
from baton.outputs import CompletionOutput, RequestOutput, Usage
from baton.params import GuidedDecoding, SamplingParams
from baton.version import __version__ as __version__

__all__ = [
    "LLM",
    "Admin",
    "AsyncClient",
    "AuthenticationError",
    "BatonError",
    "Client",
    "CompletionOutput",
    "GuidedDecoding",
    "InvalidRequestError",
    "Message",
    "OverloadedError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StorageError",
    "UnavailableError",
    "Usage",
]
