"""Matrix products, and the operators that become them, such as Einsum."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto

from tilewright import ops, te
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters.elementwise import stretchable
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Value
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Size, product
from tilewright.ops import matrices, reductions

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def gemm(node: OnnxNode) -> Value:
    a, b, c = node.input(0), node.input(1), node.optional(2)
    alpha, beta = node.number("alpha", 1), node.number("beta", 1)
    rank = len(a.shape)
    if len(b.shape) != 2 or (rank != 2 and node.opset < 29):
        raise ModelError(f"it multiplies two matrices, not {a.shape} and {b.shape}.")
    if node.flag("transA") and rank > 1:
        a = node.apply(ops.transpose, a, perm=(*range(rank - 2), rank - 1, rank - 2))
    if node.flag("transB"):
        b = node.apply(ops.transpose, b, perm=(1, 0))
    product = _scaled(node, node.apply(ops.matmul, a, b), alpha)
    if c is None or beta == 0:
        return product
    return node.apply(ops.add, product, _scaled(node, stretchable(node, c, product.shape, "a bias"), beta))


def determinant(node: OnnxNode) -> Value:
    x = node.floats()
    if len(x.shape) < 2:
        raise ModelError(f"it takes square matrices, not {x.shape}.")
    n = node.known(x.shape[-1], "the size of the matrices")
    x = node.graph.conform(x, (*x.shape[:-2], n, n))
    result = node.apply(ops.broadcast_to, Value.of(np.array([1, 0], x.dtype)), shape=(*x.shape[:-2], 2))
    for _ in range(n):
        rows = node.apply(matrices.pivot_rows, x)
        result = node.apply(reductions.times, result, node.apply(matrices.pivots, x, rows))
        x = node.apply(matrices.eliminate, x, rows)
    return node.apply(reductions.composed, result)


def _scaled(node: OnnxNode, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if x.dtype not in FLOATS and not (factor.is_integer() and 0 <= factor <= te.limits(x.dtype)[1]):
        raise UnsupportedError(f"a factor of {factor} on {x.dtype} matrices is not supported.")
    return node.apply(ops.mul, x, scalar(factor, x))


# Einsum as matrix products, two operands at a time, so that it gets the contractions' schedules.


class _Labelled(NamedTuple):
    """An operand, with the equation's label for each of its axes."""

    value: Value
    labels: list[str]


def einsum(node: OnnxNode) -> Value:
    values = node.inputs()
    equation = node.attribute("equation", AttributeProto.STRING).decode(errors="replace")
    terms, wanted = _parse(equation.replace(" ", ""), [len(value.shape) for value in values])
    sizes = _sizes(node, values, terms)
    operands = [_plain(node, _Labelled(*pair), sizes) for pair in zip(values, terms)]

    def needed(*leaving: int) -> set[str]:
        return {*wanted, *(x for i, other in enumerate(operands) if i not in leaving for x in other.labels)}

    operands = [_summed(node, operand, needed(i)) for i, operand in enumerate(operands)]
    while len(operands) > 1:
        # The partner that shares the most axes, which avoids outer products.
        other = max(range(1, len(operands)), key=lambda i: len({*operands[0].labels} & {*operands[i].labels}))
        kept = needed(0, other)
        operands[0] = _product(node, operands[0], operands.pop(other), kept, sizes)
    return _arranged(node, operands[0], [[label] for label in wanted], sizes)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. An ellipsis's axes are numbered from its end."""
    left, arrow, right = equation.partition("->")
    matches = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
    *given, (head, dots, tail) = [match.groups() for match in matches if match] or [("", "", "")]
    spans = [rank - len(a) - len(b) for (a, _, b), rank in zip(given, ranks)]
    fits = all(span == 0 or (span > 0 and term[1]) for span, term in zip(spans, given))
    if not (all(matches) and len(given) == len(ranks) and fits):
        raise ModelError(f"the equation {equation!r} does not fit operands of the ranks {list(ranks)}.")

    def numbered(span: int) -> list[str]:
        return [str(d) for d in range(-span, 0)]

    terms = [[*a, *numbered(span), *b] for (a, _, b), span in zip(given, spans)]
    if not arrow:
        return terms, [*numbered(max(spans)), *sorted(x for x in left if x.isalpha() and left.count(x) == 1)]
    if len({*head, *tail}) < len(head + tail) or not {*head, *tail} <= {*left}:
        raise ModelError(f"the result of {equation!r} must name axes of the operands, each once.")
    return terms, [*head, *numbered(max(spans) if dots else 0), *tail]


