"""Kernel calls to a GPU's program: numbered buffers, which intermediates share, and a script of launches."""

import typing
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import Any

from tilewright.codegen.gpu.code import GpuCode, copy_grid, copy_kernel, link_kernels
from tilewright.errors import UnsupportedError
from tilewright.graph.graph import Check, Graph, Value
from tilewright.ir.expr import Const, Load, Op
from tilewright.ir.index import Clamped, Compound, Index, Size, Var, index, known, product, typical
from tilewright.ir.loops import Access, Block, Call, Fail, If, Let, Store, While, access, flat_buffer
from tilewright.ir.node import Expr
from tilewright.link.calls import Constants, KernelCall, plain_bytes, specs_of, stored_bytes
from tilewright.link.entry import EntryBuilder, Host, Order, passed_on
from tilewright.link.memory import MemoryPlan, Planned, plan_buffers
from tilewright.link.op_counts import op_counts, spec_of
from tilewright.runtime.gpu import GpuProgram, LaunchTemplate
from tilewright.runtime.gpu.program import OPERATIONS, GpuKernelCall, Script, exchanged
from tilewright.target import Gpu


@dataclass
class GpuHost(Host):
    """Turns the host's loops into a script, as `runtime/gpu/program.py` defines it.

    `numbers` has the buffer of each value, and of each (call, temporary) of a kernel.
    """

    numbers: Mapping[Hashable, int]
    nbytes: Mapping[Hashable, Size]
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
        nbytes = self.nbytes[value]
        return () if isinstance(nbytes, int) else (_action("reserve", self.numbers[value], nbytes),)

    def call(self, call: KernelCall) -> Block:
        code = call.kernel.code
        assert isinstance(code, GpuCode)
        launches = (
            _action("launch", number, *map(call.in_graph, (*launch.grid, *launch.function.sizes)))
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
        for statement in block:
            match statement:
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
    codes = {call: typing.cast(GpuCode, call.kernel.code) for call in calls}
    given, order = (*graph.inputs, *(value for _, value in graph.outputs)), Order(calls)
    nbytes: dict[Hashable, Size] = {value: plain_bytes(value) for value in (*given, *passed_on(graph))}
    operands: dict[Hashable, list[Hashable]] = {}
    for call, code in codes.items():
        own = {(call, buffer): call.in_graph(buffer.nbytes) for buffer in code.function.temporaries}
        nbytes.update([*own.items(), (call.group.output, stored_bytes(*call.operands[-1]))])
        operands[call] = [*(x if x in packed else x[0] for x in call.operands), *own]
    touches = [operands.get(items[-1], items) for items in order.touches(graph) if items]
    guesses = {item: typical(n) for item, n in nbytes.items() if item not in given}
    homes, temporaries = plan_buffers([*touches, [check.failed for check in graph.checks]], guesses)
    if planned:
        moments = [[*operands.get(items[-1], ()), *items] for items in order.touches(graph) if items]
        planned(MemoryPlan(moments, nbytes, {}, homes))

    numbers: dict[Hashable, int] = {item: number for number, item in enumerate((*given, *packed))}
    numbers |= {item: len(given) + len(packed) + home for item, home in homes.items()}
    bound = [(code, [numbers[item] for item in operands[call]]) for call, code in codes.items()]
    program = link_kernels(bound, gpu)
    counts = (len(code.function.launches) for code in codes.values())
    templates = {call: range(*span) for call, span in zip(codes, pairwise(accumulate(counts, initial=0)))}
    host = GpuHost(numbers, nbytes, templates, graph.checks)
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
            GpuKernelCall(spec_of(call), tuple(own), tuple(host.formula(index(n)) for n in op_counts(call)))
            for call, own in templates.items()
        ),
    )
