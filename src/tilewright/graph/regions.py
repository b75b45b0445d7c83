"""Branches and loops: regions of a graph that the host runs, with no Python between their kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tilewright.errors import ModelError, UnsupportedError
from tilewright.graph.graph import ControlRegion, Graph, Value
from tilewright.graph.simplify import copy_of
from tilewright.graph.sizes import term
from tilewright.ir.index import Size, Var, maximum, size, symbols, typical


class NotTensorsError(UnsupportedError):
    """A region can give and carry only tensors, each of one rank."""


@dataclass(frozen=True, eq=False)
class Branch(ControlRegion):
    """Runs the first body if `control` is not 0, and else the second."""


@dataclass(frozen=True, eq=False)
class LoopRegion(ControlRegion):
    """Runs its body at most `control` times, while `going` and after that the body's `again` are not 0.

    The body's inputs start as `inputs` and then take its first outputs. Its other outputs are stacked.
    `varying` are the sizes of the body's inputs that change from one trip to the next.
    """

    step: Var
    going: Size
    again: Size
    varying: frozenset[Var]


@dataclass(frozen=True)
class Iteration:
    """What one trip gives: the next values, one entry for each stack, and whether to go on."""

    carried: Sequence[Value]
    stacked: Sequence[Value] = ()
    going: Value | None = None


Arm = Callable[[Graph], Sequence[Value]]
Body = Callable[[Graph, Size, list[Value]], Iteration]


def truth(graph: Graph, condition: Value | None) -> Size:
    """1 or 0, which is a number if the condition is known now."""
    if condition is None:
        return 1
    if condition.dtype != "bool" or any(isinstance(n, int) and n != 1 for n in condition.shape):
        raise ModelError(f"a condition is one bool, not {condition.dtype}{list(condition.shape)}.")
    (found,) = graph.scalars(graph.conform(condition, [1] * len(condition.shape)))
    return graph.size_of(found.astype("int64"), condition.name)


def branch(graph: Graph, condition: Value, then: Arm, otherwise: Arm) -> list[Value]:
    chosen = truth(graph, condition)
    if isinstance(chosen, int):
        return list((then if chosen else otherwise)(graph))
    born, bodies = Var("now"), (_inside(graph), _inside(graph))
    for body, arm, other, taken in zip(bodies, (then, otherwise), (otherwise, then), (1, 0)):
        try:
            body.outputs = [(value.name, value) for value in arm(body)]
        except ModelError as error:  # a branch often guards what would be invalid for these shapes
            graph.require(term(chosen) != taken, str(error))
            return list(other(graph))
    first, second = ([value for _, value in body.outputs] for body in bodies)
    _check_alike(first, second, "the results of its branches")
    outputs = []
    for a, b in zip(first, second):
        shape = [
            m if m == n and not _newer(born, [m]) else _new_dimension(a, d)
            for d, (m, n) in enumerate(zip(a.shape, b.shape))
        ]
        outputs.append(Value(a.name, tuple(shape), a.dtype))
    new = _newer(born, (n for value in outputs for n in value.shape))
    graph.effects.append(Branch(bodies, (), tuple(outputs), new, chosen, graph.label))
    return outputs


def loop(
    graph: Graph, build: Body, initial: Sequence[Value], trips: Size | None, going: Value | None = None
) -> tuple[list[Value], list[Value]]:
    """The last carried values, and the stacks. `build` is called again whenever a carried size varies."""
    first, born, changing = truth(graph, going), Var("now"), set[tuple[int, int]]()

    def carried() -> list[Value]:
        values = []
        for k, x in enumerate(initial):
            shape = [_new_dimension(x, d) if (k, d) in changing else n for d, n in enumerate(x.shape)]
            values.append(Value(x.name, tuple(shape), x.dtype))
        return values

    while True:
        step = Var("step", least=0)
        body = _inside(graph, step)
        body.inputs = carried()
        result = build(body, step, list(body.inputs))
        _check_alike(body.inputs, result.carried, "the values before and after a trip")
        pairs = enumerate(zip(body.inputs, result.carried))
        changed = {(k, d) for k, (x, y) in pairs for d, n in enumerate(x.shape) if n != y.shape[d]}
        if changed <= changing:
            break
        changing |= changed
    body.outputs = [(value.name, value) for value in (*result.carried, *result.stacked)]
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
            _new_dimension(x, d) if _newer(born, [n]) or graph.least(n) < 0 else n
            for d, n in enumerate(x.shape)
        ]
        stacks.append(Value(x.name, (count, *entry), x.dtype))
    outputs = (*finals, *stacks)
    new, varying = (_newer(born, (n for x in values for n in x.shape)) for values in (outputs, body.inputs))
    inputs = tuple(_stored(graph, value) for value in initial)
    graph.effects.append(
        LoopRegion((body,), inputs, outputs, new, trips, graph.label, step, first, again, varying)
    )
    return finals, stacks


def _inside(graph: Graph, *step: Var) -> Graph:
    return Graph(parent=graph, steps=(*graph.steps, *step), facts=graph.facts.copy(), label=graph.label)


def _new_dimension(like: Value, axis: int) -> Var:
    return Var(f"{like.name}.{axis}", least=0, typical=max(typical(like.shape[axis]), 16))


def _newer(born: Var, sizes: Iterable[Size]) -> frozenset[Var]:
    """The symbols that were made after `born`, which is made just to mark the start of a region."""
    return frozenset(var for var in symbols(*sizes) if var.serial > born.serial)


def _stored(graph: Graph, value: Value) -> Value:
    """Constants are packed for kernels, so the host reads a copy."""
    if value.data is None:
        return value
    graph.nodes.append(copy_of(value))
    return graph.nodes[-1].output


def _check_alike(first: Sequence[Value], second: Sequence[Value], subject: str) -> None:
    one, other = (", ".join(f"{x.dtype}{list(x.shape)}" for x in values) for values in (first, second))
    if [x.dtype for x in first] != [x.dtype for x in second]:
        raise ModelError(f"{subject} are ({one}) and ({other}), but their types must agree.")
    if [len(x.shape) for x in first] != [len(x.shape) for x in second]:
        raise NotTensorsError(f"{subject}, ({one}) and ({other}), differ in rank")
