"""`tvm.relax.frontend`: ONNX, and PyTorch's exported programs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.compat.tvm import native, nd, network
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import MODELS, lacking, module_of, warn_unused


def _from_onnx(
    model: object,
    shape_dict: Mapping[str, Sequence[Any]] | None = None,
    dtype_dict: object = "float32",
    opset: int | None = None,
    keep_params_in_input: bool = False,
    sanitize_input_names: bool = True,
) -> IRModule:
    warn_unused("from_onnx", {"opset": opset}, "a model is read by the rules of its own opset.")
    return IRModule({"main": network.from_onnx(model, shape_dict, dtype_dict, keep_params_in_input)})


def _from_exported_program(
    exported_program: Any,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    run_ep_decomposition: bool = True,
    **options: object,
) -> IRModule:
    warn_unused("from_exported_program", options, "Tilewright's own front end converts the operators.")
    model: Any = native.open_model(exported_program).in_memory()  # a copy of the weights, as TVM takes
    signature = exported_program.graph_signature
    named = (*signature.inputs_to_parameters, *signature.inputs_to_buffers) if keep_params_as_input else ()
    floats = {name: x for name, x in model.weights.items() if x.dtype.name in native.FLOATS}
    weights = {name: nd.NDArray(floats[name]) for name in named if name in floats}
    rest = {name: x for name, x in model.weights.items() if name not in weights}
    model = replace(model, inputs={**model.inputs, **{name: name for name in weights}}, weights=rest)
    return IRModule({"main": network.Network(model, weights, returns_tuple=not unwrap_unit_return_tuple)})


def _from_fx(model: Any, input_info: Sequence[Any], **options: Any) -> IRModule:
    program = network.pytorch().export.export(model, network.torch_examples(input_info))
    return _from_exported_program(program, **options | {"unwrap_unit_return_tuple": True})


def detach_params(mod: IRModule) -> tuple[IRModule, dict[str, list[nd.NDArray]]]:
    weights = network.network_of(mod).weights
    return network.changed(mod, weights={}), {"main": list(weights.values())} if weights else {}


onnx = module_of("relax.frontend.onnx", from_onnx=_from_onnx)
torch = module_of(
    "relax.frontend.torch",
    "Use from_exported_program, or torch.compile(model, backend='tilewright').",
    from_exported_program=_from_exported_program,
    from_fx=_from_fx,
)
__getattr__ = lacking(__name__, MODELS)
