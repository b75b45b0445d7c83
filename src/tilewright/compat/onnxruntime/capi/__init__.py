"""Where programs look for ONNX Runtime's exceptions."""

from tilewright.compat.onnxruntime.capi import onnxruntime_pybind11_state

_pybind_state = onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
