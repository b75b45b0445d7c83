"""ONNX's element types and stored tensors, as NumPy's."""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from tilewright import limits
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.external_data import external_bytes, is_external
from tilewright.ir.expr import DTYPES, TINY

_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()} | {
    code: helper.tensor_dtype_to_np_dtype(code).name
    for code in helper.get_all_tensor_dtypes()
    if code != onnx.TensorProto.STRING
}
TYPE_CODES = {name: code for code, name in _NAMES.items()}


def type_name(code: int) -> str:
    return str(_NAMES.get(code, f"type {code}"))


def supported_type(name: str, subject: str) -> str:
    if name == "undefined":
        raise ModelError(f"{subject} has no element type.")
    if name not in DTYPES and name not in TINY:
        raise UnsupportedError(f"{subject} is {name}. The supported types are: {', '.join(DTYPES)}.")
    return name


def stored_bytes(tensor: onnx.TensorProto) -> int:
    """The size of a tensor's raw data, or 0 if its type is not supported."""
    name = type_name(tensor.data_type)
    bits = TINY.get(name, 8 * np.dtype(name).itemsize if name in DTYPES else 0)
    return -(-math.prod(tensor.dims) * bits // 8)


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, subject: str) -> NDArray[Any]:
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor, subject)
    dtype = supported_type(type_name(tensor.data_type), subject)
    try:
        if not is_external(tensor):
            array = numpy_helper.to_array(tensor)
        elif TINY.get(dtype, 8) < 8:
            data = bytes(external_bytes(tensor))
            array = numpy_helper.to_array(
                onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
            )
        else:
            array = np.frombuffer(external_bytes(tensor), dtype).reshape(tensor.dims)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{subject} is damaged: {error}.") from None
    if array.shape != tuple(tensor.dims):
        raise ModelError(f"{subject} is damaged: {list(tensor.dims)} is not a shape.")
    return array


def _dense(tensor: onnx.SparseTensorProto, subject: str) -> NDArray[Any]:
    if math.prod(tensor.dims) > limits.SPARSE_ELEMENTS:
        raise UnsupportedError(
            f"{subject} is sparse, and would be made dense, but {list(tensor.dims)} is past the limit of "
            f"{limits.SPARSE_ELEMENTS:,} elements. Store it dense, as external data."
        )
    values, indices = array_of(tensor.values, subject), array_of(tensor.indices, subject)
    try:
        array = np.zeros(tensor.dims, values.dtype)
        shape, at = (array.shape, tuple(indices.T)) if indices.ndim == 2 else ((array.size,), (indices,))
        array.reshape(-1)[np.ravel_multi_index(at, shape)] = values.reshape(len(indices))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{subject} is a damaged sparse tensor: {error}.") from None
    return array
