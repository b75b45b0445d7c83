"""ONNX Runtime's Python interface. Import it in that package's place, or `install()` it under its name."""

from tilewright import __version__ as _own_version
from tilewright.compat.onnxruntime import capi
from tilewright.compat.onnxruntime.binding import IOBinding, OrtDevice, OrtValue
from tilewright.compat.onnxruntime.installing import install
from tilewright.compat.onnxruntime.native import ModelMetadata, NodeArg
from tilewright.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    RunOptions,
    SessionOptions,
)
from tilewright.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tilewright.compat.onnxruntime.session import InferenceSession

__version__ = "1.32.0"  # of the interface that it follows


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"ORT Build Info: Tilewright {_own_version}"


def set_default_logger_severity(level: int) -> None:
    """Tilewright logs through `logging`."""


def _without_effect(*arguments: object, **keywords: object) -> None:
    """Accepted, since it changes no result."""


create_and_register_allocator = create_and_register_allocator_v2 = _without_effect
disable_telemetry_events = enable_telemetry_events = preload_dlls = _without_effect
set_default_logger_verbosity = set_global_thread_pool_sizes = set_seed = _without_effect

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
