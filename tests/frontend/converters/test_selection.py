import numpy as np
import onnx
import pytest
from dynamic_shapes import check_at_sizes, check_dynamic_node
from onnx_builder import Builder, check_model, check_node, one_node, randn

import tilewright as tw

X = randn(2, 4, 3)


def test_gather_nd_counts_from_either_end_within_each_batch():
    indices = np.int64([[[-1, 0], [2, -3]], [[0, 2], [-4, 1]]])
    expected = np.float32([[X[0, 3, 0], X[0, 2, 0]], [X[1, 0, 2], X[1, 0, 1]]])
    check_node("GatherND", X, indices, batch_dims=1, expected=expected)


@pytest.mark.parametrize(("opset", "first"), [(9, [5, 5, 5]), (11, [5, 5, 7])])
def test_one_hot_wraps_negative_indices_from_opset_11(opset, first):
    expected = np.int32([first, [5, 7, 5], [5, 5, 5]]).T
    check_node(
        "OneHot", np.float32([-1, 1.9, 3]), 3, np.int32([5, 7]), axis=0, opset=opset, expected=expected
    )


def test_eye_like_at_dynamic_shapes():
    check_dynamic_node("EyeLike", [["rows", "columns"]], {"rows": (3, 1), "columns": (2, 4)}, k=1, dtype=7)


def test_reverse_sequence_leaves_the_tail():
    check_node("ReverseSequence", X, np.int64([3, 0]), batch_axis=0, time_axis=1)


def test_a_circular_cache_wraps_round():
    update, expected = randn(2, 2, 3), X.copy()
    expected[0, [3, 0]], expected[1, [1, 2]] = update
    check_node("TensorScatter", X, update, np.int64([3, 5]), mode="circular", opset=24, expected=expected)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("GatherND", [np.int64([[0, 4]])], {}),
        ("ReverseSequence", [np.int64([1, 1, 3, 1])], {}),
        ("TensorScatter", [randn(2, 2, 3), np.int64([0, 3])], {"opset": 24}),
    ],
)
def test_a_position_out_of_range_is_an_error(op, inputs, attrs):
    model, feeds = one_node(op, X, *inputs, **attrs)
    with pytest.raises(tw.InputError, match=rf"\({op}\).*out of range"):
        tw.compile(model).run(feeds)


def test_a_sequence_is_edited_at_compile_time():
    b = Builder()
    x = b.input(X, "x", ["n", 4, 3])
    items = b.node("SplitToSequence", x, axis=1, keepdims=0)
    items = b.node("SequenceInsert", items, b.node("Neg", b.node("SequenceAt", items, -1)), -3)
    items = b.node("SequenceErase", b.node("SequenceErase", items), 0)
    pieces = b.node("SplitToSequence", x, 3, axis=1)
    outputs = [b.node("ConcatFromSequence", items, axis=-1, new_axis=1), b.node("SequenceAt", pieces, 1)]
    check_at_sizes(b.model(*outputs, b.node("SequenceLength", items)), [{"x": X}, {"x": randn(5, 4, 3)}])


def test_identity_hands_on_a_sequence():
    b = Builder()
    parts = b.node("SequenceConstruct", b.input(randn(2, 3)), b.input(randn(2, 1)))
    check_model(b.model(b.node("ConcatFromSequence", b.node("Identity", parts), axis=-1)), b.feeds)


def test_a_body_is_mapped_over_a_sequence():
    b = Builder()
    body = onnx.parser.parse_graph(
        "g (float[] item, float[] step) => (float[] out) { out = Add (item, step) }"
    )
    items = b.node("SequenceConstruct", b.input(X), b.input(X[:1] * 2))
    mapped = b.node("SequenceMap", items, randn(3), body=body)
    expected = np.concatenate([X, X[:1] * 2]) + randn(3)
    check_model(b.model(b.node("ConcatFromSequence", mapped, axis=0)), b.feeds, [expected])


def test_optionals_resolve_at_compile_time():
    b = Builder()
    full, empty = (
        b.node("Optional", b.input(X)),
        b.node("Optional", type=onnx.helper.make_tensor_type_proto(1, [])),
    )
    tests = [b.node("OptionalHasElement", optional) for optional in (full, empty)]
    check_model(b.model(b.node("OptionalGetElement", full), *tests), b.feeds, [X, True, False])
