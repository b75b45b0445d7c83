"""`tvm.relay`: import a model, and build it. A model cannot be written or edited in Relay itself."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tilewright.compat.tvm import nd
from tilewright.compat.tvm.executor import Library, VirtualMachine
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import MODELS, lacking, module_of, settings, warn_unused
from tilewright.compat.tvm.nd import load_param_dict, save_param_dict
from tilewright.compat.tvm.network import Network, Params, changed, network_of
from tilewright.compat.tvm.relay import frontend, testing
from tilewright.compat.tvm.target import Spelling
from tilewright.compat.tvm.transform import FIXED, Pass, part_of_every_build

__all__ = ["build", "create_executor", "frontend", "load_param_dict", "save_param_dict", "testing"]


def build(
    ir_mod: IRModule | Network,
    target: Spelling | None = None,
    target_host: Spelling | None = None,
    params: Params = None,
    mod_name: str = "default",
    **options: object,
) -> Library:
    warn_unused("relay.build", options, "there is one runtime. For a C library, use tw.export.")
    return Library.of(network_of(ir_mod, params), target)


def create_executor(
    kind: str = "debug",
    mod: Any = None,
    device: nd.Device | None = None,
    target: Spelling = "llvm",
    params: Params = None,
) -> SimpleNamespace:
    """Every `kind` compiles the model."""

    def evaluate(expr: Any = None) -> Callable[..., Any]:
        library = build(expr or mod, target, params=params)
        return VirtualMachine(library, device or nd.device(target)).run

    return SimpleNamespace(evaluate=evaluate)


def _compile_for_vm(mod: IRModule, *args: Any, **options: Any) -> Library:
    return build(mod, *args, **options)


def _to_mixed_precision(mixed_precision_type: str = "float16", missing_op_mode: int = 1) -> Pass:
    return lambda mod: changed(mod, precision=mixed_precision_type)


Function, bind_params_by_name, build_module = Network, network_of, sys.modules[__name__]
op = module_of("relay.op", MODELS, get=str)
vm = module_of("relay.vm", compile=_compile_for_vm)
backend = module_of("relay.backend", vm=vm, **settings("Executor", "Runtime"))
transform = module_of(
    "relay.transform",
    FIXED,
    ToMixedPrecision=_to_mixed_precision,
    **part_of_every_build(
        *("AlterOpLayout", "CanonicalizeOps", "CombineParallelBatchMatmul", "CombineParallelDense"),
        *("ConvertLayout", "DeadCodeElimination", "DynamicToStatic", "EliminateCommonSubexpr"),
        *("FoldConstant", "FoldScaleAxis", "FuseOps", "InferType", "RemoveUnusedFunctions"),
        *("SimplifyExpr", "SimplifyInference"),
    ),
)
__getattr__ = lacking(__name__, MODELS, {"quantize": "Quantise the ONNX model, or see docs/precision.md."})
