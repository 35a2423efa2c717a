from attnd.v1 import backward_pb2 as _backward_pb2
from attnd.v1 import cache_pb2 as _cache_pb2
from attnd.v1 import error_pb2 as _error_pb2
from attnd.v1 import options_pb2 as _options_pb2
from attnd.v1 import saved_pb2 as _saved_pb2
from attnd.v1 import stats_pb2 as _stats_pb2
from attnd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
DEVICE_KIND_CPU: DeviceKind
DEVICE_KIND_CUDA: DeviceKind
DEVICE_KIND_UNSPECIFIED: DeviceKind
FEATURE_BACKWARD: Feature
FEATURE_BATCH_TIMEOUT: Feature
FEATURE_BATCH_TRACES: Feature
FEATURE_BIAS_AND_LSE_GRADIENTS: Feature
FEATURE_CACHES: Feature
FEATURE_CACHE_BATCHES: Feature
FEATURE_CUDA_IPC: Feature
FEATURE_DROPOUT: Feature
FEATURE_FP8_CACHES: Feature
FEATURE_FP8_REQUESTS: Feature
FEATURE_LAYERS_DIFFER: Feature
FEATURE_SAVED_CONTEXTS: Feature
FEATURE_SHARED_REGIONS: Feature
FEATURE_SPARSE_PATTERNS: Feature
FEATURE_STORE: Feature
FEATURE_STREAM_LANES: Feature
FEATURE_UNSPECIFIED: Feature
FEATURE_VALUE_IN_KEY: Feature
PRIORITY_HIGH: Priority
PRIORITY_LOW: Priority
PRIORITY_NORMAL: Priority
PRIORITY_UNSPECIFIED: Priority