def _sizes(node: OnnxNode, values: Sequence[Value], terms: Sequence[Sequence[str]]) -> dict[str, Size]:
    """A size of 1 broadcasts, and a known size stands for a symbolic one.

    A symbolic size that turns out to be 1 broadcasts only where ONNX asks for it, in an ellipsis.
    """
    sizes: dict[str, Size] = {}
    for value, labels in zip(values, terms):
        for label, n in zip(labels, value.shape):
            if not label.isalpha():
                (sizes[label],) = node.graph.broadcast_shape([sizes.get(label, 1)], [n])
            elif sizes.get(label, 1) == 1 or (n != 1 and not isinstance(sizes[label], int)):
                sizes[label] = n
    return sizes


def _plain(node: OnnxNode, operand: _Labelled, sizes: Mapping[str, Size]) -> _Labelled:
    """The operand without axes of size 1, and with each label once."""
    x = operand.value
    labels = [label for label, n in zip(operand.labels, x.shape) if n != 1]
    x = node.apply(ops.reshape, x, shape=tuple(n for n in x.shape if n != 1))
    x = node.graph.stretch(x, [n if label.isalpha() else sizes[label] for label, n in zip(labels, x.shape)])
    x, distinct = node.graph.conform(x, [sizes[label] for label in labels]), list(dict.fromkeys(labels))
    if distinct != labels:
        x = node.apply(matrices.diagonal, x, sources=tuple(map(distinct.index, labels)))
    return _Labelled(x, distinct)


def _summed(node: OnnxNode, operand: _Labelled, kept: Container[str]) -> _Labelled:
    x, labels = operand
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    total = node.apply(ops.reduce_sum, x, axes=axes) if axes else x
    return _Labelled(total, [label for label in labels if label in kept])


def _product(
    node: OnnxNode, a: _Labelled, b: _Labelled, kept: Container[str], sizes: Mapping[str, Size]
) -> _Labelled:
    depth = [label for label in a.labels if label not in kept]
    if not depth:
        labels = list(dict.fromkeys(a.labels + b.labels))
        factors = [_arranged(node, x, [[k] if k in x.labels else [] for k in labels], sizes) for x in (a, b)]
        return _Labelled(node.apply(ops.mul, *factors), labels)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    leading, labels = [[label] for label in batch], batch + rows + columns
    left = _arranged(node, a, [*leading, rows, depth], sizes)
    result = node.apply(ops.matmul, left, _arranged(node, b, [*leading, depth, columns], sizes))
    return _Labelled(node.apply(ops.reshape, result, shape=tuple(sizes[label] for label in labels)), labels)


def _arranged(
    node: OnnxNode, operand: _Labelled, axes: Sequence[Sequence[str]], sizes: Mapping[str, Size]
) -> Value:
    """The operand with one axis for each run of labels. A label that it lacks has size 1."""
    x, labels = operand
    x = node.apply(ops.transpose, x, perm=tuple(labels.index(k) for run in axes for k in run if k in labels))
    return node.apply(ops.reshape, x, shape=tuple(product(sizes[label] for label in run) for run in axes))


CONVERTERS: dict[str, Converter] = {
    "Det": determinant,
    "Gemm": gemm,
    "MatMul": lambda node: node.apply(ops.matmul, node.input(0), node.input(1)),
    "Einsum": einsum,
}
