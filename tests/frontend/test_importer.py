import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from onnx_builder import Builder, check_model, one_node, randn

from tilewright import ops
from tilewright.errors import Error, InputError, ModelError, UnsupportedError
from tilewright.frontend.onnx import describe_model, import_model

X = randn(1, 2, 4, 4)


def symbolic_model():
    b = Builder()
    return b.model(
        b.node("Add", b.input(randn(2, 3), "ids", ["batch", 3]), b.input(randn(2, 3), "mask", ["batch", 3]))
    )


def test_a_symbol_given_once_fills_the_other_inputs():
    assert [v.shape for v in import_model(symbolic_model(), {"ids": (5, 3)}).inputs] == [(5, 3), (5, 3)]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"idz": (1, 3)}, "Did you mean 'ids'"),
        ({"ids": (3,)}, "has rank 1"),
        ({"ids": (1, 4)}, "fixes axis 1"),
        ({"ids": (1.5, 3)}, "whole numbers"),
        ({"ids": (1, 3), "mask": (2, 3)}, "'batch' is 1 in the input 'ids' but 2 in 'mask'"),
    ],
)
def test_bad_input_shapes(shapes, message):
    with pytest.raises(InputError, match=message):
        import_model(symbolic_model(), shapes)


def test_all_unsupported_operators_are_reported_first_and_at_once():
    b = Builder()
    x = b.input(X, dims=["n", 2, 4, 4])
    b.node("Dead", x)
    model = b.model(b.node("Relu", b.node("Odd", x, name="a\nb"), name="c", domain="com.example"))
    with pytest.raises(UnsupportedError, match=r"Odd: node 'a\\nb'\n  com.example.Relu: node 'c'$"):
        import_model(model, None)
    description = describe_model(model)
    assert (description.opset, description.inputs[0].dims) == (21, ("n", 2, 4, 4))
    assert description.operators == {"Odd": 1, "com.example.Relu": 1}


@pytest.mark.parametrize(
    ("error", "message", "op", "inputs", "attrs"),
    [
        (UnsupportedError, "'x1' must be a constant", "Unsqueeze", [np.int64([-1])], {}),
        (UnsupportedError, "'novel' is not supported", "Relu", [], {"novel": 1}),
        (ModelError, "input 1 is missing", "Add", [], {}),
        (ModelError, "defines 'ghost'", "Add", ["ghost"], {}),
        (ModelError, "cycle", "Add", ["n0:0"], {}),
        (ModelError, "do not broadcast", "Add", [randn(3)], {}),
        (ModelError, "mixed types", "Add", [1], {}),
        (ModelError, "'kernel_shape' is missing", "MaxPool", [], {}),
        (ModelError, "axis 4", "Softmax", [], {"axis": 4}),
        (ModelError, "of type INT", "Softmax", [], {"axis": 1.0}),
        (ModelError, "cannot reshape", "Reshape", [[5, -1]], {}),
    ],
)
def test_a_bad_node_is_named(error, message, op, inputs, attrs):
    with pytest.raises(error, match=message) as caught:
        import_model(one_node(op, X, *inputs, **attrs)[0], None)
    assert f"node 'n0' ({op})" in str(caught.value)


def test_a_long_unsorted_chain_imports_and_the_model_is_untouched():
    b = Builder()
    y = b.input(randn(2))
    for _ in range(1500):
        y = b.node("Neg", y)
    model = b.model(y)
    model.graph.node.reverse()
    before = model.SerializeToString()
    assert len(import_model(model, None).nodes) == 1500
    assert model.SerializeToString() == before


def test_outputs_may_be_inputs_constants_or_repeated():
    b = Builder(opset=7)
    x, weight = b.input(X, "x"), b.constant(randn(4), b.input(randn(4), "w"))
    y, same = b.node("Mul", x, weight), b.node("Identity", x)
    model = b.model(x, weight, y, y, same)
    assert [value.name for value in import_model(model, None).inputs] == ["x"]
    check_model(model, {"x": X}, [X, randn(4), X * randn(4), X * randn(4), X])


def test_shape_arithmetic_folds_away():
    b = Builder()
    x = b.input(X)
    rows = b.node("Gather", b.node("Shape", b.node("Relu", x)), [1])
    y = b.node("Reshape", x, b.node("Concat", rows, [-1], axis=0))
    steps = b.node("Range", 0, b.node("Size", x), 5)
    model = b.model(y, steps, b.node("ConstantOfShape", rows))
    assert [(node.op, node.output.name) for node in import_model(model, None).nodes] == [(ops.reshape, y)]
    check_model(model, b.feeds)


def test_damaged_models_raise_only_our_errors():
    b = Builder()
    y = b.node("Conv", b.input(X), randn(2, 2, 1, 1), pads=[1, 1, 1, 1], strides=[1, 2])
    y = b.node("Softmax", b.node("AveragePool", y, kernel_shape=[2, 2]), axis=1)
    model = b.model(b.node("Gather", b.node("Transpose", y, perm=[0, 2, 1, 3]), 1, axis=1))
    data, rng, refused = model.SerializeToString(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([0, 1, 3, 7, 127, 255])
        try:
            model.ParseFromString(bytes(damaged))
        except DecodeError:
            continue
        try:
            import_model(model, None)
        except Error:
            refused += 1
    assert refused > 50
