from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StageRows(_message.Message):
    __slots__ = ("num_rows", "values")
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    num_rows: int
    values: bytes
    def __init__(self, num_rows: _Optional[int] = ..., values: _Optional[bytes] = ...) -> None: ...

class StageStep(_message.Message):
    __slots__ = ("plan", "hidden", "embeddings")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    plan: bytes
    hidden: StageRows
    embeddings: StageRows
    def __init__(self, plan: _Optional[bytes] = ..., hidden: _Optional[_Union[StageRows, _Mapping]] = ..., embeddings: _Optional[_Union[StageRows, _Mapping]] = ...) -> None: ...

class StageBlocks(_message.Message):
    __slots__ = ("cache", "block_ids", "contents")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    cache: int
    block_ids: _containers.RepeatedScalarFieldContainer[int]
    contents: bytes
    def __init__(self, cache: _Optional[int] = ..., block_ids: _Optional[_Iterable[int]] = ..., contents: _Optional[bytes] = ...) -> None: ...

class StageTaps(_message.Message):
    __slots__ = ("cache", "block_ids", "slots")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    cache: int
    block_ids: _containers.RepeatedScalarFieldContainer[int]
    slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, cache: _Optional[int] = ..., block_ids: _Optional[_Iterable[int]] = ..., slots: _Optional[_Iterable[int]] = ...) -> None: ...

class StageBytes(_message.Message):
    __slots__ = ("contents",)
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    contents: bytes
    def __init__(self, contents: _Optional[bytes] = ...) -> None: ...
