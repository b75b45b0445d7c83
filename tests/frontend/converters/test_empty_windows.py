"""Reductions that turn out to have nothing to reduce."""

import numpy as np
import pytest
from onnx_builder import Builder, check_node, randn

import tilewright as tw


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
def test_a_symbolic_axis_that_is_empty_has_no_position(operator):
    b = Builder()
    y = b.node(operator, b.input(randn(2, 3), "x", ["rows", "columns"]), axis=1, keepdims=0)
    model = tw.compile(b.model(y))
    with pytest.raises(tw.InputError, match="axis 1 is empty"):
        model.run({"x": randn(2, 0)})
    assert model.run({"x": randn(0, 0)})[y].shape == (0,)
    assert model.run({"x": randn(2, 3)})[y].tolist() == getattr(np, operator.lower())(randn(2, 3), 1).tolist()


def test_a_dilated_window_over_only_padding_gives_the_lowest_number():
    geometry = {"kernel_shape": [2, 2], "dilations": [3, 1], "pads": [1, 0, 1, 0]}
    check_node("MaxPool", randn(1, 2, 2, 3), expected=np.full((1, 2, 1, 2), np.finfo("f").min), **geometry)
    check_node("MaxPool", randn(1, 2, 2, 3), **geometry)
