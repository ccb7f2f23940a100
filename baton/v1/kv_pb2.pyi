from baton.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Arithmetic(_message.Message):
    __slots__ = ("backend", "version", "model", "weights", "quantization", "kv_dtype", "block_size", "kv_layout", "compute_dtype", "device", "num_slices", "processor", "build", "foreign_kv", "layers", "kernels")
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    KV_DTYPE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    KV_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    NUM_SLICES_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    FOREIGN_KV_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    backend: str
    version: int
    model: str
    weights: str
    quantization: str
    kv_dtype: str
    block_size: int
    kv_layout: str
    compute_dtype: str
    device: str
    num_slices: int
    processor: str
    build: str
    foreign_kv: str
    layers: str
    kernels: str
    def __init__(self, backend: _Optional[str] = ..., version: _Optional[int] = ..., model: _Optional[str] = ..., weights: _Optional[str] = ..., quantization: _Optional[str] = ..., kv_dtype: _Optional[str] = ..., block_size: _Optional[int] = ..., kv_layout: _Optional[str] = ..., compute_dtype: _Optional[str] = ..., device: _Optional[str] = ..., num_slices: _Optional[int] = ..., processor: _Optional[str] = ..., build: _Optional[str] = ..., foreign_kv: _Optional[str] = ..., layers: _Optional[str] = ..., kernels: _Optional[str] = ...) -> None: ...

class KvSource(_message.Message):
    __slots__ = ("address", "handoff_id", "arithmetic", "opaque", "signature")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_ID_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    address: str
    handoff_id: str
    arithmetic: Arithmetic
    opaque: bytes
    signature: bytes
    def __init__(self, address: _Optional[str] = ..., handoff_id: _Optional[str] = ..., arithmetic: _Optional[_Union[Arithmetic, _Mapping]] = ..., opaque: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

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

class WatchKvRequest(_message.Message):
    __slots__ = ("handoff_id",)
    HANDOFF_ID_FIELD_NUMBER: _ClassVar[int]
    handoff_id: str
    def __init__(self, handoff_id: _Optional[str] = ...) -> None: ...

class KvProgress(_message.Message):
    __slots__ = ("num_blocks", "opaque")
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    opaque: bytes
    def __init__(self, num_blocks: _Optional[int] = ..., opaque: _Optional[bytes] = ...) -> None: ...
