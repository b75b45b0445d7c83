"""The host's part of a GPU program whose launches depend on the run, as `runtime/gpu/script.py` reads it."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.assemble.cpu_host import words
from tilewright.assemble.steps import Step
from tilewright.codegen import GpuCode
from tilewright.codegen.gpu.copying import copy_grid
from tilewright.errors import UnsupportedError
from tilewright.graph.graph import Check, Value
from tilewright.ir.expr import Const, Load, Op
from tilewright.ir.index import Clamped, Compound, Index, Size, Var, index, product
from tilewright.ir.loops import Access, Block, Call, Fail, If, Let, Store, While, access
from tilewright.ir.node import Expr
from tilewright.runtime.gpu.program import Script
from tilewright.runtime.gpu.script import OPERATIONS, exchanged


@dataclass
class GpuHost:
    """`numbers` has the buffer of each value, and of each (step, temporary) of a kernel."""

    numbers: Mapping[Hashable, int]
    nbytes: Mapping[Hashable, Size]
    templates: Mapping[Step, int]  # the first of each step's launches
    deferred: Sequence[Check]
    copies: dict[tuple[int, int], int] = field(default_factory=dict)  # their launches, from the end
    names: dict[Hashable, str] = field(default_factory=dict)

    def size_entry(self, position: int) -> Access:
        self.names[cell := self.new_cell()] = exchanged(position)
        return cell

    def new_cell(self) -> Access:
        return access(words("cell"), [0])

    def on_host(self, expr: Expr) -> Expr:
        return expr

    def reserve(self, value: Hashable) -> Block:
        return () if isinstance(n := self.nbytes[value], int) else (_call("reserve", self.numbers[value], n),)

    def call(self, step: Step) -> Block:
        code = step.kernel.code
        assert isinstance(code, GpuCode)
        launches = (
            _call("launch", number, *map(step.in_graph, (*launch.grid, *launch.function.sizes)))
            for number, launch in enumerate(code.function.launches, self.templates[step])
        )
        return (*(x for buffer in code.function.temporaries for x in self.reserve((step, buffer))), *launches)

    def copy(self, source: Value, target: Value, nbytes: Size, offset: Size = 0) -> Block:
        number = self.copies.setdefault((self.numbers[source], self.numbers[target]), -1 - len(self.copies))
        return (
            _call("reserve", self.numbers[target], offset + nbytes),
            _call("launch", number, *copy_grid(nbytes), nbytes, offset),
        )

    def hand_over(self, position: int, output: Value) -> Block:
        return ()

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
                return ["sum", expr.offset, *itertools.chain(*pairs)] if expr.terms else expr.offset
        raise UnsupportedError(f"on a GPU, a size or a condition cannot be `{expr}`. Give input_shapes.")


def _call(action: str, *arguments: Size) -> Call:
    return Call(action, tuple(map(index, arguments)))
