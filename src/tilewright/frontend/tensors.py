"""ONNX's element types and stored tensors, as NumPy's."""

from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir.expr import DTYPES

_TYPES = tuple(name for name in DTYPES if name != "float16")

_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()} | {
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.DOUBLE: "float64",
}


def type_name(code: int) -> str:
    return str(_NAMES.get(code, f"type {code}"))


def supported_type(name: str, subject: str) -> str:
    if name == "undefined":
        raise ModelError(f"{subject} has no element type.")
    if name not in _TYPES:
        raise UnsupportedError(f"{subject} is {name}. The supported types are: {', '.join(_TYPES)}.")
    return name


def array_of(tensor: onnx.TensorProto, subject: str) -> NDArray[Any]:
    supported_type(type_name(tensor.data_type), subject)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ModelError(f"{subject} is in an external file that was not loaded. Pass the model's path.")
    try:
        array = numpy_helper.to_array(tensor)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{subject} is damaged: {error}.") from None
    if array.shape != tuple(tensor.dims):
        raise ModelError(f"{subject} is damaged: {list(tensor.dims)} is not a shape.")
    return array
