import numpy as np
import pytest
from onnx_builder import Builder, check_model, one_node, randn, run_onnxruntime

import tilewright as tw


def top(x, k, axis, largest):
    """A stable sort, with NaN above every number."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return [np.take_along_axis(x, order, axis), order]


@pytest.mark.parametrize(
    ("dtype", "k", "axis", "largest"),
    [
        ("float32", 13, -1, 1),
        ("float16", 41, 2, 0),
        ("int8", 2, 1, 0),
        ("uint64", 1, 0, 1),
        ("float64", 0, 1, 1),
    ],
)
def test_top_k_puts_the_lower_index_first_among_equals(dtype, k, axis, largest):
    x = np.random.default_rng(0).integers(0, 5, (2, 3, 41)).astype(dtype)
    model, feeds = one_node("TopK", x, [k], outputs=2, axis=axis, largest=largest)
    check_model(model, feeds, top(x, k, axis, largest), rtol=0, atol=0)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_counts_nan_as_the_largest_value_and_both_zeros_as_equal(largest):
    x = np.float32([0, np.nan, -np.inf, 3, -0.0, np.inf, np.nan, 0, -1])
    check_model(*one_node("TopK", x, [7], outputs=2, largest=largest), top(x, 7, 0, largest))


def test_top_k_reads_an_attribute_before_opset_10():
    check_model(*one_node("TopK", randn(4, 9), outputs=2, opset=7, k=3, axis=0))


def test_one_top_k_serves_any_k_and_any_length_and_survives_a_bad_k():
    b = Builder()
    outputs = b.node("TopK", b.input(randn(1, 1), "x", ["rows", "n"]), b.input(np.int64([1]), "k"), outputs=2)
    model = tw.compile(b.model(*outputs))
    for shape, k in (((3, 5000), 300), ((1, 7), 8), ((2, 7), -1), ((1, 7), 7), ((2, 4), 0)):
        feeds = {"x": randn(*shape), "k": np.int64([k])}
        if not 0 <= k <= shape[1]:
            with pytest.raises(tw.InputError, match=r"TopK.*k must be from 0"):
                model.run(feeds)
            continue
        for got, want in zip(model.run(feeds).values(), top(feeds["x"], k, 1, True), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_long_sort_of_constants_is_left_to_the_compiled_model():
    b, x = Builder(), randn(50000)
    model = tw.compile(b.model(b.node("TopK", b.constant(x), [50000], outputs=2)[1]))
    np.testing.assert_array_equal(*model.run({}).values(), np.argsort(-x, kind="stable"))


@pytest.mark.slow
@pytest.mark.parametrize("attrs", [{}, {"sorted": 0}, {"axis": 0}, {"axis": -2, "sorted": 0}])
def test_unique_gives_values_first_places_inverse_and_counts(attrs):
    b, rng = Builder(), np.random.default_rng(1)
    source = b.input(np.zeros((1, 1, 2), np.float32), "x", ["a", "b", 2])
    model = b.model(*b.node("Unique", source, outputs=4, **attrs))
    compiled = tw.compile(model)
    for shape in ((23, 2, 2), (1, 37, 2), (1, 1, 2)):
        feeds = {"x": rng.integers(-1, 2, shape).astype(np.float32)}
        for got, want in zip(compiled.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_unique_counts_every_nan_as_one_value():
    model, feeds = one_node("Unique", np.float32([np.nan, 2, np.nan, -np.inf, 2]), outputs=4)
    expected = [[-np.inf, 2, np.nan], [3, 1, 0], [2, 1, 2, 0, 1], [1, 2, 2]]
    for got, want in zip(tw.compile(model).run(feeds).values(), expected, strict=True):
        np.testing.assert_array_equal(got, want)


def detections(batch, classes, n, centred=False):
    rng = np.random.default_rng(n)
    corners, sides = rng.uniform(0, 100, (batch, n, 2)), rng.uniform(-30 * (not centred), 30, (batch, n, 2))
    boxes = np.concatenate([corners, sides if centred else corners + sides], 2).astype(np.float32)
    return {"boxes": boxes, "scores": rng.integers(0, 200, (batch, classes, n)).astype(np.float32) / 200}


@pytest.mark.parametrize(
    ("settings", "centred"),
    [((20, 0.3, 0.5), 0), ((2**63 - 1, 0.1), 1), ((5,), 0), ((), 0), ((9, 0.5, 2.0), 0)],
)
def test_suppression_keeps_the_boxes_that_onnx_runtime_keeps(settings, centred):
    b, sample = Builder(), detections(1, 1, 1)
    boxes = b.input(sample["boxes"], "boxes", ["batch", "n", 4])
    scores = b.input(sample["scores"], "scores", ["batch", "classes", "n"])
    given = [np.array([v], np.int64 if isinstance(v, int) else np.float32) for v in settings]
    model = b.model(b.node("NonMaxSuppression", boxes, scores, *given, center_point_box=centred))
    compiled = tw.compile(model)
    for shape in ((2, 7, 1500), (1, 1, 1)):
        feeds = detections(*shape, centred)
        np.testing.assert_array_equal(
            *compiled.run(feeds).values(), *run_onnxruntime(model, feeds), strict=True
        )


def test_suppression_keeps_a_box_at_exactly_the_threshold_and_refuses_a_threshold_above_1():
    boxes, scores = np.float32([[[0, 0, 1, 1], [0, 0, 1, 2], [0, 0, 0, 0]]]), np.float32([[[3, 2, 1]]])
    model, feeds = one_node("NonMaxSuppression", boxes, scores, np.int64([3]), np.float32([0.5]))
    compiled = tw.compile(model)
    for threshold, kept in ((0.5, [0, 1, 2]), (0.4999, [0, 2])):
        (result,) = compiled.run(feeds | {"x3": np.float32([threshold])}).values()
        assert result[:, 2].tolist() == kept
    with pytest.raises(tw.InputError, match="IoU threshold must be from 0 to 1"):
        compiled.run(feeds | {"x3": np.float32([1.5])})


def test_a_constant_k_beyond_the_axis_is_refused():
    with pytest.raises(tw.ModelError, match="k must be from 0 to 4"):
        tw.compile(one_node("TopK", randn(4), [5], outputs=2)[0])
