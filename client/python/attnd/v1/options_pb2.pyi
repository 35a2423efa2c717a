from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AttentionOptions(_message.Message):
    __slots__ = ["alibi_slopes", "block_offset", "block_size", "causal", "cu_seqlens_k", "cu_seqlens_q", "dropout", "first_head", "first_sequence", "k_offset", "k_scale", "q_offset", "q_scale", "scale", "seed", "sink_tokens", "sinks", "softcap", "v_scale", "value_dim", "window"]
    ALIBI_SLOPES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_OFFSET_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    CAUSAL_FIELD_NUMBER: _ClassVar[int]
    CU_SEQLENS_K_FIELD_NUMBER: _ClassVar[int]
    CU_SEQLENS_Q_FIELD_NUMBER: _ClassVar[int]
    DROPOUT_FIELD_NUMBER: _ClassVar[int]
    FIRST_HEAD_FIELD_NUMBER: _ClassVar[int]
    FIRST_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    K_OFFSET_FIELD_NUMBER: _ClassVar[int]
    K_SCALE_FIELD_NUMBER: _ClassVar[int]
    Q_OFFSET_FIELD_NUMBER: _ClassVar[int]
    Q_SCALE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    SINK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    VALUE_DIM_FIELD_NUMBER: _ClassVar[int]
    V_SCALE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    alibi_slopes: _containers.RepeatedScalarFieldContainer[float]
    block_offset: int
    block_size: int
    causal: bool
    cu_seqlens_k: _containers.RepeatedScalarFieldContainer[int]
    cu_seqlens_q: _containers.RepeatedScalarFieldContainer[int]
    dropout: float
    first_head: int
    first_sequence: int
    k_offset: _containers.RepeatedScalarFieldContainer[int]
    k_scale: _containers.RepeatedScalarFieldContainer[float]
    q_offset: _containers.RepeatedScalarFieldContainer[int]
    q_scale: _containers.RepeatedScalarFieldContainer[float]
    scale: float
    seed: int
    sink_tokens: int
    sinks: _containers.RepeatedScalarFieldContainer[float]
    softcap: float
    v_scale: _containers.RepeatedScalarFieldContainer[float]
    value_dim: int
    window: Window
    def __init__(self, scale: _Optional[float] = ..., causal: bool = ..., q_offset: _Optional[_Iterable[int]] = ..., k_offset: _Optional[_Iterable[int]] = ..., window: _Optional[_Union[Window, _Mapping]] = ..., sink_tokens: _Optional[int] = ..., softcap: _Optional[float] = ..., alibi_slopes: _Optional[_Iterable[float]] = ..., sinks: _Optional[_Iterable[float]] = ..., cu_seqlens_q: _Optional[_Iterable[int]] = ..., cu_seqlens_k: _Optional[_Iterable[int]] = ..., dropout: _Optional[float] = ..., seed: _Optional[int] = ..., first_sequence: _Optional[int] = ..., first_head: _Optional[int] = ..., value_dim: _Optional[int] = ..., q_scale: _Optional[_Iterable[float]] = ..., k_scale: _Optional[_Iterable[float]] = ..., v_scale: _Optional[_Iterable[float]] = ..., block_size: _Optional[int] = ..., block_offset: _Optional[int] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ["left", "right"]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    RIGHT_FIELD_NUMBER: _ClassVar[int]
    left: int
    right: int
    def __init__(self, left: _Optional[int] = ..., right: _Optional[int] = ...) -> None: ...
