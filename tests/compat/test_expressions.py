"""Formulas mean what they mean in TVM."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tilewright.compat.tvm import te, tir
from tilewright.errors import ExpressionError

X = np.array([-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 7], "float32")
N = np.array([-7, -4, -1, 0, 1, 4, 7, 100], "int8")
AT = np.arange(8, dtype="int32")
x, n = te.placeholder((8,), name="x"), te.placeholder(8, "int8", "n")


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda i: i, AT),
        (lambda i: x[i] * i + n[i], X * AT.astype("float32") + N),
        (lambda i: i * 0.5, (AT * 0.5).astype("float32")),
        (lambda i: n[i] * 2, N.astype("int32") * 2),
        (lambda i: n[i] + n[i], N + N),
        (lambda i: x[i].astype("float64") * 0.1, X.astype("float64") * 0.1),
        (lambda i: np.float32(2) * x(i), 2 * X),
        (lambda i: (x[i] > 0) + 1, (X > 0).astype("int32") + 1),
        (lambda i: n[i] == 4, N == 4),
        (lambda i: tir.indexdiv(i, 3) + tir.indexmod(i, 3), AT // 3 + AT % 3),
        (lambda i: tir.floordiv(n[i], 3), N.astype("int32") // 3),
        (lambda i: tir.truncdiv(n[i], 3), (N / 3).astype("int32")),
        (lambda i: tir.truncmod(n[i], 3), np.fmod(N, 3).astype("int32")),
        (lambda i: (i << 2) + (n[i] >> 1), AT * 4 + (N >> 1)),
        (lambda i: te.round(x[i]), np.float32([-3, -2, -1, 0, 1, 2, 3, 7])),
        (lambda i: te.max(x[i], 0), np.maximum(X, 0)),
        (lambda i: x[te.min(i + 1, 7)], X[np.minimum(AT + 1, 7)]),
        (lambda i: tir.if_then_else(tir.all(i >= 1, i < 7), x[i - 1], 0), np.float32([0, *X[:6], 0])),
        (lambda i: tir.Select(tir.any(i == 0, i == 7), 1.0, 2), np.float32([1, 2, 2, 2, 2, 2, 2, 1])),
        (lambda i: tir.const(3, "uint8"), np.full(8, 3, "uint8")),
        (lambda i: te.min_value("float32"), np.full(8, np.finfo("float32").min)),
    ],
)
def test_a_formula_has_tvms_type_and_value(run, formula, expected):
    assert_array_equal(run(None, [x, n, te.compute((8,), formula)], X, N), expected, strict=True)


def test_sizes_are_symbols_and_numbers(run, whole):
    rows, columns = te.var("rows"), te.size_var("columns")
    a = te.placeholder((rows, columns), name="a")
    k = te.reduce_axis((1, columns - 1), "k")
    total = te.compute((rows,), lambda i: te.sum(a[i][k] * k, axis=k))
    scaled = te.compute(total.shape, lambda i: total[i] * rows)
    data = whole(5, 9)
    assert_array_equal(run(None, [a, scaled], data, shapes=[5]), (data * np.arange(9))[:, 1:-1].sum(1) * 5)
    assert rows.dtype == "int32"
    assert [size.value for size in te.placeholder((64 / 32, 3)).shape] == [2, 3]


def test_reducers_take_a_condition_and_a_start(run):
    k = te.reduce_axis((0, 8), "k")
    running = te.compute((8,), lambda i: te.sum(n[k].astype("int32"), axis=k, where=k <= i, init=10))
    assert_array_equal(run(None, [n, running], N), np.cumsum(N) + 10)


def test_a_user_defines_reducers_of_values_and_tuples(run):
    def combine(a, b):
        return tir.Select(a[1] >= b[1], a[0], b[0]), tir.Select(a[1] >= b[1], a[1], b[1])

    argmax = te.comm_reducer(combine, lambda t, u: (tir.const(-1, t), te.min_value(u)), name="argmax")
    product = te.comm_reducer(lambda a, b: a * b, lambda t: tir.const(1, dtype=t), name="sum")
    k = te.reduce_axis((0, 8), "k")
    where, best = te.compute((), lambda: argmax((k, x[k]), axis=k))
    found = run(None, [x, where, best, te.compute((), lambda: product(x[k], axis=k))], X)
    assert_allclose(found, [7, 7, X.prod()], rtol=1e-6)


def test_whole_tensors_broadcast(run, whole):
    a, b = te.placeholder((3, 1), "int32"), te.placeholder((4,))
    u, v = whole(3, 1, dtype="int32"), whole(4)
    assert_array_equal(run(None, [a, b, 1 - a * b / 2], u, v), 1 - u * v / 2)


def test_operations_can_be_walked():
    y = te.compute((8,), lambda i: x[i] + 1, "y", tag="mine")
    (found,) = te.compute((8,), lambda i: y[i] * 2).op.input_tensors
    assert (found, found.op, found.op.tag, found.op.axis[0].dom.extent) == (y, y.op, "mine", 8)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda i: i / 2, ExpressionError, "divides integers"),
        (lambda i: 1.0 if x[i] > 0 else 0.0, ExpressionError, "te.if_then_else"),
        (lambda i, j: x[i], ExpressionError, "has 1 axes"),
        (lambda i: x[i + 1], ExpressionError, "outside axis 0"),
        (lambda i: te.reduce_axis((0, i)), tw.UnsupportedError, "where="),
    ],
)
def test_a_formula_is_refused_with_its_cause(formula, error, message):
    with pytest.raises(error, match=message):
        te.compute((8,), formula)
