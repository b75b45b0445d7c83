"""What stands for a Relay or Relax function: an imported model, with what passes have since asked for."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from tilewright import InputError, UnsupportedError
from tilewright.compat.tvm import native, nd
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import MODELS, absent
from tilewright.compat.tvm.history import applied_records

Params: TypeAlias = Mapping[str, Any] | None

_RESIZES = ("Resize", "Upsample")  # whose floats decide shapes, and so are no weights


@dataclass(frozen=True, eq=False)
class Network:
    """Weights that a script holds as `params` are inputs of the `source`, until they are bound."""

    source: Any  # what `tw.compile` takes
    weights: Mapping[str, nd.NDArray] = field(default_factory=dict)
    bound: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    precision: str = "float32"
    records: native.RecordsSnapshot | None = None
    returns_tuple: bool = False  # even of one output

    def bind(self, params: Params) -> Network:
        given = {name: nd.array(x).data for name, x in (params or {}).items()}
        return replace(self, bound={**self.bound, **given})

    def options(self) -> native.Options:
        records = self.records or applied_records()
        return native.Options(records=records, precision=self.precision, input_values=self.bound)

    def script(self, show_meta_data: bool = False) -> str:
        """The graph, in Tilewright's notation."""
        return str(native.open_model(self.source).to_graph(None, self.bound))

    __str__ = astext = script

    def show(self) -> None:
        print(self)

    def __getattr__(self, name: str) -> Any:
        absent("a model's Function", name, "A model cannot be edited here. Change it before importing it.")


def network_of(mod: IRModule | Network, params: Params = None) -> Network:
    found = mod.functions.get("main") if isinstance(mod, IRModule) else mod
    if not isinstance(found, Network):
        raise InputError(f"expected the module of a model, not a {type(found).__name__}. {MODELS}")
    return found.bind(params)


def changed(mod: IRModule | Network, params: Params = None, **fields: Any) -> IRModule:
    return IRModule({"main": replace(network_of(mod, params), **fields)})


def from_onnx(
    model: object, shapes: Mapping[str, Sequence[Any]] | None, dtypes: object, weights_as_inputs: bool
) -> Network:
    """As in TVM, `shapes` replace those that the model declares."""
    proto = native.self_contained(native.read_model(model))
    graph, weights = proto.graph, {}
    inputs = {x.name: x for x in graph.input}
    for name, shape in (shapes or {}).items():
        if name not in inputs:
            raise native.unknown_name("input", name, inputs)
        dims = [n if n is None or isinstance(n, str) else int(n) for n in shape]
        inputs[name].CopyFrom(onnx.helper.make_tensor_value_info(name, _element(inputs[name]), dims))
    for name, dtype in dtypes.items() if isinstance(dtypes, Mapping) else ():
        if name in inputs and onnx.helper.tensor_dtype_to_np_dtype(_element(inputs[name])) != dtype:
            raise UnsupportedError(f"{name!r} cannot become {dtype}. Export the model with that type.")
    sizes = {name for node in graph.node if node.op_type in _RESIZES for name in node.input}
    for tensor in list(graph.initializer) if weights_as_inputs else ():
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype.name in native.FLOATS and array.ndim and tensor.name not in sizes:
            weights[tensor.name] = nd.array(array)
            if tensor.name not in inputs:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, array.shape)
                )
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name in weights:
            del graph.initializer[at]
    graph.input.sort(key=lambda x: x.name in weights)
    return Network(proto, {x.name: weights[x.name] for x in graph.input if x.name in weights})


def _element(port: onnx.ValueInfoProto) -> int:
    return port.type.tensor_type.elem_type


def pytorch() -> Any:
    if not importlib.util.find_spec("torch"):
        raise UnsupportedError(
            f"only PyTorch reads this model. Install it with {native.install_command('torch')}."
        )
    return importlib.import_module("torch")


def torch_examples(infos: Iterable[Any], dtype: str = "float32") -> tuple[Any, ...]:
    """From a shape, or a shape and a type, for each input."""
    typed = (info if len(info) == 2 and isinstance(info[1], str) else (info, dtype) for info in infos)
    return tuple(pytorch().from_numpy(np.ones(tuple(shape), element)) for shape, element in typed)
