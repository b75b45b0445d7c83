"""Kernel calls to a GPU's program: numbered buffers, which intermediates share, and a script of launches."""

import functools
import typing
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import Any

from tilewright.codegen.gpu.code import GpuCode, copy_grid, copy_kernel, link_kernels
from tilewright.errors import UnsupportedError
from tilewright.graph.graph import Check, Graph, State, Value, needs
from tilewright.ir.bounds import remainders
from tilewright.ir.expr import Const, Load, Op, itemsize
from tilewright.ir.index import (
    Clamped,
    Compound,
    Index,
    Size,
    Var,
    index,
    known,
    product,
    resolve,
    size,
    symbols,
    typical,
)
from tilewright.ir.loops import Access, Block, Call, Fail, If, Let, Store, While, access, flat_buffer
from tilewright.ir.node import Expr
from tilewright.link.calls import Constants, KernelCall, plain_bytes, specs_of, stored_bytes
from tilewright.link.entry import EntryBuilder, Host, Order, passed_on
from tilewright.link.memory import MemoryPlan, Planned, plan_buffers
from tilewright.link.op_counts import op_counts, spec_of
from tilewright.runtime.gpu import GpuProgram, LaunchTemplate
from tilewright.runtime.gpu.program import OPERATIONS, GpuKernelCall, Script, exchanged
from tilewright.target import Gpu

_ALIGNMENT = 16  # bytes, of each operand of a kernel


@dataclass
class GpuHost(Host):
    """Turns the host's loops into a script, as `runtime/gpu/program.py` defines it.

    `numbers` has the buffer of each value, and of each (call, temporary) of a kernel. A value that lies
    in the state has no buffer of its own: `starts` has the sizes that tell each call's kernel where it is.
    """

    numbers: Mapping[Hashable, int]
    nbytes: Mapping[Hashable, Size]
    codes: Mapping[KernelCall, GpuCode]
    starts: Mapping[KernelCall, Mapping[Var, Size]]
    templates: Mapping[KernelCall, range]  # of each call's launches
    deferred: Sequence[Check]
    copies: dict[tuple[int, int], int] = field(default_factory=dict)  # their templates, from the end
    names: dict[Hashable, str] = field(default_factory=dict)

    def size_entry(self, position: int) -> Access:
        self.names[cell := self.new_cell()] = exchanged(position)
        return cell

    def new_cell(self) -> Access:
        return access(flat_buffer("cell", "int64"), [0])

    def reserve(self, value: Hashable) -> Block:
        nbytes = self.nbytes.get(value, 0)
        return () if isinstance(nbytes, int) else (_action("reserve", self.numbers[value], nbytes),)

    def call(self, call: KernelCall) -> Block:
        if not call.gemv:
            return self._launches(call)
        return (If(call.gemv.applies, self._launches(call.gemv), self._launches(call)),)

    def _launches(self, call: KernelCall) -> Block:
        code, starts = self.codes[call], self.starts.get(call, {})

        def in_graph(n: Size) -> Size:
            return starts[n] if isinstance(n, Var) and n in starts else call.in_graph(n)

        launches = (
            _action("launch", number, *map(in_graph, (*launch.grid, *launch.function.sizes)))
            for number, launch in zip(self.templates[call], code.function.launches)
        )
        return (*(x for buffer in code.function.temporaries for x in self.reserve((call, buffer))), *launches)

    def copy(self, source: Value, target: Value, nbytes: Size, offset: Size = 0) -> Block:
        number = self.copies.setdefault((self.numbers[source], self.numbers[target]), -1 - len(self.copies))
        return (
            _action("reserve", self.numbers[target], offset + nbytes),
            _action("launch", number, *copy_grid(nbytes), nbytes, offset),
        )

    def defers(self, check: Check) -> bool:
        return check in self.deferred

    def script(self, block: Block) -> Script:
        found: list[Any] = []
        reserved: set[Call] = set()
        for statement in block:
            match statement:
                case Call("reserve") if statement in reserved:  # as it is for each layer after the first
                    pass
                case Let(var, value):
                    found.append(["let", self.formula(var), self.formula(value)])
                case Store(cells, values):
                    found += [["let", *map(self.formula, pair)] for pair in zip(cells, values)]
                case If(condition, body, otherwise):
                    found.append(["if", self.formula(condition), self.script(body), self.script(otherwise)])
                case While(condition, body):
                    found.append(["while", self.formula(condition), self.script(body)])
                case Fail(status):
                    found.append(["fail", status])
                case Call(action, arguments):
                    found.append([action, *map(self.formula, arguments)])
                    reserved.add(statement)
        return found

    def formula(self, expr: Expr) -> Any:
        match expr:
            case Var() | Access():
                return self.names.setdefault(expr, f"v{len(self.names)}")
            case Const():
                return ["cast", expr.dtype, expr.value]
            case Load(array=Value() as value):
                strides = (product(value.shape[d + 1 :]) for d in range(len(value.shape)))
                at = sum((i * stride for i, stride in zip(expr.indices, strides)), index(0))
                return ["read", value.dtype, self.numbers[value], self.formula(at)]
            case Op(name=name) if name in OPERATIONS:
                return [name, expr.dtype, *map(self.formula, expr.args)]
            case Compound(kind=kind):
                return [kind, "size", *map(self.formula, expr.args)]
            case Index() if not isinstance(expr, Clamped):
                pairs = ((scale, self.formula(atom)) for atom, scale in expr.terms.items())
                return ["sum", expr.offset, *chain(*pairs)] if expr.terms else expr.offset
        raise UnsupportedError(f"on a GPU, a size or a condition cannot be `{expr}`. Give input_shapes.")


