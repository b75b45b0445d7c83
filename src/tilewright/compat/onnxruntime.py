"""ONNX Runtime's Python interface: `import tilewright.compat.onnxruntime as ort`."""

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from tilewright.driver import compile
from tilewright.errors import InputError, TargetError, warn
from tilewright.frontend import Port, Source
from tilewright.model_cache import open_cached
from tilewright.runtime import TensorSpec, engine_of, load
from tilewright.runtime.feeds import unknown_name
from tilewright.target import parse_target

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

_CPU = "CPUExecutionProvider"
_TARGETS = {
    **dict.fromkeys(("CUDAExecutionProvider", "TensorrtExecutionProvider"), "cuda"),
    **dict.fromkeys(("ROCMExecutionProvider", "MIGraphXExecutionProvider"), "rocm"),
    _CPU: "cpu",
}
# ONNX's names for types, where they are not NumPy's without the underscores.
_ELEMENTS = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    """Only the thread count has an effect. Any other attribute can be set, and changes no result."""

    intra_op_num_threads = 0
    inter_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL

    def add_session_config_entry(self, key: str, value: str) -> None:
        pass

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        pass


class RunOptions:
    pass


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """Compiles the model for the first provider that is here. `options` go to `tilewright.compile`."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._options = sess_options or SessionOptions()
        threads = self._options.intra_op_num_threads or None
        # By its name alone: people open ONNX files of any name without trusting them to run native code.
        if isinstance(path_or_bytes, str | os.PathLike) and os.fsdecode(path_or_bytes).endswith(".tw"):
            self._load(path_or_bytes, threads, options)
        else:
            self._provider, target = _choose(providers or (), provider_options or ())
            opened = open_cached(path_or_bytes)
            self._model = compile(opened, **{"target": target, "threads": threads, **options})
            self._ports, self._metadata = opened.ports(), ModelMetadata(**opened.metadata())
        self._output_names = [spec.name for spec in self._model.outputs]

    def _load(self, path: Any, threads: int | None, options: Mapping[str, Any]) -> None:
        """A compiled model runs on the kind of device that it was compiled for, whatever the providers."""
        if others := [name for name in options if name != "threads"]:
            raise InputError(f"'{path}' is already compiled, so leave out {' and '.join(others)}.")
        self._model, self._ports, self._metadata = (
            load(path, options.get("threads", threads)),
            ((), ()),
            ModelMetadata(),
        )
        kind = engine_of(self._model).program.kind
        self._provider = next((name for name, target in _TARGETS.items() if target == kind), _CPU)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        for name in output_names or ():
            if name not in self._output_names:
                raise unknown_name("output", name, self._output_names)
        outputs = self._model.run(input_feed)
        return [outputs[name] for name in output_names or self._output_names]

    def get_inputs(self) -> list[NodeArg]:
        return _arguments(self._model.inputs, self._ports[0])

    def get_outputs(self) -> list[NodeArg]:
        return _arguments(self._model.outputs, self._ports[1])

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none: an initialiser is compiled in, even if the model lists it as an input."""
        return []

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys((self._provider, _CPU)))

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata


def get_available_providers() -> list[str]:
    return [provider for provider, target in _TARGETS.items() if not _absence(target)]


def get_device() -> str:
    return "CPU" if get_available_providers() == [_CPU] else "GPU"


def set_default_logger_severity(level: int) -> None:
    pass


def _absence(target: str) -> str:
    try:
        parse_target(target)
    except TargetError as error:
        return str(error)
    return ""


def _choose(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]]) -> tuple[str, str]:
    """(provider, target). As in ONNX Runtime, one that is not there is passed over with a warning."""
    for position, provider in enumerate(providers):
        beside = options[position] if position < len(options) else {}
        name, settings = (provider, beside) if isinstance(provider, str) else provider
        if name == _CPU:
            break
        target = f"{_TARGETS.get(name)} -device-index={settings.get('device_id', 0)}"
        reason = _absence(target) if name in _TARGETS else "Tilewright has nothing like it."
        if not reason:
            return name, target
        warn(f"{name} is passed over: {reason}")
    return _CPU, "cpu"


def _arguments(specs: Sequence[TensorSpec], ports: Sequence[Port]) -> list[NodeArg]:
    """The shapes that the model declares, as ONNX Runtime gives them, or else those that we found."""
    declared, arguments = {port.name: port.dims for port in ports}, []
    for spec in specs:
        shape = declared.get(spec.name)
        if shape is None:
            shape = () if "..." in spec.shape else spec.shape
        element = _ELEMENTS.get(spec.dtype, spec.dtype.replace("_", ""))
        arguments.append(NodeArg(spec.name, f"tensor({element})", list(shape)))
    return arguments
