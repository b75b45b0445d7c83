"""Kernel calls to a program in C99, whose memory is all static: an arena for each type of element."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tilewright.codegen.c.arithmetic import C99, CArithmetic, held_as
from tilewright.codegen.c.kernel import PREAMBLE, CCode, CFunction, print_entry, print_kernel
from tilewright.codegen.function import SYMBOL
from tilewright.graph.graph import Graph, Value
from tilewright.graph.origins import refusal
from tilewright.ir.expr import Load, itemsize, op
from tilewright.ir.index import Size, Var, index, name_of, resolve, symbols
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Access, Block, Buffer, Call, access, buffer_of, flat_buffer, when
from tilewright.ir.node import Expr
from tilewright.link.calls import Constants, KernelCall, specs_of
from tilewright.link.entry import EntryBuilder, Host, Order, passed_on
from tilewright.link.memory import Planned, plan_arena
from tilewright.lower import lower
from tilewright.runtime import ENTRY, TensorSpec, allocate
from tilewright.schedule import Plan
from tilewright.target import Cpu

c_type = CArithmetic(C99).stored_type


@dataclass(frozen=True, eq=False)
class StaticProgram:
    """`source` defines `static int tw_main(const unsigned char *weights, void *const *tensors)`.

    The tensors and the result are as in `runtime/program.py`.
    """

    source: str = field(repr=False)
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    constants: NDArray[np.uint8] = field(repr=False)
    constant_types: Mapping[int, str]  # of the array that starts at each offset, in order
    arena_bytes: int
    failures: tuple[str, ...]


def link_for_c(
    graph: Graph, calls: Sequence[KernelCall], weights: Constants, cpu: Cpu, planned: Planned | None
) -> StaticProgram:
    """Raises `UnsupportedError` if a size has no bound."""
    given = [*graph.inputs, *(value for _, value in graph.outputs)]
    for name, value in (*((x.name, x) for x in graph.inputs), *graph.outputs):
        _refuse_symbolic(graph, name, [n for n in value.shape if not isinstance(n, int)])
    memory = _Memory([value.dtype for value in given])
    kernels = {call.kernel: _code_of(call).printed for call in calls}

    stored = [(value, Layout.plain(len(value.shape))) for value in passed_on(graph)]
    stored += [call.operands[-1] for call in calls]
    needs: dict[Hashable, tuple[str, Size, str]] = {
        value: (held_as(value.dtype), layout.elements(value.shape), value.name)
        for value, layout in stored
        if value not in given
    }
    for call in calls:
        for dtype, count in kernels[call.kernel].workspace.items():
            needs[call, dtype] = dtype, call.in_graph(count), call.group.output.name
    for _, count, name in needs.values():
        _refuse_symbolic(graph, name, [count] if math.isinf(index(count).range[1]) else [])

    order, starts = Order(calls), dict[Hashable, Access](zip(given, memory.tensors))
    touches = list(order.touches(graph))
    for items in touches:
        for call in [item for item in items if isinstance(item, KernelCall)]:
            items += [(call, dtype) for dtype in kernels[call.kernel].workspace]
    for dtype in dict.fromkeys(dtype for dtype, _, _ in needs.values()):
        nbytes = {
            item: max(int(index(count).range[1]), 0) * itemsize(dtype)
            for item, (kind, count, _) in needs.items()
            if kind == dtype
        }
        offsets, total = plan_arena(touches, nbytes, roomy=0)
        first = memory.take(dtype, total // itemsize(dtype))
        starts |= {item: _moved(first, at // itemsize(dtype)) for item, at in offsets.items()}

    starts |= {operand: memory.constant(operand[0].dtype, at) for operand, at in weights.offsets.items()}
    names = {text: f"{SYMBOL}{n}" for n, text in enumerate(dict.fromkeys(k.text for k in kernels.values()))}
    functions = {call: (names[kernels[call.kernel].text], kernels[call.kernel].workspace) for call in calls}
    entry = EntryBuilder(order, _StaticHost(memory, starts, functions))
    source = memory.source({names[kernel.text]: kernel for kernel in kernels.values()}, entry.whole(graph))
    types = {at: held_as(operand[0].dtype) for operand, at in weights.offsets.items()}
    failures = tuple(entry.failures)
    return StaticProgram(source, *specs_of(graph), weights.memory, types, memory.nbytes, failures)


def link_kernel_for_c(plan: Plan, sizes: Mapping[Var, int]) -> StaticProgram:
    """The kernel alone. A tensor with a layout of its own is a row of elements, as they lie in memory."""
    function, tensors = lower(plan), (*plan.kernel.inputs, *plan.kernel.outputs)
    kernel, memory = print_kernel(function), _Memory([tensor.dtype for tensor in tensors])
    workspaces = [memory.take(dtype, resolve(count, sizes)) for dtype, count in kernel.workspace.items()]
    call = Call(SYMBOL, (*memory.tensors, *workspaces, *(index(sizes[var]) for var in function.sizes)))
    specs = [
        TensorSpec(buffer.name, tuple(resolve(n, sizes) for n in shape), buffer.dtype)
        for t, buffer in zip(tensors, function.buffers)
        for shape in [t.shape if plan.layout(t) == Layout.plain(len(t.shape)) else [buffer.elements]]
    ]
    count, source = len(plan.kernel.inputs), memory.source({SYMBOL: kernel}, (call,))
    inputs, outputs = tuple(specs[:count]), tuple(specs[count:])
    return StaticProgram(source, inputs, outputs, allocate(0), {}, memory.nbytes, ())


def _refuse_symbolic(graph: Graph, name: str, sizes: Sequence[Size]) -> None:
    if unknown := symbols(*sizes):
        raise refusal(
            graph,
            unknown,
            f"the target 'c' has only static memory, but the size of {name!r} depends on "
            f"{', '.join(repr(name_of(var)) for var in unknown)}, which only a run knows. "
            "The target 'cpu' has no such limit.",
        )


def _code_of(call: KernelCall) -> CCode:
    return cast(CCode, call.kernel.code)


def _moved(element: Access, count: Size) -> Access:
    return access(element.array, [element.indices[0] + count])


class _Memory:
    """All that an entry can point to. Each place is given by its first element."""

    def __init__(self, dtypes: Iterable[str]) -> None:
        self._texts: dict[Buffer, str] = {}
        self._arenas: dict[str, Access] = {}
        self._counts: dict[str, int] = {}
        self.tensors = [self._array(t, f"(({c_type(t)} *)tensors[{n}])") for n, t in enumerate(dtypes)]

    @property
    def nbytes(self) -> int:
        return sum(count * itemsize(dtype) for dtype, count in self._counts.items())

    def constant(self, dtype: str, offset: int) -> Access:
        return self._array(dtype, f"((const {c_type(dtype)} *)(const void *)(weights + {offset}))")

    def view(self, element: Access, dtype: str) -> Access:
        """The same place, as a type that is held in such an array."""
        return _moved(self._array(dtype, self._texts[buffer_of(element)]), element.indices[0])

    def take(self, dtype: str, count: int) -> Access:
        if dtype not in self._arenas:
            self._arenas[dtype], self._counts[dtype] = self._array(dtype, f"tw_arena_{dtype}"), 0
        self._counts[dtype] += max(count, 0)
        return _moved(self._arenas[dtype], self._counts[dtype] - max(count, 0))

    def source(self, kernels: Mapping[str, CFunction], body: Block) -> str:
        """It leaves out what the entry never uses, of which a compiler would warn."""
        entry = print_entry(body, ("const unsigned char *weights", "void *const *tensors"), self._texts)
        functions = {name: kernel for name, kernel in kernels.items() if f"{name}(" in entry.text}
        functions[ENTRY] = entry
        arenas = [
            f"static {c_type(dtype)} tw_arena_{dtype}[{max(count, 1)}];"
            for dtype, count in self._counts.items()
            if f"tw_arena_{dtype}" in entry.text
        ]
        helpers = dict.fromkeys(helper for function in functions.values() for helper in function.helpers)
        texts = [function.named(name) for name, function in functions.items()]
        return "\n".join([PREAMBLE, *arenas, "", *helpers, "", *texts])

    def _array(self, dtype: str, text: str) -> Access:
        self._texts[buffer := flat_buffer("array", dtype)] = text
        return access(buffer, [0])


@dataclass(frozen=True)
class _StaticHost(Host):
    memory: _Memory
    starts: Mapping[Hashable, Access]  # of values, packed constants, and each call's workspace of each type
    functions: Mapping[KernelCall, tuple[str, Iterable[str]]]  # each one's name, and its workspaces' types

    def size_entry(self, position: int) -> Access:
        raise AssertionError("no input or output has a symbolic dimension")

    def new_cell(self) -> Access:
        return self.memory.take("int64", 1)

    def read(self, element: Load) -> Expr:
        strides = Layout.plain(len(element.indices)).strides(element.array.shape)
        start = self.memory.view(self.starts[element.array], element.dtype)
        return _moved(start, sum(i * stride for i, stride in zip(element.indices, strides)))

    def call(self, call: KernelCall) -> Block:
        name, dtypes = self.functions[call]
        operands = [self.starts[x if x in self.starts else x[0]] for x in call.operands]
        sizes = [index(call.in_graph(var)) for var in _code_of(call).function.sizes]
        return (Call(name, (*operands, *(self.starts[call, dtype] for dtype in dtypes), *sizes)),)

    def copy(self, source: Value, target: Value, nbytes: Size, offset: Size = 0) -> Block:
        start = _moved(self.starts[target], offset // itemsize(target.dtype))
        move = Call("memmove", (start, self.starts[source], index(nbytes)))
        return when(op("lt", index(0), index(nbytes)), lambda: (move,))
