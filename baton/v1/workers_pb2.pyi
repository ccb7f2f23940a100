from baton.v1 import admin_pb2 as _admin_pb2
from baton.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FetchWeightsRequest(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class WorkerRequest(_message.Message):
    __slots__ = ("request_id", "prompt_token_ids", "params", "weights_version", "markup", "begun", "thought_limit", "adapter")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    MARKUP_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    THOUGHT_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    params: _inference_pb2.SamplingParams
    weights_version: str
    markup: Markup
    begun: str
    thought_limit: ThoughtLimit
    adapter: str
    def __init__(self, request_id: _Optional[str] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., params: _Optional[_Union[_inference_pb2.SamplingParams, _Mapping]] = ..., weights_version: _Optional[str] = ..., markup: _Optional[_Union[Markup, _Mapping]] = ..., begun: _Optional[str] = ..., thought_limit: _Optional[_Union[ThoughtLimit, _Mapping]] = ..., adapter: _Optional[str] = ...) -> None: ...

class ThoughtLimit(_message.Message):
    __slots__ = ("num_tokens", "opener", "closer", "ending_ids", "reopening_ids")
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPENER_FIELD_NUMBER: _ClassVar[int]
    CLOSER_FIELD_NUMBER: _ClassVar[int]
    ENDING_IDS_FIELD_NUMBER: _ClassVar[int]
    REOPENING_IDS_FIELD_NUMBER: _ClassVar[int]
    num_tokens: int
    opener: str
    closer: str
    ending_ids: _containers.RepeatedScalarFieldContainer[int]
    reopening_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, num_tokens: _Optional[int] = ..., opener: _Optional[str] = ..., closer: _Optional[str] = ..., ending_ids: _Optional[_Iterable[int]] = ..., reopening_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Markup(_message.Message):
    __slots__ = ("marker_ids", "thoughts", "calls", "channel")
    MARKER_IDS_FIELD_NUMBER: _ClassVar[int]
    THOUGHTS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    marker_ids: _containers.RepeatedScalarFieldContainer[int]
    thoughts: Aside
    calls: _containers.RepeatedCompositeFieldContainer[Aside]
    channel: str
    def __init__(self, marker_ids: _Optional[_Iterable[int]] = ..., thoughts: _Optional[_Union[Aside, _Mapping]] = ..., calls: _Optional[_Iterable[_Union[Aside, _Mapping]]] = ..., channel: _Optional[str] = ...) -> None: ...

class Aside(_message.Message):
    __slots__ = ("opener", "closer", "leading", "is_json")
    OPENER_FIELD_NUMBER: _ClassVar[int]
    CLOSER_FIELD_NUMBER: _ClassVar[int]
    LEADING_FIELD_NUMBER: _ClassVar[int]
    IS_JSON_FIELD_NUMBER: _ClassVar[int]
    opener: str
    closer: str
    leading: bool
    is_json: bool
    def __init__(self, opener: _Optional[str] = ..., closer: _Optional[str] = ..., leading: bool = ..., is_json: bool = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("request", "kv_source", "source_tokens", "offers_early", "is_loan")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    KV_SOURCE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OFFERS_EARLY_FIELD_NUMBER: _ClassVar[int]
    IS_LOAN_FIELD_NUMBER: _ClassVar[int]
    request: WorkerRequest
    kv_source: KvSource
    source_tokens: int
    offers_early: bool
    is_loan: bool
    def __init__(self, request: _Optional[_Union[WorkerRequest, _Mapping]] = ..., kv_source: _Optional[_Union[KvSource, _Mapping]] = ..., source_tokens: _Optional[int] = ..., offers_early: bool = ..., is_loan: bool = ...) -> None: ...

class PrefillResponse(_message.Message):
    __slots__ = ("output", "handoff", "kv_released", "early_source")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    KV_RELEASED_FIELD_NUMBER: _ClassVar[int]
    EARLY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    output: _inference_pb2.GenerateResponse
    handoff: Handoff
    kv_released: bool
    early_source: KvSource
    def __init__(self, output: _Optional[_Union[_inference_pb2.GenerateResponse, _Mapping]] = ..., handoff: _Optional[_Union[Handoff, _Mapping]] = ..., kv_released: bool = ..., early_source: _Optional[_Union[KvSource, _Mapping]] = ...) -> None: ...

class WatchKvRequest(_message.Message):
    __slots__ = ("handoff_id",)
    HANDOFF_ID_FIELD_NUMBER: _ClassVar[int]
    handoff_id: str
    def __init__(self, handoff_id: _Optional[str] = ...) -> None: ...

class KvPart(_message.Message):
    __slots__ = ("handoff_id", "opaque", "num_blocks")
    HANDOFF_ID_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    handoff_id: str
    opaque: bytes
    num_blocks: int
    def __init__(self, handoff_id: _Optional[str] = ..., opaque: _Optional[bytes] = ..., num_blocks: _Optional[int] = ...) -> None: ...

class ReceiveKvRequest(_message.Message):
    __slots__ = ("request", "early_source")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    EARLY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    request: WorkerRequest
    early_source: KvSource
    def __init__(self, request: _Optional[_Union[WorkerRequest, _Mapping]] = ..., early_source: _Optional[_Union[KvSource, _Mapping]] = ...) -> None: ...

class ReceiveKvResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Handoff(_message.Message):
    __slots__ = ("first_tokens", "kv_source", "cached_tokens")
    FIRST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_SOURCE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    first_tokens: _containers.RepeatedCompositeFieldContainer[Sample]
    kv_source: KvSource
    cached_tokens: int
    def __init__(self, first_tokens: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., kv_source: _Optional[_Union[KvSource, _Mapping]] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("choice", "token_id", "logprob", "top_logprobs", "score")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    choice: int
    token_id: int
    logprob: float
    top_logprobs: _inference_pb2.TopLogprobs
    score: float
    def __init__(self, choice: _Optional[int] = ..., token_id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_logprobs: _Optional[_Union[_inference_pb2.TopLogprobs, _Mapping]] = ..., score: _Optional[float] = ...) -> None: ...

class KvSource(_message.Message):
    __slots__ = ("address", "handoff_id", "identity", "opaque", "signature", "arithmetic")
    class IdentityEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_ID_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    address: str
    handoff_id: str
    identity: _containers.ScalarMap[str, str]
    opaque: bytes
    signature: bytes
    arithmetic: str
    def __init__(self, address: _Optional[str] = ..., handoff_id: _Optional[str] = ..., identity: _Optional[_Mapping[str, str]] = ..., opaque: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., arithmetic: _Optional[str] = ...) -> None: ...

class FetchKvRequest(_message.Message):
    __slots__ = ("handoff_id", "first_block", "num_blocks", "hold_only")
    HANDOFF_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_BLOCK_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOLD_ONLY_FIELD_NUMBER: _ClassVar[int]
    handoff_id: str
    first_block: int
    num_blocks: int
    hold_only: bool
    def __init__(self, handoff_id: _Optional[str] = ..., first_block: _Optional[int] = ..., num_blocks: _Optional[int] = ..., hold_only: bool = ...) -> None: ...

class FetchKvResponse(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TensorFrame]
    def __init__(self, frames: _Optional[_Iterable[_Union[_inference_pb2.TensorFrame, _Mapping]]] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("request", "known_tokens", "kv_source", "known_choices")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    KNOWN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_SOURCE_FIELD_NUMBER: _ClassVar[int]
    KNOWN_CHOICES_FIELD_NUMBER: _ClassVar[int]
    request: WorkerRequest
    known_tokens: _containers.RepeatedCompositeFieldContainer[Sample]
    kv_source: KvSource
    known_choices: _containers.RepeatedCompositeFieldContainer[KnownChoice]
    def __init__(self, request: _Optional[_Union[WorkerRequest, _Mapping]] = ..., known_tokens: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., kv_source: _Optional[_Union[KvSource, _Mapping]] = ..., known_choices: _Optional[_Iterable[_Union[KnownChoice, _Mapping]]] = ...) -> None: ...

class KnownChoice(_message.Message):
    __slots__ = ("index", "token_ids", "logprobs")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    index: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, index: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class DecodeResponse(_message.Message):
    __slots__ = ("output", "kv_released", "cached_tokens")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    KV_RELEASED_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    output: _inference_pb2.GenerateResponse
    kv_released: bool
    cached_tokens: int
    def __init__(self, output: _Optional[_Union[_inference_pb2.GenerateResponse, _Mapping]] = ..., kv_released: bool = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("figures", "state")
    class FiguresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    figures: _containers.ScalarMap[str, int]
    state: str
    def __init__(self, figures: _Optional[_Mapping[str, int]] = ..., state: _Optional[str] = ...) -> None: ...

class WatchCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CacheChanges(_message.Message):
    __slots__ = ("stored", "evicted", "weights_version", "num_blocks", "weights_digest", "caches", "shares_memory", "arithmetic_version")
    STORED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    SHARES_MEMORY_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_VERSION_FIELD_NUMBER: _ClassVar[int]
    stored: _containers.RepeatedScalarFieldContainer[bytes]
    evicted: _containers.RepeatedScalarFieldContainer[bytes]
    weights_version: str
    num_blocks: int
    weights_digest: str
    caches: _containers.RepeatedCompositeFieldContainer[CacheShape]
    shares_memory: bool
    arithmetic_version: int
    def __init__(self, stored: _Optional[_Iterable[bytes]] = ..., evicted: _Optional[_Iterable[bytes]] = ..., weights_version: _Optional[str] = ..., num_blocks: _Optional[int] = ..., weights_digest: _Optional[str] = ..., caches: _Optional[_Iterable[_Union[CacheShape, _Mapping]]] = ..., shares_memory: bool = ..., arithmetic_version: _Optional[int] = ...) -> None: ...

class CacheShape(_message.Message):
    __slots__ = ("kind", "span", "reach", "num_blocks")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    REACH_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    span: int
    reach: int
    num_blocks: int
    def __init__(self, kind: _Optional[str] = ..., span: _Optional[int] = ..., reach: _Optional[int] = ..., num_blocks: _Optional[int] = ...) -> None: ...
