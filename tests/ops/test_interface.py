import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from tilewright import ops, te
from tilewright.errors import ExpressionError

PAGE = Path(__file__).parents[2] / "docs/operators.md"


def documented_signatures():
    found = {}
    for row in PAGE.read_text().splitlines():
        first, second, *_ = [*row.split(" | "), ""]
        if shared := re.fullmatch(r"\| `(\(.*\))`", first):
            found |= dict.fromkeys(re.findall(r"`(\w+)`", second), shared[1])
        elif first.startswith("| "):
            found |= dict(re.findall(r"`(\w+)(\(.*?\))`", first))
    return found


def spelt(op):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(op).parameters.values()]
    return str(inspect.Signature(parameters)).replace("'", '"')


def test_the_page_gives_the_signature_of_every_operator_and_no_other():
    assert documented_signatures() == {name: spelt(getattr(ops, name)) for name in ops.__all__}


def test_the_pages_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(example, {})


def test_the_package_holds_no_operator_beyond_the_public_ones():
    assert sorted(name for name, value in vars(ops).items() if inspect.isfunction(value)) == ops.__all__


def test_every_operator_has_its_own_name_and_can_be_pickled():
    for name in ops.__all__:
        op = getattr(ops, name)
        assert op.__name__ == name
        assert pickle.loads(pickle.dumps(op)) is op


def tensor(*shape, dtype="float32"):
    return te.placeholder(shape, dtype, "x")


X, W, INTS = tensor(1, 4, 8, 8), tensor(6, 4, 3, 3), tensor(1, 4, 8, 8, dtype="int32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv(np.ones((1, 4, 8, 8)), W), "conv takes tensors, not ndarray.*te.placeholder"),
        (lambda: ops.conv(X, weights=None), "conv takes tensors, not NoneType"),
        (lambda: ops.relu(np.ones(3)), "te.placeholder"),
        (lambda: ops.add(1, 2), "add takes tensors"),
        (lambda: ops.reshape(X, (4, 64)), "by name: shape="),
        (lambda: ops.concat([X, X]), r"concat\(\*tensors\)"),
        (lambda: ops.add(X, INTS), "float32 and int32.*ops.cast"),
        (lambda: ops.mul(INTS, 0.5), "0.5 is not a value of int32"),
        (lambda: ops.add(X, W), "do not broadcast"),
        (lambda: ops.conv(X, W, layout="NCW"), "Choose from: NCHW, NHWC"),
        (lambda: ops.conv(X, W, layout="NHWC"), r"8 channels.*\(\*window, channels / groups, outputs\)"),
        (lambda: ops.conv(X, tensor(6, 1, 3, 3), groups=4), "4 groups must divide"),
        (lambda: ops.conv(X, W, groups=0), "groups must be a whole number from 1 up"),
        (lambda: ops.conv(X, tensor(6, 4, 3)), "same rank"),
        (lambda: ops.conv(INTS, W), "ops.cast"),
        (lambda: ops.conv(tensor(4, 8), tensor(6, 8)), "batch axis and a channel axis"),
        (lambda: ops.conv(X, W, strides=(1, 1, 1)), "strides must be .* or 2 of them"),
        (lambda: ops.conv(X, W, dilations=1.5), "dilations must be a whole number"),
        (lambda: ops.conv(X, W, pads=(1, 1, 1, 1)), r"2 entries.*\(before, after\)"),
        (lambda: ops.conv(X, W, pads="same"), "pads must be"),
        (lambda: ops.conv(X, W, pads=-1), "from 0 up"),
        (lambda: ops.conv(X, W, dilations=4), r"window \(9, 9\) is larger than the padded input \(8, 8\)"),
        (lambda: ops.depthwise_conv(X, W), r"\(channels, multiplier, \*window\)"),
        (lambda: ops.conv_transpose(X, W), r"\(channels, outputs / groups, \*window\)"),
        (lambda: ops.conv_transpose(X, tensor(4, 2, 3, 3), pads=5), "leave nothing"),
        (lambda: ops.max_pool(X, window=0), "window must be"),
        (lambda: ops.average_pool(INTS, window=2), "takes floats.*ops.cast"),
        (lambda: ops.max_pool_grad(X, X, window=2, strides=2), r"\(1, 4, 8, 8\), but .* \(1, 4, 4, 4\)"),
        (lambda: ops.average_pool_grad(X, X, window=3, layout="NHWC"), r"gives \(1, 2, 6, 8\)"),
        (lambda: ops.adaptive_max_pool(tensor(1, 2, 0), size=1), "empty"),
        (lambda: ops.resize(X, size=4, method="cubic"), "Choose from: nearest, linear"),
        (lambda: ops.resize(X, size=4, coordinates="centre"), "Choose from: half_pixel"),
        (lambda: ops.resize(INTS, size=4, method="linear"), "takes floats"),
        (lambda: ops.matmul(X, W), "a column for each row"),
        (lambda: ops.batch_matmul(tensor(2, 3), tensor(3, 4), transpose_b=True), r"\(3, 4\) transposed"),
        (lambda: ops.batch_matmul(tensor(3), tensor(3, 4)), "Use ops.matmul"),
        (lambda: ops.dense(X, tensor(8, 5)), r"\(outputs, inputs\)"),
        (lambda: ops.dense(X, tensor(5, 8), tensor(8)), r"must be \(5,\)"),
        (lambda: ops.softmax(X, axes=4), "Its axes are -4 to 3"),
        (lambda: ops.reduce_sum(X, axes=(1, -3)), "twice"),
        (lambda: ops.argmax(tensor(3, 0)), "empty"),
        (lambda: ops.layer_norm(X, tensor(4)), r"scale .* must be float32 \(8,\)"),
        (lambda: ops.batch_norm(X, tensor(4), tensor(8)), r"variance .* must be float32 \(4,\)"),
        (lambda: ops.group_norm(X, groups=3), "Choose a divisor"),
        (lambda: ops.reshape(X, shape=(3, -1)), "multiply to 256"),
        (lambda: ops.reshape(X, shape=(-1, -1)), "one -1"),
        (lambda: ops.squeeze(X, axes=1), r"only \(0,\) have size 1"),
        (lambda: ops.transpose(X, perm=(1, 0)), "each axis once"),
        (lambda: ops.broadcast_to(X, shape=(1, 1, 8, 8)), "cannot broadcast"),
        (lambda: ops.split(X, parts=3, axis=1), "divides it"),
        (lambda: ops.split(X, parts=(1, 2), axis=1), "add up"),
        (lambda: ops.slice(X, steps=0), "no step may be 0"),
        (lambda: ops.slice(X, starts=(0, 1), stops=(1,)), "do not make a slice"),
        (lambda: ops.slice(tensor(te.symbol("n")), starts=1), "symbolic"),
        (lambda: ops.take(X, axis=1, position=4), "-4 to 3"),
        (lambda: ops.pad(INTS, pads=1, value=0.5), "not a value of int32"),
        (lambda: ops.gather(X, X), "must be integers"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ExpressionError, match=message):
        call()
