"""What the host does in a run, as loops: it works out sizes, calls kernels, branches and repeats."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, TypeAlias

from tilewright.graph.graph import Check, ControlRegion, Effect, Graph, Value, needs
from tilewright.graph.regions import Branch, LoopRegion
from tilewright.graph.sizes import Requirement, Symbol
from tilewright.ir.expr import Load, all_of, load, op
from tilewright.ir.index import Size, Var, index
from tilewright.ir.loops import Access, Block, Fail, If, Let, Statement, Store, While, when
from tilewright.ir.node import Expr, rewriter
from tilewright.link.calls import KernelCall, plain_bytes

Action: TypeAlias = KernelCall | Effect | Check
Cells: TypeAlias = dict[Size, Access]  # where the host keeps each size that outlives a region


@dataclass(frozen=True)
class Order:
    """The order in which a graph's calls and effects run. `calls` are those of the whole model."""

    calls: Sequence[KernelCall]

    def of(self, graph: Graph) -> Iterator[Action]:
        """Each effect comes as soon as it can, which is before every call that was added after it."""
        own = {node.output for node in graph.nodes}
        if graph.parent is None:  # a pass may have given a call's output another type
            nested = {node.output for inner in graph.nested() if inner is not graph for node in inner.nodes}
            own = self._positions.keys() - nested
        calls = deque(self.calls[n] for n in sorted(self._positions[x] for x in own if x in self._positions))
        missing = own | {value for region in graph.regions for value in region.outputs}
        effects = deque((effect, needs(effect)) for effect in graph.effects)
        waiting: dict[Value, list[Check]] = {}
        for check in graph.checks:
            waiting.setdefault(check.failed, []).append(check)
        yield from (check for check in graph.checks if check.failed not in missing)
        while True:
            if effects and missing.isdisjoint(effects[0][1]):
                effect = effects.popleft()[0]
                yield effect
                made = effect.outputs if isinstance(effect, ControlRegion) else ()
            elif calls:
                made = (calls[0].group.output,)
                yield calls.popleft()
            else:
                return
            missing.difference_update(made)
            yield from (check for value in made for check in waiting.get(value, ()))

    @cached_property
    def _positions(self) -> dict[Value, int]:
        return {call.group.output: number for number, call in enumerate(self.calls)}

    def touches(self, graph: Graph) -> Iterator[list[Hashable]]:
        """What is in use at each moment. A call stands for its workspace."""
        for action in self.of(graph):
            if isinstance(action, KernelCall):
                yield [*action.group.inputs, action.group.output, action]
            elif isinstance(action, ControlRegion):
                held: list[Value] = [*needs(action), *action.outputs]
                held += [value for body in action.bodies for value in body.inputs]
                yield [*held]
                for body in action.bodies:
                    yield from self.touches(body)
                yield [*held]
            else:
                yield [action.failed] if isinstance(action, Check) else [*needs(action)]
        yield [value for _, value in graph.outputs]


def passed_on(graph: Graph) -> list[Value]:
    """The values that the host writes, by copying: those that regions carry and give."""
    regions = [region for inner in graph.nested() for region in inner.regions]
    return [value for region in regions for value in (*region.outputs, *region.bodies[0].inputs)]


class Host(Protocol):
    """How a kind of device keeps values and runs kernels."""

    def size_entry(self, position: int) -> Access:
        """One of the sizes that the program and its caller exchange."""

    def new_cell(self) -> Access:
        """An int64 that outlives a region."""

    def read(self, element: Load) -> Expr:
        """An element of a small value, from where it lies."""
        return element

    def reserve(self, value: Value) -> Block:
        return ()

    def call(self, call: KernelCall) -> Block: ...

    def copy(self, source: Value, target: Value, nbytes: Size, offset: Size = 0) -> Block:
        """It makes room in the target, whose first `offset` bytes stay."""

    def hand_over(self, position: int, output: Value) -> Block:
        """Tell the caller where an output is. Positions count the inputs too."""
        return ()

    def defers(self, check: Check) -> bool:
        """Whether the runtime looks at a check by itself, after the run."""
        return False


