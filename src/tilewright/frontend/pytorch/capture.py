"""From PyTorch's objects to ours: FX graphs as plain data, and tensors as arrays that share memory."""

import operator
import re
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import numpy as np
import torch
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from tilewright.errors import UnsupportedError, printable
from tilewright.frontend.pytorch.aten import AtenCall, AtenGraph, Number, Ref, TensorType

_TOLD_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_TOLD_BY_THE_RESULT |= {"requires_grad"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_NUMBERS = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


def operator_name(target: Any) -> str:
    is_operator = isinstance(target, torch._ops.OpOverload)
    return str(target).removeprefix("aten.") if is_operator else str(getattr(target, "__name__", target))


def captured(module: Any) -> AtenGraph:
    """`module` is an FX graph of ATen operators with no mutation, whose nodes have example values."""
    found: dict[Any, Any] = {}
    inputs, constants, examples = dict[str, Any](), dict[str, Any](), dict[Any, int]()
    calls: list[AtenCall] = []
    for node in module.graph.nodes:
        value = node.meta.get("val")
        for size in (n for x in _listed(value) for n in (x.shape if torch.is_tensor(x) else [x])):
            if isinstance(size, torch.SymInt) and size.node.hint is not None:
                examples[size.node.expr] = int(size.node.hint)
        if node.op == "output":
            return AtenGraph(inputs, calls, _plain(_listed(node.args[0]), found), constants, examples)
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            if not torch.is_tensor(held):
                found[node] = captured(held)
                continue
            with unset_fake_temporarily():
                constants[node.name], value = as_array(held).copy(), held
        kind = None if isinstance(value, list | tuple) else _type_of(value)
        found[node] = Ref(node.name, 0, kind) if isinstance(kind, TensorType) else kind or value
        if node.op == "placeholder":
            _check_device(value)
            inputs[node.name] = kind
        elif node.target is operator.getitem and isinstance(kind, TensorType):
            found[node] = Ref(node.args[0].name, node.args[1], kind)
        elif node.op == "call_function" and _does_work(node):
            calls.append(_call(node, found))
    raise AssertionError("every graph ends in its output")


def _does_work(node: Any) -> bool:
    """Arithmetic on sizes does none, since each of its results has a formula."""
    if not isinstance(node.target, torch._ops.OperatorBase):
        return any(map(torch.is_tensor, _listed(node.meta.get("val"))))
    return not operator_name(node.target).startswith("sym_")


def _call(node: Any, found: dict[Any, Any]) -> AtenCall:
    arguments, keywords, name = list(node.args), dict(node.kwargs), operator_name(node.target)
    if isinstance(node.target, torch._ops.OpOverload):
        for parameter in node.target._schema.arguments[len(arguments) :]:
            value = keywords.pop(parameter.name, parameter.default_value)
            if not parameter.kwarg_only:
                arguments.append(value)
            elif parameter.name not in _TOLD_BY_THE_RESULT:
                keywords[parameter.name] = value
    operand_type = ""
    if name.partition(".")[0] in _COMPARISONS:
        operands = map_arg(arguments[:2], lambda x: x.meta["val"])
        stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
        operand_type = type_name(torch.result_type(*(stand_ins.get(type(x), x) for x in operands)))
    results = [_type_of(x) for x in _listed(node.meta.get("val"))]
    plain = {key: _plain(x, found) for key, x in keywords.items()}
    return AtenCall(node.name, name, _plain(arguments, found), plain, results, operand_type, _label(node))


def _label(node: Any) -> str:
    own = node.target if isinstance(node.target, torch._ops.OpOverload) else operator_name(node.target)
    called = node.meta.get("original_aten") or own
    text = str(own) if str(called) == str(own) else f"{called} (by way of {own})"
    places = re.findall(r'File "(?:[^"]*/)?([^"/]*)", line (\d+)', node.meta.get("stack_trace") or "")
    return printable(f"{text} at {':'.join(places[-1])}" if places else text)


def _plain(argument: Any, found: dict[Any, Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(x, found) for x in argument]
    if isinstance(argument, torch.fx.Node):
        return found[argument]
    if isinstance(argument, torch.dtype | torch.device | torch.layout | torch.memory_format):
        return type_name(argument)
    return _type_of(argument) if type(argument) in _NUMBERS else argument


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _type_of(value: Any) -> TensorType | Number | None:
    if type(value) in _NUMBERS:
        return Number(_NUMBERS[type(value)], value.node.expr)
    if not torch.is_tensor(value):
        return None
    _check_usable(value)
    dims = tuple(n if isinstance(n, int) else n.node.expr for n in value.shape)
    return TensorType(type_name(value.dtype), dims, memory_order(value))


def memory_order(tensor: Any) -> tuple[int, ...] | None:
    """Nothing here may ask of a symbol what would make PyTorch guard on it."""
    sizes, strides, inner_first, step = tensor.shape, tensor.stride(), list[int](), 1
    while left := [d for d in reversed(range(tensor.ndim)) if d not in inner_first]:
        fitting = (d for d in left if statically_known_true(strides[d] == step))
        single = (d for d in left if statically_known_true(sizes[d] == 1))
        if (axis := next(fitting, next(single, None))) is None:
            return None
        inner_first.append(axis)
        step = step * sizes[axis]
    order = tuple(reversed(inner_first))
    long = [d for d in order if not statically_known_true(sizes[d] == 1)]
    if not statically_known_true(tensor.storage_offset() == 0):
        return None
    return tuple(range(tensor.ndim)) if long == sorted(long) else order


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _check_usable(tensor: Any) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
        kind = type_name(tensor.dtype if tensor.layout == torch.strided else tensor.layout)
        raise UnsupportedError(f"{kind} tensors are not supported. Use dense tensors of real numbers.")


def _check_device(value: Any) -> None:
    if torch.is_tensor(value) and value.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(
            f"a tensor is on {value.device}. Move the model and its inputs to the CPU, with .cpu()."
        )


def as_array(tensor: Any) -> NDArray[Any]:
    """The same memory, if it is the host's. NumPy's DLPack lacks narrow floats, so they cross as integers."""
    _check_usable(tensor)
    _check_device(tensor)
    tensor = tensor.detach().resolve_neg().cpu()
    if not (tensor.is_floating_point() and tensor.itemsize <= 2):
        return np.from_dlpack(tensor)
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return np.from_dlpack(bits).view(type_name(tensor.dtype))


def as_tensor(array: NDArray[Any]) -> Any:
    """The same memory."""
    if "float" not in array.dtype.name or array.itemsize > 2:
        return torch.from_dlpack(array)
    return torch.from_dlpack(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))
