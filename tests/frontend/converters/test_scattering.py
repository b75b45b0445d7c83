import numpy as np
import pytest
from onnx_builder import Builder, check_node, one_node, randn

import tilewright as tw

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scattered(x, points, updates, reduction):
    result = x.copy()
    if reduction == "none":
        result[points] = updates
    else:
        with np.errstate(invalid="ignore"):
            UFUNCS[reduction].at(result, points, updates)
    return result


@pytest.mark.parametrize(
    ("reduction", "axis"), [("none", 0), ("add", 1), ("mul", -1), ("max", 0), ("min", 1)]
)
def test_scatter_elements_applies_duplicates_in_order(reduction, axis):
    x, shape = randn(4, 5, 70), [3, 4, 67]
    shape[axis] = 9
    indices, updates = np.random.default_rng(0).integers(-4, 4, shape), randn(*shape)
    updates[0, 0, 0] = np.nan
    points = [*np.indices(shape)]
    points[axis] = indices
    expected = scattered(x, tuple(points), updates, reduction)
    check_node(
        "ScatterElements",
        x,
        indices,
        updates,
        axis=axis,
        reduction=reduction,
        expected=expected,
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(
    ("reduction", "depth"), [("none", 3), ("add", 1), ("mul", 2), ("max", 3), ("min", 1)]
)
def test_scatter_nd_applies_duplicates_in_order(reduction, depth):
    x, indices = randn(4, 3, 70), np.random.default_rng(0).integers(-3, 3, (2, 11, depth))
    updates = randn(2, 11, *x.shape[depth:])
    expected = scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)
    check_node("ScatterND", x, indices, updates, reduction=reduction, expected=expected, rtol=0, atol=0)


def test_an_index_of_no_axes_addresses_the_whole_tensor():
    x, updates = randn(3), randn(2, 3)
    check_node(
        "ScatterND", x, np.zeros((2, 0), np.int64), updates, reduction="add", expected=x + updates.sum(0)
    )


def test_scatter_of_opset_9_and_of_bool():
    check_node("Scatter", randn(3, 4), np.int32([[1, -1], [0, 2]]), randn(2, 2), axis=1, opset=9)
    x, updates = np.array([True, False, False]), np.array([False, True, False])
    check_node("ScatterElements", x, [0, 1, 1], updates, reduction="add", expected=[True, True, False])


@pytest.mark.parametrize(("dtype", "large"), [("int8", -127), ("int64", 2**63 - 1), ("uint64", 2**64 - 1)])
def test_an_integer_mean_includes_the_old_value_rounds_down_and_does_not_overflow(dtype, large):
    x, updates = np.array([large, 7, 1], dtype), np.array([large, large - 1, 2], dtype)
    expected = np.array([large - 1, 7, 1], dtype)
    check_node("ScatterElements", x, [0, 0, 2], updates, reduction="mean", opset=29, expected=expected)


def test_a_bad_index_is_named_and_the_model_stays_usable_at_any_size():
    b = Builder()
    x, rows = b.input(randn(1, 2), "x", ["n", 2]), b.input(np.int64([[0]]), "rows", ["m", 1])
    model = tw.compile(
        b.model(b.node("ScatterND", x, rows, b.input(randn(1, 2), "new", ["m", 2]), name="put"))
    )
    for bad in (5, -6, 2**62):
        with pytest.raises(tw.InputError, match=r"put.*index is out of range"):
            model.run({"x": randn(5, 2), "rows": np.int64([[0], [bad]]), "new": randn(2, 2)})
    for rows in ([4, -5], []):
        rows, new = np.int64(rows), randn(len(rows), 2)
        (got,) = model.run({"x": randn(5, 2), "rows": rows[:, None], "new": new}).values()
        np.testing.assert_array_equal(got, scattered(randn(5, 2), rows, new, "none"))


def test_updates_of_another_shape_are_refused():
    with pytest.raises(tw.ModelError, match=r"\[2, 3\] must be \[2, 4\]"):
        tw.compile(one_node("ScatterND", randn(3, 4), [[0], [1]], randn(2, 3))[0])


@pytest.mark.parametrize("given", [(), ([2, 3, 6, 7],)])
def test_max_unpool_puts_each_value_at_its_flat_index(given):
    x, shape = randn(2, 3, 3, 4), given[0] if given else (2, 3, 5, 7)
    indices = np.random.default_rng(0).permutation(np.prod(shape))[: x.size].reshape(x.shape)
    expected = scattered(np.zeros(np.prod(shape), np.float32), indices, x, "none").reshape(shape)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}
    check_node("MaxUnpool", x, indices, *given, expected=expected, **window)