@dataclass
class EntryBuilder:
    order: Order
    host: Host
    failures: dict[str, int] = field(default_factory=dict)  # each message's status

    def whole(self, graph: Graph) -> Block:
        """The sizes that are exchanged are the inputs' symbols, and then the outputs' dynamic ones."""
        host = self.host
        given = dict.fromkeys(n for value in graph.inputs for n in value.shape if isinstance(n, Var))
        found = [n for _, value in graph.outputs for n in value.shape if not isinstance(n, int)]
        return (
            *(Let(var, host.size_entry(k)) for k, var in enumerate(given)),
            *self.block(graph),
            *(Store((host.size_entry(k),), (n,)) for k, n in enumerate(found, len(given))),
            *(x for k, (_, y) in enumerate(graph.outputs, len(graph.inputs)) for x in host.hand_over(k, y)),
        )

    def block(self, graph: Graph) -> Iterator[Statement]:
        for action in self.order.of(graph):
            match action:
                case KernelCall():
                    yield from self._call(action)
                case Symbol(var, expr):
                    yield Let(var, self._on_host(expr))
                case Requirement(expr, message):
                    yield from self._require(self._on_host(expr), message)
                case Check(failed, message) if not self.host.defers(action):
                    yield from self._require(self._on_host(op("not", load(failed, []))), message)
                case Branch():
                    yield from self._branch(action)
                case LoopRegion():
                    yield from self._loop(action)

    def _on_host(self, formula: Expr) -> Expr:
        return rewriter(lambda x: self.host.read(x) if isinstance(x, Load) else x)(formula)

    def _require(self, condition: Expr, message: str) -> Block:
        status = self.failures.setdefault(message, len(self.failures) + 1)
        return when(condition, tuple, lambda: (Fail(status),))

    def _call(self, call: KernelCall) -> Block:
        has_elements = all_of([op("lt", index(0), index(n)) for n in call.group.output.shape])
        return (*self.host.reserve(call.group.output), *when(has_elements, lambda: self.host.call(call)))

    def _branch(self, branch: Branch) -> Block:
        assert branch.control is not None
        cells = self._cells(branch.outputs, branch.symbols)
        arms = [
            (*self.block(body), *self._assign([value for _, value in body.outputs], branch.outputs, cells))
            for body in branch.bodies
        ]
        return (If(_is_set(branch.control), *arms), *_read(cells))

    def _loop(self, loop: LoopRegion) -> Block:
        (body,), count = loop.bodies, len(loop.inputs)
        results = [value for _, value in body.outputs]
        finals, stacks = loop.outputs[:count], loop.outputs[count:]
        trips, going = self.host.new_cell(), self.host.new_cell()
        varying, after = self._cells(body.inputs, loop.varying), self._cells(loop.outputs, loop.symbols)
        trip = (
            Let(loop.step, trips),
            *_read(varying),
            *self.block(body),
            *(x for row, stack in zip(results[count:], stacks) for x in self._push(loop, row, stack, after)),
            *(
                x
                for k, pair in enumerate(zip(results, body.inputs))
                for x in (self._append if k in loop.appended else self._replace)(*pair, varying)
            ),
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

    def _push(self, loop: LoopRegion, row: Value, stack: Value, cells: Cells) -> Iterator[Statement]:
        message = f"{loop.label}: the shape of {row.name!r} changes between trips, so it cannot be stacked."
        for n, m in zip(row.shape, stack.shape[1:]):
            if m in cells:
                same = op("or", op("eq", loop.step, index(0)), op("eq", cells[m], index(n)))
                yield from (*self._require(same, message), Store((cells[m],), (index(n),)))
        yield from self.host.copy(row, stack, plain_bytes(row), loop.step * plain_bytes(row))

    def _cells(self, values: Sequence[Value], new: frozenset[Var]) -> Cells:
        sizes = dict.fromkeys(n for value in values for n in value.shape)
        return {n: self.host.new_cell() for n in sizes if n in new}

    def _assign(
        self, sources: Sequence[Value], targets: Sequence[Value], cells: Cells
    ) -> Iterator[Statement]:
        for source, target in zip(sources, targets):
            yield from self._replace(source, target, cells)

    def _replace(self, source: Value, target: Value, cells: Cells) -> Iterator[Statement]:
        yield from self.host.copy(source, target, plain_bytes(source))
        for n, m in zip(source.shape, target.shape):
            if m in cells:
                yield Store((cells[m],), (index(n),))

    def _append(self, rows: Value, target: Value, cells: Cells) -> Iterator[Statement]:
        yield from self.host.copy(rows, target, plain_bytes(rows), plain_bytes(target))
        yield Store((cells[target.shape[0]],), (index(target.shape[0] + rows.shape[0]),))


def _read(cells: Cells) -> Block:
    return tuple(Let(var, cell) for var, cell in cells.items() if isinstance(var, Var))


def _is_set(flag: Size | Expr) -> Expr:
    return op("ne", index(flag) if isinstance(flag, int) else flag, index(0))
