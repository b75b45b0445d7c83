"""Branches and loops: regions of a graph that the host runs, with no Python between their kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.graph.graph import ControlRegion, Graph, Value
from tilewright.graph.simplify import copy_of
from tilewright.ir.index import Size, Var, maximum, size, symbols, typical


@dataclass(frozen=True, eq=False)
class Branch(ControlRegion):
    """Runs the first body if `control` is not 0, and else the second."""


@dataclass(frozen=True, eq=False)
class LoopRegion(ControlRegion):
    """Runs its body at most `control` times, while `going` and after that the body's `again` are not 0.

    The body's inputs start as `inputs` and then take its first outputs. Its other outputs are stacked.
    `varying` are the sizes of the body's inputs that change from one trip to the next. For the inputs at
    the positions in `appended`, the output has only the rows that are added at their end, in place.
    """

    step: Var
    going: Size
    again: Size
    varying: frozenset[Var]
    appended: frozenset[int]


@dataclass(frozen=True)
class Iteration:
    """What one trip gives: the next values, one entry for each stack, and whether to go on."""

    carried: Sequence[Value]
    stacked: Sequence[Value] = ()
    going: Value | None = None


Body = Callable[[Graph, Size, list[Value]], Iteration]


def truth(graph: Graph, condition: Value | None) -> Size:
    """1 or 0, which is a number if the condition is known now."""
    if condition is None:
        return 1
    if condition.dtype != "bool" or any(isinstance(n, int) and n != 1 for n in condition.shape):
        raise ModelError(f"a condition is one bool, not {condition.dtype}{list(condition.shape)}.")
    (found,) = graph.scalars(graph.conform(condition, [1] * len(condition.shape)))
    return graph.flag_of(found, condition.name)


class Fork:
    """A branch whose `bodies` are being built. Until it is closed, nodes may still be added around it."""

    def __init__(self, graph: Graph, flag: Size) -> None:
        self.graph, self.flag, self.born = graph, flag, Var("now")
        self.bodies = inside(graph), inside(graph)
        for body, is_set in zip(self.bodies, (True, False)):
            body.assume(flag, is_set)

    def close(self, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        """The branch's outputs, from those of its bodies."""
        _check_alike(first, second, "the results of its branches")
        for body, values in zip(self.bodies, (first, second)):
            body.outputs = [(value.name, value) for value in values]
        outputs = [
            Value(a.name, tuple(self._size(a, b, d) for d in range(len(a.shape))), a.dtype)
            for a, b in zip(first, second)
        ]
        sizes = [n for value in outputs for n in value.shape]
        new = newer(self.born, sizes)
        self.graph.effects.append(Branch(self.bodies, (), tuple(outputs), new, self.flag, self.graph.label))
        return outputs

    def _size(self, a: Value, b: Value, axis: int) -> Size:
        m, n = a.shape[axis], b.shape[axis]
        for own, other, elsewhere in ((m, n, self.bodies[1]), (n, m, self.bodies[0])):
            if not newer(self.born, [own]) and elsewhere.are_equal(own, other):
                return own
        return _new_dimension(a if typical(m) >= typical(n) else b, axis)


def loop(
    graph: Graph,
    build: Body,
    initial: Sequence[Value],
    trips: Size | None,
    going: Value | None = None,
    growing: Iterable[int] = (),
) -> tuple[list[Value], list[Value]]:
    """The last carried values, and the stacks. `build` is called again whenever a carried size varies.

    That is taken for granted of the first axis of the values at the positions in `growing`.
    """
    first, born, changing = truth(graph, going), Var("now"), {(k, 0) for k in growing}

    def carried() -> list[Value]:
        values = []
        for k, x in enumerate(initial):
            shape = [_new_dimension(x, d) if (k, d) in changing else n for d, n in enumerate(x.shape)]
            values.append(Value(x.name, tuple(shape), x.dtype))
        return values

    while True:
        step = Var("step", least=0)
        body = inside(graph, step)
        body.inputs = carried()
        result = build(body, step, list(body.inputs))
        _check_alike(body.inputs, result.carried, "the values before and after a trip")
        pairs = enumerate(zip(body.inputs, result.carried))
        changed = {(k, d) for k, (x, y) in pairs for d, n in enumerate(x.shape) if n != y.shape[d]}
        if changed <= changing:
            break
        changing |= changed
    added = _added_rows(body, result.carried)
    results = [added.get(k, value) for k, value in enumerate(result.carried)]
    body.outputs = [(value.name, value) for value in (*results, *result.stacked)]
    again, finals = truth(body, result.going), carried()
    if trips is None and first == again == 1:
        raise ModelError("the loop has no trip count and its condition is always true, so it never ends.")
    if trips is not None and first == again == 1:
        count = trips if graph.least(trips) >= 0 else size(maximum(trips, 0))
    else:
        count = Var("trips", least=0)
    stacks = []
    for x in result.stacked:
        entry = [
            _new_dimension(x, d) if newer(born, [n]) or graph.least(n) < 0 else n
            for d, n in enumerate(x.shape)
        ]
        stacks.append(Value(x.name, (count, *entry), x.dtype))
    outputs = (*finals, *stacks)
    new, varying = (newer(born, (n for x in values for n in x.shape)) for values in (outputs, body.inputs))
    inputs = tuple(_stored(graph, value) for value in initial)
    graph.effects.append(
        LoopRegion(
            (body,), inputs, outputs, new, trips, graph.label, step, first, again, varying, frozenset(added)
        )
    )
    return finals, stacks


def _added_rows(body: Graph, results: Sequence[Value]) -> dict[int, Value]:
    """What a trip joins to the end of each carried value, where that is all it does to it."""
    makers, found = {node.output: node for node in body.nodes}, {}
    for k, (before, after) in enumerate(zip(body.inputs, results)):
        node = makers.get(after)
        is_concat = node and node.op is ops.concat and node.attrs.get("axis", 0) == 0
        if node and is_concat and node.inputs[0] is before and isinstance(before.shape[0], Var):
            found[k] = body.joined(node.inputs[1:], 0)
    return found


def inside(graph: Graph, *step: Var) -> Graph:
    return Graph(parent=graph, steps=(*graph.steps, *step), facts=graph.facts.copy(), label=graph.label)


def _new_dimension(like: Value, axis: int) -> Var:
    return Var(f"{like.name}.{axis}", least=0, typical=max(typical(like.shape[axis]), 16))


def newer(born: Var, sizes: Iterable[Size]) -> frozenset[Var]:
    """The symbols that were made after `born`, which is made just to mark the start of a region."""
    return frozenset(var for var in symbols(*sizes) if var.serial > born.serial)


def _stored(graph: Graph, value: Value) -> Value:
    """Constants are packed for kernels, so the host reads a copy."""
    if value.data is None:
        return value
    graph.nodes.append(copy_of(value))
    return graph.nodes[-1].output


def _check_alike(first: Sequence[Value], second: Sequence[Value], subject: str) -> None:
    if [(x.dtype, len(x.shape)) for x in first] != [(x.dtype, len(x.shape)) for x in second]:
        one, other = (", ".join(f"{x.dtype}{list(x.shape)}" for x in values) for values in (first, second))
        raise ModelError(f"{subject} are ({one}) and ({other}), but their types and ranks must agree.")
