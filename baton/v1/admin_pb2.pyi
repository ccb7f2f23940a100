from baton.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AwaitChangeRequest(_message.Message):
    __slots__ = ("change_id",)
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    change_id: str
    def __init__(self, change_id: _Optional[str] = ...) -> None: ...

class GetClusterRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Cluster(_message.Message):
    __slots__ = ("state", "weights_version", "queued", "workers", "routers", "controller", "restart", "format_version")
    STATE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_FIELD_NUMBER: _ClassVar[int]
    RESTART_FIELD_NUMBER: _ClassVar[int]
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    state: str
    weights_version: str
    queued: int
    workers: _containers.RepeatedCompositeFieldContainer[WorkerInfo]
    routers: _containers.RepeatedCompositeFieldContainer[RouterInfo]
    controller: ControllerInfo
    restart: RestartInfo
    format_version: int
    def __init__(self, state: _Optional[str] = ..., weights_version: _Optional[str] = ..., queued: _Optional[int] = ..., workers: _Optional[_Iterable[_Union[WorkerInfo, _Mapping]]] = ..., routers: _Optional[_Iterable[_Union[RouterInfo, _Mapping]]] = ..., controller: _Optional[_Union[ControllerInfo, _Mapping]] = ..., restart: _Optional[_Union[RestartInfo, _Mapping]] = ..., format_version: _Optional[int] = ...) -> None: ...

class ControllerInfo(_message.Message):
    __slots__ = ("pid", "epoch")
    PID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    pid: int
    epoch: int
    def __init__(self, pid: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class RestartRequest(_message.Message):
    __slots__ = ("options", "change_id")
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    options: str
    change_id: str
    def __init__(self, options: _Optional[str] = ..., change_id: _Optional[str] = ...) -> None: ...

class RestartInfo(_message.Message):
    __slots__ = ("number", "state", "error", "progress")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    number: int
    state: str
    error: str
    progress: str
    def __init__(self, number: _Optional[int] = ..., state: _Optional[str] = ..., error: _Optional[str] = ..., progress: _Optional[str] = ...) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("id", "role", "state", "pid", "address", "figures", "stages")
    class FiguresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    state: str
    pid: int
    address: str
    figures: _containers.ScalarMap[str, int]
    stages: _containers.RepeatedCompositeFieldContainer[StageInfo]
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., state: _Optional[str] = ..., pid: _Optional[int] = ..., address: _Optional[str] = ..., figures: _Optional[_Mapping[str, int]] = ..., stages: _Optional[_Iterable[_Union[StageInfo, _Mapping]]] = ...) -> None: ...

class StageInfo(_message.Message):
    __slots__ = ("host", "pid")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    host: str
    pid: int
    def __init__(self, host: _Optional[str] = ..., pid: _Optional[int] = ...) -> None: ...

class RouterInfo(_message.Message):
    __slots__ = ("id", "pid", "http", "grpc")
    ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    HTTP_FIELD_NUMBER: _ClassVar[int]
    GRPC_FIELD_NUMBER: _ClassVar[int]
    id: str
    pid: int
    http: str
    grpc: str
    def __init__(self, id: _Optional[str] = ..., pid: _Optional[int] = ..., http: _Optional[str] = ..., grpc: _Optional[str] = ...) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("context", "generation", "change_id")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    context: int
    generation: int
    change_id: str
    def __init__(self, context: _Optional[int] = ..., generation: _Optional[int] = ..., change_id: _Optional[str] = ...) -> None: ...

class UpdateWeightsRequest(_message.Message):
    __slots__ = ("update", "tensor", "change_id")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    update: WeightUpdate
    tensor: WeightFrame
    change_id: str
    def __init__(self, update: _Optional[_Union[WeightUpdate, _Mapping]] = ..., tensor: _Optional[_Union[WeightFrame, _Mapping]] = ..., change_id: _Optional[str] = ...) -> None: ...

class WeightUpdate(_message.Message):
    __slots__ = ("version", "checkpoint", "partial", "mode", "upload")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    version: str
    checkpoint: str
    partial: bool
    mode: str
    upload: str
    def __init__(self, version: _Optional[str] = ..., checkpoint: _Optional[str] = ..., partial: bool = ..., mode: _Optional[str] = ..., upload: _Optional[str] = ...) -> None: ...

class OpenUploadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Upload(_message.Message):
    __slots__ = ("key", "folder", "ties_embeddings")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    TIES_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    key: str
    folder: str
    ties_embeddings: bool
    def __init__(self, key: _Optional[str] = ..., folder: _Optional[str] = ..., ties_embeddings: bool = ...) -> None: ...

class LoadLoraAdapterRequest(_message.Message):
    __slots__ = ("adapter", "tensor", "change_id")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    adapter: LoraAdapter
    tensor: WeightFrame
    change_id: str
    def __init__(self, adapter: _Optional[_Union[LoraAdapter, _Mapping]] = ..., tensor: _Optional[_Union[WeightFrame, _Mapping]] = ..., change_id: _Optional[str] = ...) -> None: ...

class LoraAdapter(_message.Message):
    __slots__ = ("lora_name", "lora_path", "load_inplace", "config", "upload")
    LORA_NAME_FIELD_NUMBER: _ClassVar[int]
    LORA_PATH_FIELD_NUMBER: _ClassVar[int]
    LOAD_INPLACE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    lora_name: str
    lora_path: str
    load_inplace: bool
    config: str
    upload: str
    def __init__(self, lora_name: _Optional[str] = ..., lora_path: _Optional[str] = ..., load_inplace: bool = ..., config: _Optional[str] = ..., upload: _Optional[str] = ...) -> None: ...

class UnloadLoraAdapterRequest(_message.Message):
    __slots__ = ("lora_name", "change_id")
    LORA_NAME_FIELD_NUMBER: _ClassVar[int]
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    lora_name: str
    change_id: str
    def __init__(self, lora_name: _Optional[str] = ..., change_id: _Optional[str] = ...) -> None: ...

class ResetPrefixCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WeightFrame(_message.Message):
    __slots__ = ("name", "frame")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    frame: _inference_pb2.TensorFrame
    def __init__(self, name: _Optional[str] = ..., frame: _Optional[_Union[_inference_pb2.TensorFrame, _Mapping]] = ...) -> None: ...

class SleepRequest(_message.Message):
    __slots__ = ("abort", "change_id")
    ABORT_FIELD_NUMBER: _ClassVar[int]
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    abort: bool
    change_id: str
    def __init__(self, abort: bool = ..., change_id: _Optional[str] = ...) -> None: ...

class WakeRequest(_message.Message):
    __slots__ = ("tags", "change_id")
    TAGS_FIELD_NUMBER: _ClassVar[int]
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedScalarFieldContainer[str]
    change_id: str
    def __init__(self, tags: _Optional[_Iterable[str]] = ..., change_id: _Optional[str] = ...) -> None: ...

class ChangeResponse(_message.Message):
    __slots__ = ("weights_version",)
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    weights_version: str
    def __init__(self, weights_version: _Optional[str] = ...) -> None: ...
