"""Einsum as matrix products, two operands at a time, so that it gets the contractions' schedules."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from onnx import AttributeProto

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.node import Converter, OnnxNode
from tilewright.graph.graph import Value
from tilewright.ir.index import Size, product
from tilewright.ops.matrices import diagonal

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Operand(NamedTuple):
    value: Value
    labels: list[str]


def einsum(node: OnnxNode) -> Value:
    values = node.inputs()
    equation = node.attribute("equation", AttributeProto.STRING).decode(errors="replace")
    terms, wanted = _parse(equation.replace(" ", ""), [len(value.shape) for value in values])
    sizes = _sizes(node, values, terms)
    operands = [_plain(node, _Operand(*pair), sizes) for pair in zip(values, terms)]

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


def _plain(node: OnnxNode, operand: _Operand, sizes: Mapping[str, Size]) -> _Operand:
    """The operand without axes of size 1, and with each label once."""
    x = operand.value
    labels = [label for label, n in zip(operand.labels, x.shape) if n != 1]
    x = node.apply(ops.reshape, x, shape=tuple(n for n in x.shape if n != 1))
    x = node.graph.stretch(x, [n if label.isalpha() else sizes[label] for label, n in zip(labels, x.shape)])
    x, distinct = node.graph.conform(x, [sizes[label] for label in labels]), list(dict.fromkeys(labels))
    if distinct != labels:
        x = node.apply(diagonal, x, sources=tuple(map(distinct.index, labels)))
    return _Operand(x, distinct)


def _summed(node: OnnxNode, operand: _Operand, kept: Container[str]) -> _Operand:
    x, labels = operand
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return _Operand(node.apply(ops.reduce_sum, x, axes=axes) if axes else x, [x for x in labels if x in kept])


def _product(
    node: OnnxNode, a: _Operand, b: _Operand, kept: Container[str], sizes: Mapping[str, Size]
) -> _Operand:
    depth = [label for label in a.labels if label not in kept]
    if not depth:
        labels = list(dict.fromkeys(a.labels + b.labels))
        factors = (_arranged(node, x, [[k] * (k in x.labels) for k in labels], sizes) for x in (a, b))
        return _Operand(node.apply(ops.mul, *factors), labels)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    leading, labels = [[label] for label in batch], batch + rows + columns
    left = _arranged(node, a, [*leading, rows, depth], sizes)
    result = node.apply(ops.matmul, left, _arranged(node, b, [*leading, depth, columns], sizes))
    return _Operand(node.apply(ops.reshape, result, shape=tuple(sizes[label] for label in labels)), labels)


def _arranged(
    node: OnnxNode, operand: _Operand, axes: Sequence[Sequence[str]], sizes: Mapping[str, Size]
) -> Value:
    """The operand with one axis for each run of labels. A label that it lacks has size 1."""
    x, labels = operand
    x = node.apply(ops.transpose, x, perm=tuple(labels.index(k) for run in axes for k in run if k in labels))
    return node.apply(ops.reshape, x, shape=tuple(product(sizes[label] for label in run) for run in axes))


CONVERTERS: dict[str, Converter] = {"Einsum": einsum}
