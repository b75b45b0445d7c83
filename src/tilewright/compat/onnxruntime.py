"""ONNX Runtime's Python interface: `import tilewright.compat.onnxruntime as ort`."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
from numpy.typing import ArrayLike

from tilewright.driver import compile
from tilewright.errors import TargetError, warn
from tilewright.frontend import Port, Source
from tilewright.frontend.onnx import describe_model, open_onnx
from tilewright.frontend.onnx.tensors import TYPE_CODES
from tilewright.runtime import TensorSpec
from tilewright.runtime.feeds import unknown_name
from tilewright.target import parse_target

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

_CPU = "CPUExecutionProvider"
_TARGETS = {
    **dict.fromkeys(("CUDAExecutionProvider", "TensorrtExecutionProvider"), "cuda"),
    **dict.fromkeys(("ROCMExecutionProvider", "MIGraphXExecutionProvider"), "rocm"),
    _CPU: "cpu",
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
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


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
        self._provider, target = _choose(providers or (), provider_options or ())
        threads = self._options.intra_op_num_threads or None
        opened = open_onnx(path_or_bytes)
        self._model = compile(opened, **{"target": target, "threads": threads, **options})
        self._described, self._metadata = describe_model(opened.proto), _metadata(opened.proto)
        self._output_names = [spec.name for spec in self._model.outputs]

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
        return _arguments(self._model.inputs, self._described.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _arguments(self._model.outputs, self._described.outputs)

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
        shape = declared[spec.name]
        if shape is None:
            shape = () if "..." in spec.shape else spec.shape
        element = onnx.TensorProto.DataType.Name(TYPE_CODES.get(spec.dtype, 0)).lower()
        arguments.append(NodeArg(spec.name, f"tensor({element})", list(shape)))
    return arguments


def _metadata(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=model.graph.doc_string,
        version=model.model_version,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )
