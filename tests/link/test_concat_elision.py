"""A concatenation runs no kernel where its parts can be written into it."""

import numpy as np
import pytest
from onnx_builder import Builder, poisoned, randn, run_onnxruntime

from tilewright.graph import passes
from tilewright.runtime.model import profile


@pytest.fixture(autouse=True)
def no_bands(monkeypatch):
    """A concatenation of large images would join the pointwise convolution after it."""
    monkeypatch.setattr(passes, "_BANDS", (0,))


def joined(widths, batch=1, nested=False, twice=False, dims=None):
    """The first part is also read after the concatenation."""
    b = Builder()
    x = b.input(randn(batch, 8, 5, 6), "x", dims)
    parts = [b.node("Conv", x, randn(n, 8, 1, 1) + k) for k, n in enumerate(widths)]
    inner = [b.node("Concat", *parts[1:], axis=1)] if nested else parts[1:]
    reads = [b.node("Conv", inner[0], randn(8, sum(widths[1:]), 1, 1))] if nested else []
    whole = b.node("Concat", parts[0], *inner, *parts[:1] * twice, axis=1)
    y = b.node("Conv", whole, randn(widths[0], sum(widths) + widths[0] * twice, 1, 1))
    return b.model(b.node("Add", y, parts[0]), *reads), b.feeds


@pytest.mark.parametrize(
    ("case", "copies"),
    [
        (joined([16, 32, 5]), False),
        (joined([16, 32, 16], nested=True), None),
        (joined([8, 16]), True),
        (joined([16, 16], batch=2), True),
        (joined([16, 16], twice=True), True),
    ],
    ids=["whole blocks", "nested", "part of a block", "batch", "repeated part"],
)
def test_a_concatenation_is_right_and_is_copied_only_where_it_must_be(case, copies):
    model, feeds = case
    compiled = poisoned(model)
    for got, expected in zip(compiled.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())
    if copies is not None:
        assert any("concat" in row.spec.operators for row in profile(compiled, feeds, runs=1)) == copies


@pytest.mark.parametrize("nested", [False, True])
def test_with_dynamic_shapes_only_a_batch_of_several_is_copied(nested):
    model, _ = joined([16, 32, 16], nested=nested, dims=["n", 8, "h", "w"])
    compiled = poisoned(model)
    for shape in ((1, 8, 5, 6), (2, 8, 3, 4), (1, 8, 40, 41), (3, 8, 9, 1), (1, 8, 1, 1)):
        feeds = {"x": randn(*shape)}
        for got, expected in zip(compiled.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())
        copies = any("concat" in row.spec.operators for row in profile(compiled, feeds, runs=1))
        assert copies == (shape[0] > 1)
