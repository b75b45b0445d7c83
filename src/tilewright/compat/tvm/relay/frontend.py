"""`tvm.relay.frontend`: ONNX and TorchScript."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tilewright import UnsupportedError
from tilewright.compat.tvm import nd, network
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import lacking, warn_unused

Imported: TypeAlias = tuple[IRModule, dict[str, nd.NDArray]]


def from_onnx(
    model: object,
    shape: Mapping[str, Sequence[Any]] | None = None,
    dtype: object = "float32",
    opset: int | None = None,
    freeze_params: bool = True,
    **options: object,
) -> Imported:
    warn_unused("from_onnx", {"opset": opset, **options}, "a model is read by the rules of its own opset.")
    main = network.from_onnx(model, shape, dtype, weights_as_inputs=not freeze_params)
    return IRModule({"main": main}), dict(main.weights)


def from_pytorch(
    script_module: Any,
    input_infos: Sequence[tuple[str, Any]],
    default_dtype: str = "float32",
    **options: object,
) -> Imported:
    """By way of PyTorch's own exporter of TorchScript to ONNX."""
    warn_unused("from_pytorch", options, "PyTorch's ONNX exporter converts the operators.")
    examples, file = network.torch_examples((info for _, info in input_infos), default_dtype), io.BytesIO()
    names = [name for name, _ in input_infos]
    # Weights stay apart, even those that are equal or could be folded, so that each is one of the params.
    apart = {"do_constant_folding": False, "keep_initializers_as_inputs": True}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        warnings.filterwarnings("ignore", "no signature found")
        try:
            network.pytorch().onnx.export(
                script_module, examples, file, input_names=names, dynamo=False, **apart
            )
        except RuntimeError as error:
            raise UnsupportedError(
                f"PyTorch cannot convert the TorchScript to ONNX: {error}\n"
                "  Give the module itself to tw.compile, with example_inputs."
            ) from error
    return from_onnx(file.getvalue(), freeze_params=False)


__getattr__ = lacking(__name__, "Export the model to ONNX, and use from_onnx.")
