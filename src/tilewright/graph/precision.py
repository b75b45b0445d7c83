"""Half-precision storage for a float32 model. All arithmetic, and so every sum, stays in float32.

Only what an anchor reads is halved, and what goes from one anchor's epilogue to another's. Masks, scores and
the inputs of norms would lose the most and save the least.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.graph import Graph, Value
from tilewright.graph.group import Group
from tilewright.graph.rounding import cast_to, rounded_alike
from tilewright.graph.traits import traits_of
from tilewright.ir.layout import Layout


def before_halving(graph: Graph, groups: Sequence[Group]) -> Graph:
    """Storing one of the model's own halves in 16 bits rounds it, so its like must be rounded too."""
    halves = {node.output: "float16" for node in graph.nodes if node.output.half}
    stored = [x for group in groups if group.anchor for x in (*_sources(group), group.output) if x in halves]
    return graph.replacing(rounded_alike(graph.nodes, halves, stored)) if stored else graph


def in_half_precision(
    groups: Sequence[Group], layouts: Mapping[Value, Layout], everywhere: bool
) -> tuple[list[Group], dict[Value, Layout]]:
    """`layouts` has the values that the model stores for itself. Its inputs and outputs keep their types.

    Unless `everywhere`, only what the model itself has as float16 is halved.
    """
    allowed = None if everywhere else _declared_halves(groups)
    anchored = [
        group
        for group in groups
        if group.anchor
        and (allowed is None or allowed.issuperset(group.anchor.inputs))
        and _takes_halves(group)
    ]
    rounded = set(anchored)
    sources = {value for group in anchored for value in _sources(group)}
    # Scores with a mask added, on their way to a softmax, would all be minus infinity in a masked row.
    spared = {value for group in groups if group not in rounded for value in group.inputs} - sources
    halves = {
        value: _half(value)
        for group in anchored
        for value in (*_sources(group), group.output)
        if (value not in spared if allowed is None else value in allowed)
        if value.dtype == "float32" and (value in layouts or (value.data is not None and value.data.size > 1))
    }
    changed = [_converted(group, halves, group in rounded) for group in groups]
    return changed, {halves.get(value, value): layout for value, layout in layouts.items()}


def _declared_halves(groups: Sequence[Group]) -> set[Value]:
    """Also their copies, and the weights that were folded for a node that reads one."""
    found = set[Value]()
    for group in groups:
        for node in group.nodes:
            found.update(value for value in (*node.inputs, node.output) if value.half)
            if not found.intersection(node.inputs):
                continue
            if node is group.anchor:
                found.update(value for value in node.inputs if value.data is not None)
            elif node.output not in found and found.issuperset(node.inputs) and traits_of(node).moves:
                found.add(node.output)
    return found


def _takes_halves(group: Group) -> bool:
    """A constant that is too large for float16 keeps its anchor in float32."""
    if not group.anchor or any(value.dtype != "float32" for value in group.anchor.inputs):
        return False
    constants = [value.data for value in _sources(group) if value.data is not None]
    return all(np.abs(data).max(initial=0) <= np.finfo(np.float16).max for data in constants)


def _sources(group: Group) -> list[Value]:
    """The group's inputs that reach its anchor."""
    assert group.anchor
    needed = set(group.anchor.inputs)
    for node in reversed(group.nodes):
        needed.update(node.inputs if node.output in needed else ())
    return [value for value in group.inputs if value in needed]


def _half(value: Value) -> Value:
    return Value(
        value.name, value.shape, "float16", None if value.data is None else value.data.astype(np.float16)
    )


def _converted(group: Group, halves: Mapping[Value, Value], rounded: bool) -> Group:
    sources = _sources(group) if rounded else []
    read = [value for value in group.inputs if value in halves and (value.data is None or value in sources)]
    nodes, anchor = [cast_to(halves[value], value) for value in read], group.anchor
    for node in group.nodes:
        if rounded and node is group.anchor:
            widened = {value: replace(value) for value in node.inputs if value not in read}
            for value, again in widened.items():
                narrow = Value(value.name, value.shape, "float16")
                nodes += [cast_to(value, narrow), cast_to(narrow, again)]
            node = anchor = replace(node, inputs=tuple(widened.get(value, value) for value in node.inputs))
        nodes.append(node)
    if group.output in halves:
        nodes.append(cast_to(group.output, halves[group.output]))
    return Group(tuple(nodes), anchor, half=rounded)
