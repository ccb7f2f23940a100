from baton.v1 import admin_pb2 as _admin_pb2
from baton.v1 import inference_pb2 as _inference_pb2
from baton.v1 import kv_pb2 as _kv_pb2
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

class RouterFrame(_message.Message):
    __slots__ = ("commands", "credits")
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    CREDITS_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    credits: int
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., credits: _Optional[int] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("stream_id", "prefill", "decode", "handoff", "cancel", "pixels")
    STREAM_ID_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    stream_id: int
    prefill: PrefillRequest
    decode: DecodeRequest
    handoff: Handoff
    cancel: bool
    pixels: PixelPiece
    def __init__(self, stream_id: _Optional[int] = ..., prefill: _Optional[_Union[PrefillRequest, _Mapping]] = ..., decode: _Optional[_Union[DecodeRequest, _Mapping]] = ..., handoff: _Optional[_Union[Handoff, _Mapping]] = ..., cancel: bool = ..., pixels: _Optional[_Union[PixelPiece, _Mapping]] = ...) -> None: ...

class WorkerFrame(_message.Message):
    __slots__ = ("hello", "cache_changes", "deltas", "events", "takes_credit")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    CACHE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    DELTAS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    TAKES_CREDIT_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    cache_changes: CacheChanges
    deltas: Deltas
    events: _containers.RepeatedCompositeFieldContainer[Event]
    takes_credit: bool
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., cache_changes: _Optional[_Union[CacheChanges, _Mapping]] = ..., deltas: _Optional[_Union[Deltas, _Mapping]] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., takes_credit: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("weights_id", "arithmetic", "caches", "num_blocks", "shares_memory", "encoding_cost")
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHARES_MEMORY_FIELD_NUMBER: _ClassVar[int]
    ENCODING_COST_FIELD_NUMBER: _ClassVar[int]
    weights_id: str
    arithmetic: _kv_pb2.Arithmetic
    caches: _containers.RepeatedCompositeFieldContainer[CacheShape]
    num_blocks: int
    shares_memory: bool
    encoding_cost: float
    def __init__(self, weights_id: _Optional[str] = ..., arithmetic: _Optional[_Union[_kv_pb2.Arithmetic, _Mapping]] = ..., caches: _Optional[_Iterable[_Union[CacheShape, _Mapping]]] = ..., num_blocks: _Optional[int] = ..., shares_memory: bool = ..., encoding_cost: _Optional[float] = ...) -> None: ...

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

