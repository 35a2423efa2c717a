from attnd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Backward(_message.Message):
    __slots__ = ["bias_gradient", "dbias_region", "deterministic", "dk_region", "dlse", "dout", "dq_region", "dsinks_region", "dv_region", "lse", "out"]
    BIAS_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    DBIAS_REGION_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    DK_REGION_FIELD_NUMBER: _ClassVar[int]
    DLSE_FIELD_NUMBER: _ClassVar[int]
    DOUT_FIELD_NUMBER: _ClassVar[int]
    DQ_REGION_FIELD_NUMBER: _ClassVar[int]
    DSINKS_REGION_FIELD_NUMBER: _ClassVar[int]
    DV_REGION_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    bias_gradient: bool
    dbias_region: _tensor_pb2.RegionSlice
    deterministic: bool
    dk_region: _tensor_pb2.RegionSlice
    dlse: _tensor_pb2.Tensor
    dout: _tensor_pb2.Tensor
    dq_region: _tensor_pb2.RegionSlice
    dsinks_region: _tensor_pb2.RegionSlice
    dv_region: _tensor_pb2.RegionSlice
    lse: _tensor_pb2.Tensor
    out: _tensor_pb2.Tensor
    def __init__(self, dout: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., out: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., lse: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., deterministic: bool = ..., dq_region: _Optional[_Union[_tensor_pb2.RegionSlice, _Mapping]] = ..., dk_region: _Optional[_Union[_tensor_pb2.RegionSlice, _Mapping]] = ..., dv_region: _Optional[_Union[_tensor_pb2.RegionSlice, _Mapping]] = ..., dsinks_region: _Optional[_Union[_tensor_pb2.RegionSlice, _Mapping]] = ..., dlse: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias_gradient: bool = ..., dbias_region: _Optional[_Union[_tensor_pb2.RegionSlice, _Mapping]] = ...) -> None: ...

class Gradients(_message.Message):
    __slots__ = ["dbias", "dk", "dq", "dsinks", "dv"]
    DBIAS_FIELD_NUMBER: _ClassVar[int]
    DK_FIELD_NUMBER: _ClassVar[int]
    DQ_FIELD_NUMBER: _ClassVar[int]
    DSINKS_FIELD_NUMBER: _ClassVar[int]
    DV_FIELD_NUMBER: _ClassVar[int]
    dbias: _tensor_pb2.Tensor
    dk: _tensor_pb2.Tensor
    dq: _tensor_pb2.Tensor
    dsinks: _tensor_pb2.Tensor
    dv: _tensor_pb2.Tensor
    def __init__(self, dq: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., dk: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., dv: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., dsinks: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., dbias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
