from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DATA_TYPE_BFLOAT16: DataType
DATA_TYPE_BOOL: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT8_E4M3FN: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_UNSPECIFIED: DataType
DESCRIPTOR: _descriptor.FileDescriptor
TENSOR_ROLE_BIAS: TensorRole
TENSOR_ROLE_BLOCK_MASK: TensorRole
TENSOR_ROLE_DBIAS: TensorRole
TENSOR_ROLE_DK: TensorRole
TENSOR_ROLE_DLSE: TensorRole
TENSOR_ROLE_DOUT: TensorRole
TENSOR_ROLE_DQ: TensorRole
TENSOR_ROLE_DSINKS: TensorRole
TENSOR_ROLE_DV: TensorRole
TENSOR_ROLE_K: TensorRole
TENSOR_ROLE_KEY_INDICES: TensorRole
TENSOR_ROLE_KEY_RANGES: TensorRole
TENSOR_ROLE_LSE: TensorRole
TENSOR_ROLE_MASK: TensorRole
TENSOR_ROLE_OUT: TensorRole
TENSOR_ROLE_Q: TensorRole
TENSOR_ROLE_UNSPECIFIED: TensorRole
TENSOR_ROLE_V: TensorRole

class RegionSlice(_message.Message):
    __slots__ = ["offset", "region_id"]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    REGION_ID_FIELD_NUMBER: _ClassVar[int]
    offset: int
    region_id: str
    def __init__(self, region_id: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["data", "dtype", "region", "shape"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    dtype: DataType
    region: RegionSlice
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., region: _Optional[_Union[RegionSlice, _Mapping]] = ...) -> None: ...

class TensorChunk(_message.Message):
    __slots__ = ["data", "offset", "role"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    offset: int
    role: TensorRole
    def __init__(self, role: _Optional[_Union[TensorRole, str]] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class TensorRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
