import numpy as np
import onnx
import pytest
from dynamic_shapes import check_at_sizes
from onnx_builder import Builder, check_model, check_node, randn

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx import describe_model, import_model

X = randn(2, 3, 4)


def model_of(body, functions):
    header = '<ir_version: 10, opset_import: ["": 21, "my": 1]>'
    return onnx.parser.parse_model(f"{header} g (float[2, 3, 4] x) => (y) {{ {body} }} {functions}")


def function(text, opset=21):
    return f'<domain: "my", opset_import: ["": {opset}, "my": 1]> {text}\n'


def leaky(x, alpha):
    return np.where(x < 0, x * np.float32(alpha), x)


def test_an_attribute_comes_from_the_call_or_the_default_or_is_left_out():
    functions = function(
        "Given <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"
    )
    functions += function("Bare <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }")
    body = "a = my.Given <slope = 0.25> (x)  b = my.Given (x)  c = my.Bare (x)  y = Sum (a, b, c)"
    check_model(model_of(body, functions), {"x": X}, [leaky(X, 0.25) + leaky(X, 0.5) + leaky(X, 0.01)])


def test_nested_calls_pass_attributes_on_and_keep_their_names_apart():
    functions = function(
        "Outer <k> (x) => (y) { t = my.Inner <n: float = @k> (x)  y = my.Inner <n = 3.0> (t) }"
    )
    functions += function(
        "Inner <n> (y) => (x) { t = Constant <value_float: float = @n> ()  x = Add (y, t) }"
    )
    model = model_of("t = Neg (x)  u = my.Outer <k = 2.0> (t)  y = Mul (u, t)", functions)
    check_model(model, {"x": X}, [(5 - X) * -X])


def test_a_function_follows_its_own_opset():
    model = model_of("y = my.Old (x)", function("Old (x) => (y) { y = Softmax (x) }", opset=11))
    check_model(model, {"x": X}, [np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)])


def test_inputs_and_outputs_that_a_call_leaves_out_are_absent_inside():
    functions = function("Bound (x, low, high) => (y, z) { y = Clip (x, low, high)  z = Neg (low) }")
    model = model_of('h = Constant <value_float = 0.5> ()  y = my.Bound (x, "", h)', functions)
    check_model(model, {"x": X}, [np.minimum(X, 0.5)])


def test_a_reference_is_resolved_inside_a_branch():
    branches = """then_branch = a () => (p) { p = LeakyRelu <alpha: float = @slope> (x) },
                  else_branch = b () => (q) { q = Neg (x) }"""
    body = f"yes = Constant <value = bool {{1}}> ()  y = If <{branches}> (yes)"
    model = model_of("y = my.Pick <slope = 0.5> (x)", function(f"Pick <slope> (x) => (y) {{ {body} }}"))
    check_model(model, {"x": X}, [leaky(X, 0.5)])


def test_a_function_that_calls_itself_is_an_error():
    functions = function("A (x) => (y) { y = my.B (x) }") + function("B (x) => (y) { y = my.A (x) }")
    with pytest.raises(ModelError, match="calls itself"):
        import_model(model_of("y = my.A (x)", functions))


def test_an_unsupported_operator_inside_a_function_is_named():
    model = model_of("y = my.A (x)", function("A (x) => (y) { y = my.Odd (x) }"))
    assert [node.operator for node in describe_model(model).unsupported] == ["my.Odd"]
    with pytest.raises(UnsupportedError, match=r"my\.Odd"):
        import_model(model)


def test_an_operator_with_a_body_refuses_an_unknown_attribute():
    with pytest.raises(UnsupportedError, match="'novel'"):
        check_node("HannWindow", np.int64(4), novel=1, expected=X)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        (
            "Attention",
            [randn(2, 4, 5, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 6)],
            {"is_causal": 1, "opset": 23},
        ),
        (
            "RotaryEmbedding",
            [randn(2, 3, 4, 8), randn(9, 4), -randn(9, 4), np.arange(8).reshape(2, 4)],
            {"opset": 23},
        ),
        ("SoftmaxCrossEntropyLoss", [randn(4, 5), np.int64([0, 4, 2, 1])], {"ignore_index": 2, "opset": 13}),
        ("HannWindow", [np.int64(7)], {"periodic": 0}),
    ],
)
def test_operators_defined_by_a_body(op, inputs, attrs):
    check_node(op, *inputs, **attrs)


def test_one_build_of_attention_serves_a_prefill_and_each_step_after_it():
    b, empty = Builder(23), np.float32(0)
    shapes = {
        "q": ["b", 4, "new", 8],
        "k": ["b", 2, "new", 8],
        "v": ["b", 2, "new", 8],
        "mask": ["new", "all"],
    }
    shapes |= {"keys": ["b", 2, "past", 8], "values": ["b", 2, "past", 8]}
    model = b.model(*b.node("Attention", *(b.input(empty, *pair) for pair in shapes.items()), outputs=3))
    runs = [{"b": 2, "new": new, "past": past, "all": new + past} for new, past in ((5, 0), (1, 5), (2, 17))]
    feeds = [
        {name: randn(*(run.get(d, d) for d in dims)) + i / 4 for i, (name, dims) in enumerate(shapes.items())}
        for run in runs
    ]
    check_at_sizes(model, feeds)
