"""The settings of a session and of a run. One that could change no result is kept, and has no effect."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.compat.onnxruntime.capi.onnxruntime_pybind11_state import as_also
from tilewright.errors import InputError, warn


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    def __init__(self, *settings: object) -> None:
        self.settings = settings


@dataclass(eq=False)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _by_name: dict[str, int] = field(default_factory=dict, repr=False)
    _by_denotation: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    _external: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, repr=False)
    _providers: dict[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    _libraries: list[str] = field(default_factory=list, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._external |= zip(names, map(np.asarray, values), strict=True)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(buffer)[:length]

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        self._providers[name] = dict(options)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> None:
        """It is not loaded. A model that uses its operators is refused by their names."""
        self._libraries.append(path)

    def set_provider_selection_policy(self, policy: object) -> None:
        pass

    def set_load_cancellation_flag(self, is_cancelled: bool) -> None:
        pass


@dataclass(eq=False)
class RunOptions:
    """`terminate` fails a run as it starts or ends. Native code is not interrupted."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def snapshot(options: Any) -> SessionOptions:
    """A copy that later changes do not reach. Of ONNX Runtime's own class, only the fields can be read."""
    found = SessionOptions()
    if not isinstance(options, SessionOptions | None):
        warn(
            "these options are ONNX Runtime's own, so any weights, sizes and entries that were added to them "
            "are not seen. Make them after install(), or from tilewright.compat.onnxruntime."
        )
    for name, default in vars(found).copy().items():
        value = getattr(options, name, default)
        setattr(found, name, value.copy() if isinstance(value, dict | list) else value)
    return found


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise as_also(InputError(f"the options have no entry {key!r}."), RuntimeError)
    return entries[key]
