"""The back end of `torch.compile`, which PyTorch finds by its entry point.

PyTorch traces the model, guards on its shapes, and undoes its mutations, and then hands over a graph of ATen
operators whose inputs include the weights. `graph.py` compiles that with the weights as constants, and
`weights.py` tells it when they have changed.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.symbolic_shapes import guard_int
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tilewright.compat.pytorch.graph import CompiledGraph
from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.frontend.pytorch.capture import operator_name
from tilewright.frontend.pytorch.decompositions import decompositions
from tilewright.runtime.feeds import unknown_name

_OPTIONS = ("target", "threads", "records", "winograd", "precision")


def backend(
    module: Any, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Errors wait for the call, since PyTorch would wrap them here, or be told to run the model itself."""
    if mode is not None:
        advice = 'Leave it out. To tune, run tw.tune on the module, and give options={"records": ...}.'
        return partial(_raise, InputError(f"mode={mode!r} is for Inductor. {advice}"))
    for name in (options or {}).keys() - set(_OPTIONS):
        return partial(_raise, unknown_name("option", name, _OPTIONS, "back end"))
    if torch.is_grad_enabled() and _needs_gradients(module):
        return partial(_raise, _for_inference_only())

    def compiled(aten: Any, _: object) -> Any:
        facts = torch._guards.TracingContext.get().fw_metadata
        fixed = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        try:
            _fix_geometry(aten)
            return make_boxed_func(CompiledGraph(aten, fixed, dict(options or {})))
        except Error as error:
            return make_boxed_func(partial(_raise, error))

    def refused(*_: object) -> Any:
        return make_boxed_func(partial(_raise, _for_inference_only()))

    compiler = aot_autograd(fw_compiler=refused, inference_compiler=compiled, decompositions=decompositions())
    found: Callable[..., Any] = compiler(module, examples)
    return found


def _fix_geometry(module: Any) -> None:
    """Windows, strides, pads, groups and filters need fixed sizes. Reading one makes PyTorch guard on it."""

    def fixed(node: Any) -> Any:
        return int(value) if isinstance(value := node.meta.get("val"), torch.SymInt) else node

    for node in module.graph.nodes:
        if re.match(r"convolution|(avg|max)_pool", operator_name(node.target)) and node.op == "call_function":
            node.args = map_arg(node.args, fixed)
        if node.target is torch.ops.aten.convolution.default:
            for size in node.args[1].meta["val"].shape:
                guard_int(size)


def _needs_gradients(module: Any) -> bool:
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    return any(torch.is_tensor(x) and x.requires_grad for x in tree_leaves(results))


def _for_inference_only() -> Error:
    return UnsupportedError(
        "this call needs gradients, and Tilewright is for inference only. Make it inside "
        "`with torch.no_grad():`, or train with another back end."
    )


def _raise(error: Error, *_: object) -> NoReturn:
    raise type(error)(str(error))