class CacheChanges(_message.Message):
    __slots__ = ("stored", "evicted")
    STORED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    stored: _containers.RepeatedScalarFieldContainer[bytes]
    evicted: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, stored: _Optional[_Iterable[bytes]] = ..., evicted: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Deltas(_message.Message):
    __slots__ = ("stream_ids", "choices", "positions", "texts", "num_token_ids", "num_logprobs", "num_top_logprobs", "token_ids", "logprobs", "top_logprobs")
    STREAM_IDS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    NUM_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    NUM_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    stream_ids: _containers.RepeatedScalarFieldContainer[int]
    choices: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    num_token_ids: _containers.RepeatedScalarFieldContainer[int]
    num_logprobs: _containers.RepeatedScalarFieldContainer[int]
    num_top_logprobs: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    top_logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TopLogprobs]
    def __init__(self, stream_ids: _Optional[_Iterable[int]] = ..., choices: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., texts: _Optional[_Iterable[str]] = ..., num_token_ids: _Optional[_Iterable[int]] = ..., num_logprobs: _Optional[_Iterable[int]] = ..., num_top_logprobs: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., top_logprobs: _Optional[_Iterable[_Union[_inference_pb2.TopLogprobs, _Mapping]]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("stream_id", "output", "early_source", "handoff", "kv_released", "cached_tokens", "end", "pixels_wanted")
    STREAM_ID_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    EARLY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    KV_RELEASED_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    PIXELS_WANTED_FIELD_NUMBER: _ClassVar[int]
    stream_id: int
    output: _inference_pb2.GenerateResponse
    early_source: _kv_pb2.KvSource
    handoff: Handoff
    kv_released: bool
    cached_tokens: int
    end: End
    pixels_wanted: PixelsWanted
    def __init__(self, stream_id: _Optional[int] = ..., output: _Optional[_Union[_inference_pb2.GenerateResponse, _Mapping]] = ..., early_source: _Optional[_Union[_kv_pb2.KvSource, _Mapping]] = ..., handoff: _Optional[_Union[Handoff, _Mapping]] = ..., kv_released: bool = ..., cached_tokens: _Optional[int] = ..., end: _Optional[_Union[End, _Mapping]] = ..., pixels_wanted: _Optional[_Union[PixelsWanted, _Mapping]] = ...) -> None: ...

class PixelsWanted(_message.Message):
    __slots__ = ("pull_id", "digest")
    PULL_ID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    pull_id: int
    digest: bytes
    def __init__(self, pull_id: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class PixelPiece(_message.Message):
    __slots__ = ("pull_id", "data", "is_last")
    PULL_ID_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    pull_id: int
    data: bytes
    is_last: bool
    def __init__(self, pull_id: _Optional[int] = ..., data: _Optional[bytes] = ..., is_last: bool = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("status", "message")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    status: str
    message: str
    def __init__(self, status: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class WorkerRequest(_message.Message):
    __slots__ = ("request_id", "prompt_token_ids", "params", "markup", "begun", "thought_limit", "adapter", "image_spans")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    MARKUP_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    THOUGHT_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SPANS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    params: _inference_pb2.SamplingParams
    markup: Markup
    begun: str
    thought_limit: ThoughtLimit
    adapter: str
    image_spans: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    def __init__(self, request_id: _Optional[str] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., params: _Optional[_Union[_inference_pb2.SamplingParams, _Mapping]] = ..., markup: _Optional[_Union[Markup, _Mapping]] = ..., begun: _Optional[str] = ..., thought_limit: _Optional[_Union[ThoughtLimit, _Mapping]] = ..., adapter: _Optional[str] = ..., image_spans: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ...) -> None: ...

class ImageSpan(_message.Message):
    __slots__ = ("start", "num_rows", "num_columns", "digest")
    START_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    NUM_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    start: int
    num_rows: int
    num_columns: int
    digest: bytes
    def __init__(self, start: _Optional[int] = ..., num_rows: _Optional[int] = ..., num_columns: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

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
    __slots__ = ("marker_ids", "content_stops", "reply_format")
    MARKER_IDS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_STOPS_FIELD_NUMBER: _ClassVar[int]
    REPLY_FORMAT_FIELD_NUMBER: _ClassVar[int]
    marker_ids: _containers.RepeatedScalarFieldContainer[int]
    content_stops: _containers.RepeatedScalarFieldContainer[str]
    reply_format: ReplyFormat
    def __init__(self, marker_ids: _Optional[_Iterable[int]] = ..., content_stops: _Optional[_Iterable[str]] = ..., reply_format: _Optional[_Union[ReplyFormat, _Mapping]] = ...) -> None: ...

class ReplyFormat(_message.Message):
    __slots__ = ("thinking", "thoughts_opener", "call_form", "needs_opener", "functions")
    THINKING_FIELD_NUMBER: _ClassVar[int]
    THOUGHTS_OPENER_FIELD_NUMBER: _ClassVar[int]
    CALL_FORM_FIELD_NUMBER: _ClassVar[int]
    NEEDS_OPENER_FIELD_NUMBER: _ClassVar[int]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    thinking: str
    thoughts_opener: str
    call_form: str
    needs_opener: bool
    functions: str
    def __init__(self, thinking: _Optional[str] = ..., thoughts_opener: _Optional[str] = ..., call_form: _Optional[str] = ..., needs_opener: bool = ..., functions: _Optional[str] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("request", "kv_source", "source_tokens", "offers_early", "is_cached_prefix")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    KV_SOURCE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OFFERS_EARLY_FIELD_NUMBER: _ClassVar[int]
    IS_CACHED_PREFIX_FIELD_NUMBER: _ClassVar[int]
    request: WorkerRequest
    kv_source: _kv_pb2.KvSource
    source_tokens: int
    offers_early: bool
    is_cached_prefix: bool
    def __init__(self, request: _Optional[_Union[WorkerRequest, _Mapping]] = ..., kv_source: _Optional[_Union[_kv_pb2.KvSource, _Mapping]] = ..., source_tokens: _Optional[int] = ..., offers_early: bool = ..., is_cached_prefix: bool = ...) -> None: ...

class Handoff(_message.Message):
    __slots__ = ("first_tokens", "kv_source", "cached_tokens")
    FIRST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_SOURCE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    first_tokens: _containers.RepeatedCompositeFieldContainer[Sample]
    kv_source: _kv_pb2.KvSource
    cached_tokens: int
    def __init__(self, first_tokens: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., kv_source: _Optional[_Union[_kv_pb2.KvSource, _Mapping]] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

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

class DecodeRequest(_message.Message):
    __slots__ = ("request", "handoff", "early_source", "known_choices")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    EARLY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    KNOWN_CHOICES_FIELD_NUMBER: _ClassVar[int]
    request: WorkerRequest
    handoff: Handoff
    early_source: _kv_pb2.KvSource
    known_choices: _containers.RepeatedCompositeFieldContainer[KnownChoice]
    def __init__(self, request: _Optional[_Union[WorkerRequest, _Mapping]] = ..., handoff: _Optional[_Union[Handoff, _Mapping]] = ..., early_source: _Optional[_Union[_kv_pb2.KvSource, _Mapping]] = ..., known_choices: _Optional[_Iterable[_Union[KnownChoice, _Mapping]]] = ...) -> None: ...

class KnownChoice(_message.Message):
    __slots__ = ("index", "token_ids", "logprobs")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    index: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, index: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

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
