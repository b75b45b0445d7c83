"""Models that are compiled at first use."""

import numpy as np
import onnx
import pytest
from onnx_builder import Builder, one_node, randn

import tilewright as tw
from tilewright import driver

X = randn(2, 3, 4)


@pytest.fixture
def compiles(monkeypatch):
    """The input values of each program that was built."""
    seen, real = [], driver.compile_program

    def counted(*arguments):
        program = real(*arguments)
        seen.append({name: np.asarray(x).tolist() for name, x in (arguments[-1].input_values or {}).items()})
        return program

    monkeypatch.setattr(driver, "compile_program", counted)
    return seen


def summing():
    b = Builder()
    x, axes = b.input(X, "x", ["n", 3, 4]), b.input([0], "axes", ["count"])
    return b.model(b.node("ReduceSum", x, axes, keepdims=0))


def result(model, **feeds):
    (array,) = model.run(feeds).values()
    return array


def test_each_value_is_compiled_once_and_serves_any_batch(compiles):
    model = tw.compile(summing())
    assert isinstance(model, tw.Model) and [spec.name for spec in model.inputs] == ["x", "axes"]
    for x, axes in ((X, [1]), (X, [0, 2]), (randn(5, 3, 4), [1])):
        np.testing.assert_allclose(result(model, x=x, axes=axes), x.sum(tuple(axes)), atol=1e-5)
    assert compiles == [{"axes": [1]}, {"axes": [0, 2]}]


def test_values_are_asked_for_until_there_are_enough():
    b = Builder()
    y = b.node("Unsqueeze", b.input(X, "x"), b.input([0], "new"))
    model = tw.compile(b.model(b.node("ReduceMax", y, b.input([0], "axes"), keepdims=0)))
    np.testing.assert_array_equal(result(model, x=X, new=[1], axes=[2]), X[:, None].max(2))


def test_saving_and_tuning_need_the_values(tmp_path):
    with pytest.raises(tw.UnsupportedError, match="input_values for 'axes'"):
        tw.tune(summing(), records=tmp_path / "records.jsonl")
    with pytest.raises(tw.UnsupportedError, match="input_values for 'axes'"):
        tw.compile(summing()).save(tmp_path / "m.tw")
    tw.compile(summing(), input_values={"axes": [2]}).save(tmp_path / "m.tw")
    np.testing.assert_allclose(result(tw.load(tmp_path / "m.tw"), x=X), X.sum(2), atol=1e-5)


def test_a_bad_value_is_named_and_the_model_stays_usable():
    model = tw.compile(summing())
    with pytest.raises(tw.InputError, match=r"'axes' = \[7\]"):
        result(model, x=X, axes=[7])
    with pytest.raises(tw.InputError, match="'axes' has type int32"):
        result(model, x=X, axes=np.int32([0]))
    with pytest.raises(tw.InputError, match="missing input 'axes'"):
        result(model, x=X)
    assert result(model, x=X, axes=[0]).shape == (3, 4)


def test_an_input_with_no_rank_is_compiled_for_each_shape(tmp_path):
    proto, _ = one_node("Mul", X, np.float32(2))
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model = tw.compile(tmp_path / "m.onnx")
    for file in tmp_path.iterdir():
        file.unlink()
    for x in (X, X[0]):
        np.testing.assert_array_equal(result(model, x0=x), x * 2)


@pytest.mark.parametrize(
    ("values", "message"),
    [([1], "maps names to arrays"), ({"axes": [[0], [1, 2]]}, "not an array"), ({"axis": [1]}, "no input")],
)
def test_values_that_are_not_the_inputs_arrays_are_named(values, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(summing(), input_values=values)