def _action(name: str, *arguments: Size) -> Call:
    return Call(name, tuple(map(index, arguments)))


def link_for_gpu(
    graph: Graph, calls: Sequence[KernelCall], constants: Constants, gpu: Gpu, planned: Planned | None = None
) -> GpuProgram:
    weights, packed = constants
    versions = {call: [x for x in (call, call.gemv) if x] for call in calls}
    codes = {x: typing.cast(GpuCode, x.kernel.code) for call in calls for x in versions[call]}
    starts = _shift_into_state(graph, versions, codes)
    places = graph.state.places if graph.state else {}
    given, order = (*graph.inputs, *(value for _, value in graph.outputs)), Order(calls)
    nbytes: dict[Hashable, Size] = {value: plain_bytes(value) for value in (*given, *passed_on(graph))}
    operands: dict[Hashable, list[Hashable]] = {}
    used: dict[Hashable, list[Hashable]] = {}  # by either version of a call
    for call in calls:
        nbytes[call.group.output] = stored_bytes(*call.operands[-1])
        for version in versions[call]:
            own = {(version, x): version.in_graph(x.nbytes) for x in codes[version].function.temporaries}
            nbytes.update(own.items())
            operands[version] = [*(x if x in packed else x[0] for x in call.operands), *own]
        used[call] = [item for version in versions[call] for item in operands[version]]
    nbytes = {item: n for item, n in nbytes.items() if item not in places}
    touches = [used.get(items[-1], items) for items in order.touches(graph) if items]
    guesses = {item: typical(n) for item, n in nbytes.items() if item not in given}
    homes, temporaries = plan_buffers([*touches, [check.failed for check in graph.checks]], guesses)
    if planned:
        moments = [[*used.get(items[-1], ()), *items] for items in order.touches(graph) if items]
        planned(MemoryPlan(moments, nbytes, {}, homes))

    numbers: dict[Hashable, int] = {item: number for number, item in enumerate((*given, *packed))}
    numbers |= {item: len(given) + len(packed) + home for item, home in homes.items()}
    if graph.state:
        numbers.update(dict.fromkeys(places, numbers[graph.state.holder]))
    bound = [(code, [numbers[item] for item in operands[call]]) for call, code in codes.items()]
    program = link_kernels(bound, gpu)
    counts = (len(code.function.launches) for code in codes.values())
    templates = {call: range(*span) for call, span in zip(codes, pairwise(accumulate(counts, initial=0)))}
    host = GpuHost(numbers, nbytes, codes, starts, templates, graph.checks)
    entry = EntryBuilder(order, host)
    script = host.script(entry.whole(graph))
    copies = [LaunchTemplate(len(program.kernels), pair, 2) for pair in reversed(host.copies)]
    least = [0] * len(temporaries)  # the script reserves more for tensors with dynamic shapes
    for item, home in homes.items():
        if isinstance(n := nbytes[item], int):
            least[home] = max(least[home], n)
    inputs, outputs = specs_of(graph)
    return replace(
        program,
        kernels=(*program.kernels, copy_kernel(gpu)) if copies else program.kernels,
        templates=(*program.templates, *copies),
        script=script,
        inputs=inputs,
        outputs=outputs,
        constants=weights,
        constant_spans=tuple((start, known(stored_bytes(*operand))) for operand, start in packed.items()),
        temporaries=tuple(least),
        failures=tuple((numbers[check.failed], check.message) for check in graph.checks),
        refusals=tuple(entry.failures),
        steps=tuple(
            GpuKernelCall(
                spec_of(call),
                tuple(number for version in versions[call] for number in templates[version]),
                tuple(host.formula(index(n)) for n in op_counts(call)),
            )
            for call in calls
        ),
        language=graph.language,
        state_slots=_slots(graph.state) if graph.state else (),
    )


def _shift_into_state(
    graph: Graph, versions: Mapping[KernelCall, list[KernelCall]], codes: dict[KernelCall, GpuCode]
) -> dict[KernelCall, dict[Var, Size]]:
    """Replace the code of each call that touches the state. Returns the values of the sizes that it gains."""
    if not graph.state:
        return {}
    places, shifted, starts = graph.state.places, functools.cache(GpuCode.shifted), {}
    if any(value in places for inner in graph.nested() for x in inner.effects for value in needs(x)):
        raise UnsupportedError(
            "on a GPU, a branch, a loop or a size cannot use a cache. Use the target 'cpu'."
        )
    for call, both in versions.items():
        inside = {k: value for k, (value, _) in enumerate(call.operands) if value in places}
        if any(remainders(index(places[value]), _ALIGNMENT) != {0} for value in inside.values()):
            raise UnsupportedError(
                f"on a GPU, each token must take a multiple of {_ALIGNMENT} bytes of each cache. "
                "Use the target 'cpu'."
            )
        for version in both if inside else ():
            codes[version], offsets = shifted(codes[version], tuple(inside))
            starts[version] = {
                offsets[k]: size(index(places[x]) // itemsize(x.dtype)) for k, x in inside.items()
            }
    return starts


def _slots(state: State) -> tuple[int, ...]:
    """Only a state whose capacity is the caller's choice can move into a larger one."""
    if isinstance(capacity := state.holder.shape[0], int):
        return ()
    places = state.places.values()
    return tuple(sorted({resolve(x, {var: int(var is capacity) for var in symbols(x)}) for x in places}))
