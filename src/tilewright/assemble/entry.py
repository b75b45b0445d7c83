"""The body of a CPU program's entry function: sizes, memory, calls of kernels, branches and loops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.assemble.constants import plain_bytes
from tilewright.assemble.order import Order
from tilewright.assemble.places import Places
from tilewright.assemble.steps import Step
from tilewright.codegen import CpuCode
from tilewright.codegen.function import TENSORS
from tilewright.graph.graph import Graph, Value
from tilewright.graph.regions import Branch, Loop
from tilewright.graph.sizes import Requirement, Symbol
from tilewright.ir.expr import all_of, op
from tilewright.ir.index import Size, Var, index, symbols
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Access, Block, Call, Fail, If, Let, Statement, Store, While, access, when
from tilewright.ir.node import Expr


@dataclass
class Entry:
    order: Order
    places: Places
    constants: Mapping[tuple[Value, Layout], Access]
    failures: dict[str, int] = field(default_factory=dict)  # each message's status

    def whole(self, graph: Graph) -> Block:
        """The sizes that are exchanged are the inputs' symbols, and then the open sizes of the outputs."""
        places = self.places
        given = dict.fromkeys(n for value in graph.inputs for n in value.shape if isinstance(n, Var))
        found = [n for _, value in graph.outputs for n in value.shape if not isinstance(n, int)]
        return (
            *(Let(var, places.size_entry(k)) for k, var in enumerate(given)),
            *self.block(graph),
            *(Store((places.size_entry(k),), (n,)) for k, n in enumerate(found, len(given))),
            *(
                Store((access(TENSORS, [k]),), (places.address(value),))
                for k, (_, value) in enumerate(graph.outputs, len(graph.inputs))
                if symbols(*value.shape)
            ),
        )

    def block(self, graph: Graph) -> Iterator[Statement]:
        for action in self.order.of(graph):
            match action:
                case Step():
                    yield from self._step(action)
                case Symbol(var, expr):
                    yield Let(var, self.places.on_host(expr))
                case Requirement(expr, message):
                    yield from self._require(self.places.on_host(expr), message)
                case Branch():
                    yield from self._branch(action)
                case Loop():
                    yield from self._loop(action)

    def _require(self, condition: Expr, message: str) -> Block:
        status = self.failures.setdefault(message, len(self.failures) + 1)
        return when(condition, tuple, lambda: (Fail(status),))

    def _step(self, step: Step) -> Block:
        places, code, output = self.places, step.kernel.code, step.group.output
        assert isinstance(code, CpuCode)
        operands = [self.constants[x] if x in self.constants else places.start(x[0]) for x in step.operands]
        sizes = [index(step.in_graph(var)) for var in code.function.sizes]
        call = (
            *places.reserve(step),
            *places.reserve_scratch(step.in_graph(code.code.scratch_bytes)),
            Call(code.object[0], (*operands, places.start(step), *sizes)),
        )
        has_elements = all_of([op("lt", index(0), index(n)) for n in output.shape])
        return (*places.reserve(output), *when(has_elements, lambda: call))

    def _branch(self, branch: Branch) -> Block:
        assert branch.control is not None
        cells = self._cells(branch.outputs, branch.symbols)
        arms = [
            (*self.block(body), *self._assign([value for _, value in body.outputs], branch.outputs, cells))
            for body in branch.bodies
        ]
        return (If(_is_set(branch.control), *arms), *_read(cells))

    def _loop(self, loop: Loop) -> Block:
        (body,), count = loop.bodies, len(loop.inputs)
        results = [value for _, value in body.outputs]
        finals, stacks = loop.outputs[:count], loop.outputs[count:]
        trips, going = self.places.new_cell(), self.places.new_cell()
        varying, after = self._cells(body.inputs, loop.varying), self._cells(loop.outputs, loop.symbols)
        trip = (
            Let(loop.step, trips),
            *_read(varying),
            *self.block(body),
            *(x for row, stack in zip(results[count:], stacks) for x in self._push(loop, row, stack, after)),
            *self._assign(results[:count], body.inputs, varying),
            Store((trips, going), (loop.step + 1, index(loop.again))),
        )
        limit = [] if loop.control is None else [op("lt", trips, index(loop.control))]
        lengths = {n for stack in stacks if (n := stack.shape[0]) in after}
        return (
            *(Store((cell,), (index(0),)) for cell in (trips, *after.values())),
            Store((going,), (index(loop.going),)),
            *self._assign(loop.inputs, body.inputs, varying),
            While(all_of([_is_set(going), *limit]), trip),
            *_read(varying),
            *self._assign(body.inputs, finals, after),
            *(Store((after[n],), (trips,)) for n in lengths),
            *_read(after),
        )

    def _push(
        self, loop: Loop, row: Value, stack: Value, cells: Mapping[Size, Access]
    ) -> Iterator[Statement]:
        message = f"{loop.label}: the shape of {row.name!r} changes between trips, so it cannot be stacked."
        for n, m in zip(row.shape, stack.shape[1:]):
            if m in cells:
                same = op("or", op("eq", loop.step, index(0)), op("eq", cells[m], index(n)))
                yield from (*self._require(same, message), Store((cells[m],), (index(n),)))
        yield from self.places.copy(row, stack, plain_bytes(row), loop.step * plain_bytes(row))

    def _cells(self, values: Sequence[Value], new: frozenset[Var]) -> dict[Size, Access]:
        return {
            n: self.places.new_cell() for n in dict.fromkeys(n for x in values for n in x.shape) if n in new
        }

    def _assign(
        self, sources: Sequence[Value], targets: Sequence[Value], cells: Mapping[Size, Access]
    ) -> Iterator[Statement]:
        for source, target in zip(sources, targets):
            yield from self.places.copy(source, target, plain_bytes(source))
            yield from (
                Store((cells[m],), (index(n),)) for n, m in zip(source.shape, target.shape) if m in cells
            )


def _read(cells: Mapping[Size, Access]) -> Block:
    return tuple(Let(var, cell) for var, cell in cells.items() if isinstance(var, Var))


def _is_set(flag: Size | Expr) -> Expr:
    return op("ne", index(flag) if isinstance(flag, int) else flag, index(0))
