from attnd.v1 import error_pb2 as _error_pb2
from attnd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CacheAccess(_message.Message):
    __slots__ = ["append_id", "cache_id", "layer", "position", "sequence"]
    APPEND_ID_FIELD_NUMBER: _ClassVar[int]
    CACHE_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    append_id: int
    cache_id: str
    layer: int
    position: int
    sequence: int
    def __init__(self, cache_id: _Optional[str] = ..., layer: _Optional[int] = ..., position: _Optional[int] = ..., append_id: _Optional[int] = ..., sequence: _Optional[int] = ...) -> None: ...

class CacheBatch(_message.Message):
    __slots__ = ["append_ids", "cache_ids", "layer", "positions", "sequences"]
    APPEND_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_IDS_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    append_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_ids: _containers.RepeatedScalarFieldContainer[str]
    layer: int
    positions: _containers.RepeatedScalarFieldContainer[int]
    sequences: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, layer: _Optional[int] = ..., cache_ids: _Optional[_Iterable[str]] = ..., positions: _Optional[_Iterable[int]] = ..., append_ids: _Optional[_Iterable[int]] = ..., sequences: _Optional[_Iterable[int]] = ...) -> None: ...

class CacheBatchProgress(_message.Message):
    __slots__ = ["draining", "failures", "lengths"]
    class Failure(_message.Message):
        __slots__ = ["code", "error_info", "message", "retry_delay_ms", "row"]
        CODE_FIELD_NUMBER: _ClassVar[int]
        ERROR_INFO_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        RETRY_DELAY_MS_FIELD_NUMBER: _ClassVar[int]
        ROW_FIELD_NUMBER: _ClassVar[int]
        code: int
        error_info: _error_pb2.ErrorInfo
        message: str
        retry_delay_ms: int
        row: int
        def __init__(self, row: _Optional[int] = ..., code: _Optional[int] = ..., message: _Optional[str] = ..., retry_delay_ms: _Optional[int] = ..., error_info: _Optional[_Union[_error_pb2.ErrorInfo, _Mapping]] = ...) -> None: ...
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    draining: bool
    failures: _containers.RepeatedCompositeFieldContainer[CacheBatchProgress.Failure]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lengths: _Optional[_Iterable[int]] = ..., draining: bool = ..., failures: _Optional[_Iterable[_Union[CacheBatchProgress.Failure, _Mapping]]] = ...) -> None: ...

class CacheInfo(_message.Message):
    __slots__ = ["at_most_once", "boot_id", "cache_id", "device", "draining", "hands_over", "lease_seconds", "lengths", "owner_address", "resident_bytes", "spec"]
    AT_MOST_ONCE_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    CACHE_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    HANDS_OVER_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    OWNER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    at_most_once: bool
    boot_id: str
    cache_id: str
    device: str
    draining: bool
    hands_over: bool
    lease_seconds: float
    lengths: _containers.RepeatedScalarFieldContainer[int]
    owner_address: str
    resident_bytes: int
    spec: CacheSpec
    def __init__(self, cache_id: _Optional[str] = ..., spec: _Optional[_Union[CacheSpec, _Mapping]] = ..., lengths: _Optional[_Iterable[int]] = ..., resident_bytes: _Optional[int] = ..., lease_seconds: _Optional[float] = ..., device: _Optional[str] = ..., owner_address: _Optional[str] = ..., boot_id: _Optional[str] = ..., draining: bool = ..., at_most_once: bool = ..., hands_over: bool = ...) -> None: ...

class CacheProgress(_message.Message):
    __slots__ = ["draining", "length"]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    draining: bool
    length: int
    def __init__(self, length: _Optional[int] = ..., draining: bool = ...) -> None: ...

class CacheSpec(_message.Message):
    __slots__ = ["dtype", "head_dim", "kv_dtype", "kv_heads", "layers", "rollback_tokens", "value_dim", "value_in_key"]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    KV_DTYPE_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ROLLBACK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    VALUE_DIM_FIELD_NUMBER: _ClassVar[int]
    VALUE_IN_KEY_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.DataType
    head_dim: int
    kv_dtype: _tensor_pb2.DataType
    kv_heads: int
    layers: _containers.RepeatedCompositeFieldContainer[LayerSpec]
    rollback_tokens: int
    value_dim: int
    value_in_key: bool
    def __init__(self, layers: _Optional[_Iterable[_Union[LayerSpec, _Mapping]]] = ..., kv_heads: _Optional[int] = ..., head_dim: _Optional[int] = ..., value_dim: _Optional[int] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., rollback_tokens: _Optional[int] = ..., kv_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., value_in_key: bool = ...) -> None: ...

