"""Trace what is unknown at compile time back to the inputs that would settle it."""

import math
from collections.abc import Iterable

from tilewright.errors import OpenInputsError, UnsupportedError
from tilewright.graph.graph import Graph, Value, needs, reachable
from tilewright.graph.regions import Branch, LoopRegion
from tilewright.graph.sizes import Symbol
from tilewright.graph.symbolic import MOST_ELEMENTS
from tilewright.ir.index import Var, symbols
from tilewright.runtime.containers import table_name
from tilewright.runtime.program import RUN_NUMBER

Unknown = Value | Var


def refusal(graph: Graph, unknowns: Iterable[Unknown], message: str) -> UnsupportedError:
    """An OpenInputsError if the shapes of inputs, and the values of small ones, decide all of `unknowns`."""
    sources: dict[Unknown, list[Unknown]] = {}
    while graph.parent:
        sources, graph = sources | _sources(graph), graph.parent
    sources |= _sources(graph)
    reached = reachable(filter(_varies, unknowns), lambda x: filter(_varies, sources.get(x, [])))
    contained = [name for side, name in graph.containers if side == "input"]
    plain = [x for x in graph.inputs if x.name not in (RUN_NUMBER, *contained, *map(table_name, contained))]
    values = [x for x in plain if x in reached]
    shaped = [x for x in plain if x not in reached and reached.intersection(symbols(*x.shape))]
    given = {*values, *(var for x in plain for var in symbols(*x.shape))}
    small = all(math.prod(n for n in x.shape if isinstance(n, int)) <= MOST_ELEMENTS for x in values)
    if not (reached and small and reached - sources.keys() <= given):
        return UnsupportedError(message)
    return OpenInputsError(message, tuple(x.name for x in values), tuple(x.name for x in shaped))


def _varies(x: Unknown) -> bool:
    return isinstance(x, Var) or not x.is_constant


def _sources(graph: Graph) -> dict[Unknown, list[Unknown]]:
    """What each value and symbol is computed from. What changes in a loop has no entry."""
    found: dict[Unknown, list[Unknown]] = {node.output: [*node.inputs, *node.symbols] for node in graph.nodes}
    for effect in graph.effects:
        if isinstance(effect, Symbol):
            found[effect.var] = [*needs(effect), *symbols(effect.expr)]
        elif isinstance(effect, Branch):
            flag = symbols(effect.control or 0)
            for body in effect.bodies:
                found |= _sources(body)
                for output, (_, result) in zip(effect.outputs, body.outputs):
                    found.setdefault(output, [*flag]).append(result)
                    for var, n in zip(output.shape, result.shape):
                        if isinstance(var, Var) and var in effect.symbols:
                            found.setdefault(var, [*flag]).extend(symbols(n))
        elif isinstance(effect, LoopRegion) and effect.again == 1:  # its lengths follow from its trips
            shapes = [n for x in (*effect.inputs, *effect.bodies[0].captured) for n in x.shape]
            found |= {var: [*symbols(effect.control or 0, effect.going, *shapes)] for var in effect.symbols}
    return found
