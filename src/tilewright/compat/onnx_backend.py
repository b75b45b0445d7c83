"""`onnx.backend`: this module is the backend, as in `onnx.backend.test.BackendTest(onnx_backend)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from tilewright.driver import compile
from tilewright.errors import InputError, TargetError
from tilewright.frontend.onnx import describe_model
from tilewright.runtime import Model
from tilewright.target import parse_target

Inputs = Mapping[str, ArrayLike] | Sequence[ArrayLike] | np.ndarray[Any, Any]


class Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._results = namedtupledict("Outputs", [spec.name for spec in model.outputs])

    def run(self, inputs: Inputs, **_: Any) -> tuple[Any, ...]:
        """`inputs` are in the model's order, or by name. The results can be indexed either way."""
        outputs = self.model.run(_by_name(inputs, [spec.name for spec in self.model.inputs]))
        return self._results(*(outputs[spec.name] for spec in self.model.outputs))

    def __reduce__(self) -> tuple[object, ...]:
        return Prepared, (self.model,)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
    """`device` is "CPU", "CUDA" or "CUDA:1". `options` are those of `tilewright.compile`."""
    # ONNX's test runner hands over its tolerances too.
    options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    return Prepared(compile(model, **{"target": _target(device), **options}))


def run_model(model: onnx.ModelProto, inputs: Inputs, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node, by the rules of `opset_version` or else of the newest opset."""
    feeds = {name: np.asarray(x) for name, x in _by_name(inputs, list(filter(None, node.input))).items()}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "node", ports, results)
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **options)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    return supports_device(device) and not describe_model(model).unsupported


def supports_device(device: str) -> bool:
    try:
        parse_target(_target(device), None)
    except TargetError:
        return False
    return True


def _target(device: str) -> str:
    match device.split(":"):
        case ["CPU"] | ["CPU", "0"]:
            return "cpu"
        case ["CUDA"]:
            return "cuda"
        case ["CUDA", ordinal] if ordinal.isdigit():
            return f"cuda -device-index={ordinal}"
    raise TargetError(f"the device is 'CPU', 'CUDA' or 'CUDA:<ordinal>', not {device!r}.")


def _by_name(inputs: Inputs, names: Sequence[str]) -> Mapping[str, ArrayLike]:
    if isinstance(inputs, Mapping):
        return inputs
    arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
    if len(arrays) != len(names):
        raise InputError(f"{len(arrays)} inputs were given for {len(names)}: {', '.join(map(repr, names))}.")
    return dict(zip(names, arrays))