class CreateCacheRequest(_message.Message):
    __slots__ = ["lease_seconds", "request_key", "reserve_tokens", "spec"]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_KEY_FIELD_NUMBER: _ClassVar[int]
    RESERVE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    lease_seconds: float
    request_key: str
    reserve_tokens: int
    spec: CacheSpec
    def __init__(self, spec: _Optional[_Union[CacheSpec, _Mapping]] = ..., lease_seconds: _Optional[float] = ..., reserve_tokens: _Optional[int] = ..., request_key: _Optional[str] = ...) -> None: ...

class CreateCacheResponse(_message.Message):
    __slots__ = ["cache"]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: CacheInfo
    def __init__(self, cache: _Optional[_Union[CacheInfo, _Mapping]] = ...) -> None: ...

class ForkCacheRequest(_message.Message):
    __slots__ = ["cache_id", "lease_seconds", "request_key"]
    CACHE_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_KEY_FIELD_NUMBER: _ClassVar[int]
    cache_id: str
    lease_seconds: float
    request_key: str
    def __init__(self, cache_id: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., request_key: _Optional[str] = ...) -> None: ...

class ForkCacheResponse(_message.Message):
    __slots__ = ["cache"]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: CacheInfo
    def __init__(self, cache: _Optional[_Union[CacheInfo, _Mapping]] = ...) -> None: ...

class InspectCacheRequest(_message.Message):
    __slots__ = ["cache_id"]
    CACHE_ID_FIELD_NUMBER: _ClassVar[int]
    cache_id: str
    def __init__(self, cache_id: _Optional[str] = ...) -> None: ...

class InspectCacheResponse(_message.Message):
    __slots__ = ["cache"]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: CacheInfo
    def __init__(self, cache: _Optional[_Union[CacheInfo, _Mapping]] = ...) -> None: ...

class LayerSpec(_message.Message):
    __slots__ = ["head_dim", "kv_heads", "sink_tokens", "value_dim", "window"]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    SINK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    VALUE_DIM_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    head_dim: int
    kv_heads: int
    sink_tokens: int
    value_dim: int
    window: int
    def __init__(self, window: _Optional[int] = ..., sink_tokens: _Optional[int] = ..., kv_heads: _Optional[int] = ..., head_dim: _Optional[int] = ..., value_dim: _Optional[int] = ...) -> None: ...

class ReadCacheRequest(_message.Message):
    __slots__ = ["cache_id", "first_token", "layer"]
    CACHE_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    cache_id: str
    first_token: int
    layer: int
    def __init__(self, cache_id: _Optional[str] = ..., layer: _Optional[int] = ..., first_token: _Optional[int] = ...) -> None: ...

class ReadCacheResponse(_message.Message):
    __slots__ = ["first_token", "k", "length", "v"]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    first_token: int
    k: _tensor_pb2.Tensor
    length: int
    v: _tensor_pb2.Tensor
    def __init__(self, k: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., v: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., first_token: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class ReleaseCacheRequest(_message.Message):
    __slots__ = ["cache_id"]
    CACHE_ID_FIELD_NUMBER: _ClassVar[int]
    cache_id: str
    def __init__(self, cache_id: _Optional[str] = ...) -> None: ...

class ReleaseCacheResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class RenewCachesRequest(_message.Message):
    __slots__ = ["cache_ids", "can_resume"]
    CACHE_IDS_FIELD_NUMBER: _ClassVar[int]
    CAN_RESUME_FIELD_NUMBER: _ClassVar[int]
    cache_ids: _containers.RepeatedScalarFieldContainer[str]
    can_resume: bool
    def __init__(self, cache_ids: _Optional[_Iterable[str]] = ..., can_resume: bool = ...) -> None: ...

class RenewCachesResponse(_message.Message):
    __slots__ = ["draining", "lost_cache_ids", "lost_reasons"]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    LOST_CACHE_IDS_FIELD_NUMBER: _ClassVar[int]
    LOST_REASONS_FIELD_NUMBER: _ClassVar[int]
    draining: bool
    lost_cache_ids: _containers.RepeatedScalarFieldContainer[str]
    lost_reasons: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, lost_cache_ids: _Optional[_Iterable[str]] = ..., draining: bool = ..., lost_reasons: _Optional[_Iterable[str]] = ...) -> None: ...

class TruncateCacheRequest(_message.Message):
    __slots__ = ["cache_id", "length", "sequence"]
    CACHE_ID_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    cache_id: str
    length: int
    sequence: int
    def __init__(self, cache_id: _Optional[str] = ..., length: _Optional[int] = ..., sequence: _Optional[int] = ...) -> None: ...

class TruncateCacheResponse(_message.Message):
    __slots__ = ["cache"]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: CacheInfo
    def __init__(self, cache: _Optional[_Union[CacheInfo, _Mapping]] = ...) -> None: ...
