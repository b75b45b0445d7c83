import numpy as np
import pytest
from exported import Failure, Loaded, assert_same, export_with
from onnx_builder import randn

import tilewright as tw
from tilewright import te

pytestmark = pytest.mark.slow


def matmul(m, n, depth):
    a, b = te.placeholder((m, depth), name="a"), te.placeholder((depth, n), name="b")
    k = te.reduce_axis(depth)
    return [a, b, te.compute((m, n), lambda i, j: te.sum(a[i, k] * b[k, j], k), "c")]


def test_a_built_kernel_keeps_its_schedule_and_needs_no_weights(tmp_path):
    s = tw.Schedule(matmul(7, 24, 50))
    s.parallel("c", s.loops("c")[0])
    built, feeds = tw.build(s), {"a": randn(7, 50), "b": randn(50, 24)}
    (export_with(built, tmp_path) / "model.weights").unlink()
    with Loaded(tmp_path) as loaded:
        assert_same(loaded.run(feeds), [built(*feeds.values())])


def test_sizes_stay_symbolic_unless_shapes_fix_them(tmp_path):
    m, k = te.symbol("m"), te.symbol("k")
    a, b, c = matmul(m, 4, k)
    doubled = te.compute((m, 4), lambda i, j: c[i, j] * 2, "doubled")
    s = tw.Schedule([a, b, doubled])  # `c` needs a workspace of a symbolic size
    built = tw.build(s)
    with Loaded(export_with(s, tmp_path / "open")) as loaded:
        for m, n, k in ((1, 4, 1), (67, 4, 300), (5, 4, 2)):
            assert_same(loaded.run({"a": randn(m, k), "b": randn(k, n)}), [built(randn(m, k), randn(k, n))])
        with pytest.raises(Failure, match=r"m must be at least 1\. In this run m is 0"):
            loaded.run({"a": randn(0, 2), "b": randn(2, 4)})
    with Loaded(export_with(built, tmp_path / "fixed", input_shapes={"a": (2, 3), "b": (3, 4)})) as loaded:
        assert loaded.outputs[0].shape[:2] == [2, 4]


def test_sizes_that_are_formulas_are_solved_and_checked(tmp_path):
    n, twin = te.symbol("n"), te.symbol("n")
    x, w = te.placeholder((2 * n + 1,), name="x"), te.placeholder((twin,), name="w")
    k = te.reduce_axis(twin)
    y = te.compute((n - twin,), lambda i: te.sum(x[2 * i + k] * w[k], k), "y")
    with Loaded(export_with([x, w, y], tmp_path)) as loaded:
        assert_same(
            loaded.run({"x": np.arange(9, dtype="f"), "w": np.float32([1, 10])}), [np.float32([10, 32])]
        )
        for length, message in ((8, "does not agree"), (3, "would be negative"), (1, "at least 1")):
            with pytest.raises(Failure, match=message):
                loaded.run({"x": np.zeros(length, "f"), "w": np.float32([1, 10])})


def test_a_size_that_no_input_gives_must_be_fixed(tmp_path):
    x = te.placeholder((1,), name="x")
    tensors = [x, te.compute((te.symbol("n"),), lambda i: x[0], "y")]
    with pytest.raises(tw.UnsupportedError, match="give input_shapes for 'y'"):
        tw.export(tensors, tmp_path)
    with Loaded(export_with(tensors, tmp_path, input_shapes={"y": (3,)})) as loaded:
        assert_same(loaded.run({"x": np.float32([7])}), [np.float32([7, 7, 7])])
