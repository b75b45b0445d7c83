"""A model's inputs and outputs that are not one tensor of one rank. See `runtime/containers.py`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.graph.graph import Graph, Value
from tilewright.graph.items import Case, Either, Item, cases, settled
from tilewright.graph.regions import Fork
from tilewright.graph.sequences import Outline, Ragged, TensorSequence, pack
from tilewright.ir.index import Size, Var
from tilewright.ops import ragged
from tilewright.runtime.containers import ABSENT, table_name
from tilewright.runtime.program import TensorSpec


def add_input(graph: Graph, spec: TensorSpec) -> Item:
    """Each tensor has sizes of its own wherever `spec` has a symbol."""
    dims = tuple(n if isinstance(n, int) else None for n in spec.shape)
    elements, count = (Var(f"{spec.name}.{what}", least=0, typical=16) for what in ("elements", "count"))
    data = Value(spec.name, (elements,), spec.dtype)
    table = Value(table_name(spec.name), (count if spec.is_sequence else 1, len(dims) + 1), "int64")
    graph.inputs += [data, table]
    graph.containers["input", spec.name] = spec

    message = f"{table.name!r} does not describe {spec}."  # Python says more, but a caller in C can do this
    graph.check(graph.apply(ragged.any_misfit, table, dims=dims, may_be_absent=spec.is_optional), message)
    total = graph.apply(ops.reduce_sum, graph.apply(ragged.element_counts, table))
    graph.require(graph.scalars(total)[0] == elements, message)

    run = Ragged.of(graph, data, table, Outline.of(spec.dtype, dims))
    case: Case = (
        TensorSequence(graph, spec.dtype, (run,)) if spec.is_sequence else run.element(graph, 0, len(dims))
    )
    if not spec.is_optional:
        return case
    first = graph.apply(ops.take, table, axis=0, position=0)
    return Either(graph.flag_of(graph.scalars(first)[0] == ABSENT, f"no {spec.name}"), None, case)


def add_output(graph: Graph, name: str, item: Item, declared_type: str) -> None:
    found = cases(item := settled(graph, item))
    if isinstance(item, Value):
        graph.outputs.append((name, item))
        return
    present = [case for case in found if case is not None]
    if not present and declared_type == "undefined":
        raise ModelError(f"the output {name!r} is an empty optional, and has no type.")
    outlines = [x.outline if isinstance(x, TensorSequence) else Outline.of(x.dtype, x.shape) for x in present]
    outline = Outline(present[0].dtype if present else declared_type).including(outlines)
    data, table = _packed(graph, item, outline)
    graph.outputs += [(name, data), (table_name(name), table)]

    words = ["optional"] if None in found else []
    words += ["sequence"] if any(isinstance(case, TensorSequence) for case in found) else []
    shape = _described(outline.dims) if len(outline.ranks) == 1 else ("...",)
    graph.containers["output", name] = replace(
        TensorSpec(name, shape, outline.dtype), kind=" ".join(words) or "tensor"
    )


def _packed(graph: Graph, item: Item, outline: Outline) -> Sequence[Value]:
    if isinstance(item := settled(graph, item), Either):
        fork = Fork(graph, item.flag)
        return fork.close(*(_packed(body, x, outline) for body, x in zip(fork.bodies, (item.yes, item.no))))
    if item is None:
        return pack(graph, (), outline)[0], Value.of(np.array([[ABSENT, *[0] * len(outline.dims)]], np.int64))
    if isinstance(item, TensorSequence):
        return pack(graph, [item.packed] if item.parts else [], outline)
    return pack(graph, [item], outline)


def _described(dims: Sequence[Size | None]) -> tuple[int | str, ...]:
    return tuple(n if isinstance(n, int) else "?" for n in dims)