class AttendRequest(_message.Message):
    __slots__ = ["backward", "bias", "block_mask", "cache", "caches", "k", "key_indices", "key_ranges", "lse_region", "mask", "options", "out_region", "priority", "q", "v"]
    BACKWARD_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_MASK_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    KEY_INDICES_FIELD_NUMBER: _ClassVar[int]
    KEY_RANGES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    LSE_REGION_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    OUT_REGION_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    backward: _backward_pb2.Backward
    bias: _tensor_pb2.Tensor
    block_mask: _tensor_pb2.Tensor
    cache: _cache_pb2.CacheAccess
    caches: _cache_pb2.CacheBatch
    k: _tensor_pb2.Tensor
    key_indices: _tensor_pb2.Tensor
    key_ranges: _tensor_pb2.Tensor
    lse_region: _tensor_pb2.RegionSlice
    mask: _tensor_pb2.Tensor
    options: _options_pb2.AttentionOptions
    out_region: _tensor_pb2.RegionSlice
    priority: Priority
    q: _tensor_pb2.Tensor
    v: _tensor_pb2.Tensor
    def __init__(self, q: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., k: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., v: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., options: _Optional[_Union[_options_pb2.AttentionOptions, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out_region: _Optional[_Union[_tensor_pb2.RegionSlice, _Mapping]] = ..., lse_region: _Optional[_Union[_tensor_pb2.RegionSlice, _Mapping]] = ..., priority: _Optional[_Union[Priority, str]] = ..., cache: _Optional[_Union[_cache_pb2.CacheAccess, _Mapping]] = ..., backward: _Optional[_Union[_backward_pb2.Backward, _Mapping]] = ..., caches: _Optional[_Union[_cache_pb2.CacheBatch, _Mapping]] = ..., key_ranges: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., block_mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., key_indices: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class AttendResponse(_message.Message):
    __slots__ = ["cache", "caches", "gradients", "lse", "out", "stats"]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    cache: _cache_pb2.CacheProgress
    caches: _cache_pb2.CacheBatchProgress
    gradients: _backward_pb2.Gradients
    lse: _tensor_pb2.Tensor
    out: _tensor_pb2.Tensor
    stats: _stats_pb2.Stats
    def __init__(self, out: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., lse: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., stats: _Optional[_Union[_stats_pb2.Stats, _Mapping]] = ..., cache: _Optional[_Union[_cache_pb2.CacheProgress, _Mapping]] = ..., gradients: _Optional[_Union[_backward_pb2.Gradients, _Mapping]] = ..., caches: _Optional[_Union[_cache_pb2.CacheBatchProgress, _Mapping]] = ...) -> None: ...

class AttendStreamRequest(_message.Message):
    __slots__ = ["chunk", "header", "join", "with_lanes"]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    WITH_LANES_FIELD_NUMBER: _ClassVar[int]
    chunk: _tensor_pb2.TensorChunk
    header: AttendRequest
    join: str
    with_lanes: bool
    def __init__(self, header: _Optional[_Union[AttendRequest, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ..., join: _Optional[str] = ..., with_lanes: bool = ...) -> None: ...

class AttendStreamResponse(_message.Message):
    __slots__ = ["accepted", "chunk", "stats"]
    class Accepted(_message.Message):
        __slots__ = ["cache", "gradients", "lane_key", "lse", "out"]
        CACHE_FIELD_NUMBER: _ClassVar[int]
        GRADIENTS_FIELD_NUMBER: _ClassVar[int]
        LANE_KEY_FIELD_NUMBER: _ClassVar[int]
        LSE_FIELD_NUMBER: _ClassVar[int]
        OUT_FIELD_NUMBER: _ClassVar[int]
        cache: _cache_pb2.CacheProgress
        gradients: _backward_pb2.Gradients
        lane_key: str
        lse: _tensor_pb2.Tensor
        out: _tensor_pb2.Tensor
        def __init__(self, out: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., lse: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., cache: _Optional[_Union[_cache_pb2.CacheProgress, _Mapping]] = ..., gradients: _Optional[_Union[_backward_pb2.Gradients, _Mapping]] = ..., lane_key: _Optional[str] = ...) -> None: ...
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    accepted: AttendStreamResponse.Accepted
    chunk: _tensor_pb2.TensorChunk
    stats: _stats_pb2.Stats
    def __init__(self, accepted: _Optional[_Union[AttendStreamResponse.Accepted, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ..., stats: _Optional[_Union[_stats_pb2.Stats, _Mapping]] = ...) -> None: ...

class BatchRequest(_message.Message):
    __slots__ = ["requests", "timeout_seconds", "traceparent", "tracestate"]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[AttendRequest]
    timeout_seconds: float
    traceparent: str
    tracestate: str
    def __init__(self, requests: _Optional[_Iterable[_Union[AttendRequest, _Mapping]]] = ..., timeout_seconds: _Optional[float] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class BatchResponse(_message.Message):
    __slots__ = ["results"]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[BatchResult]
    def __init__(self, results: _Optional[_Iterable[_Union[BatchResult, _Mapping]]] = ...) -> None: ...

class BatchResult(_message.Message):
    __slots__ = ["code", "error_info", "message", "response", "retry_delay_ms"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    ERROR_INFO_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    RETRY_DELAY_MS_FIELD_NUMBER: _ClassVar[int]
    code: int
    error_info: _error_pb2.ErrorInfo
    message: str
    response: AttendResponse
    retry_delay_ms: int
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., retry_delay_ms: _Optional[int] = ..., response: _Optional[_Union[AttendResponse, _Mapping]] = ..., error_info: _Optional[_Union[_error_pb2.ErrorInfo, _Mapping]] = ...) -> None: ...

class BatchStreamRequest(_message.Message):
    __slots__ = ["requests", "timeout_seconds", "traceparent", "tracestate"]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[AttendRequest]
    timeout_seconds: float
    traceparent: str
    tracestate: str
    def __init__(self, requests: _Optional[_Iterable[_Union[AttendRequest, _Mapping]]] = ..., timeout_seconds: _Optional[float] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class BatchStreamResponse(_message.Message):
    __slots__ = ["results"]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[BatchResult]
    def __init__(self, results: _Optional[_Iterable[_Union[BatchResult, _Mapping]]] = ...) -> None: ...

class DeviceInfo(_message.Message):
    __slots__ = ["cache_bytes", "cache_used_bytes", "description", "kind", "max_head_dim", "memory_budget_bytes", "name", "workers"]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MAX_HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    cache_bytes: int
    cache_used_bytes: int
    description: str
    kind: DeviceKind
    max_head_dim: int
    memory_budget_bytes: int
    name: str
    workers: int
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[DeviceKind, str]] = ..., description: _Optional[str] = ..., memory_budget_bytes: _Optional[int] = ..., workers: _Optional[int] = ..., max_head_dim: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., cache_used_bytes: _Optional[int] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ["boot_id", "devices", "features", "limits", "region_socket", "version"]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    REGION_SOCKET_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    boot_id: str
    devices: _containers.RepeatedCompositeFieldContainer[DeviceInfo]
    features: _containers.RepeatedScalarFieldContainer[Feature]
    limits: Limits
    region_socket: str
    version: str
    def __init__(self, version: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[DeviceInfo, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., features: _Optional[_Iterable[_Union[Feature, str]]] = ..., boot_id: _Optional[str] = ..., region_socket: _Optional[str] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ["max_message_bytes", "max_queue_bytes", "max_region_bytes", "max_request_bytes", "max_request_flops", "max_sequence_length", "max_streams"]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REGION_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_FLOPS_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_STREAMS_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_queue_bytes: int
    max_region_bytes: int
    max_request_bytes: int
    max_request_flops: float
    max_sequence_length: int
    max_streams: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_request_bytes: _Optional[int] = ..., max_request_flops: _Optional[float] = ..., max_sequence_length: _Optional[int] = ..., max_streams: _Optional[int] = ..., max_queue_bytes: _Optional[int] = ..., max_region_bytes: _Optional[int] = ...) -> None: ...

class Priority(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Feature(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class DeviceKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
