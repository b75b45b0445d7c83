"""`tvm.lower` and `tvm.build`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import tilewright as tw
from tilewright import InputError, UnsupportedError
from tilewright.compat.tvm.function import IRModule, Parameter, PrimFunc, as_module
from tilewright.compat.tvm.runtime import BuiltFunction, Module
from tilewright.compat.tvm.target import Spelling, chosen
from tilewright.compat.tvm.te.schedule import Schedule
from tilewright.compat.tvm.tensor import Tensor

Buildable: TypeAlias = Schedule | PrimFunc | IRModule


def lower(
    inp: Buildable,
    args: Sequence[Parameter] | None = None,
    name: str = "main",
    binds: object = None,
    simple_mode: bool = False,
) -> IRModule:
    """A module that prints as its loops. They are always as plain as `simple_mode` asks."""
    if isinstance(inp, Schedule) and args is not None:  # scripts that only print leave some out
        given, kernel = PrimFunc(tuple(args)).tensors, inp.draft.original.kernel
        args = [*args, *(Tensor(x) for x in (*kernel.inputs, *kernel.outputs) if x not in given)]
    mod = _module(inp, args, name, binds)
    for function in mod.functions.values():
        function.by_hand()  # a refused directive is reported here, not when the module is printed
    return mod


def build(
    inputs: Buildable,
    args: Sequence[Parameter] | None = None,
    target: Spelling | None = None,
    target_host: Spelling | None = None,
    name: str = "default_function",
    binds: object = None,
) -> Module:
    """`target_host` is not needed: a GPU's kernels are launched from Python."""
    if not isinstance(inputs, Schedule) and args is not None and not isinstance(args, list | tuple):
        args, target = None, args  # since TVM dropped te schedules, the target comes second
    built = {}
    for key, function in _module(inputs, args, name, binds).functions.items():
        device = chosen(target or function.attrs.get("target")).native
        native = tw.build(function.by_hand() or function.tensors, target=device)
        named = isinstance(inputs, PrimFunc) and name != "default_function"
        symbol = name if named else function.attrs.get("global_symbol", key)
        built[symbol] = BuiltFunction(native, function.params, device)
    return Module(built)


def _module(source: Buildable, args: Sequence[Parameter] | None, name: str, binds: object) -> IRModule:
    if binds:
        raise UnsupportedError("binds is not supported: every argument is a compact row-major array.")
    if not isinstance(source, Schedule):
        if isinstance(source, PrimFunc) and args and PrimFunc(tuple(args)).tensors != source.tensors:
            raise InputError("these are not the function's own arguments, in their order. Leave them out.")
        return as_module(source)
    if args is None:
        raise InputError("a te schedule needs args, the list of the kernel's inputs and outputs.")
    return IRModule({name: PrimFunc(tuple(args), source.draft.copy())})
