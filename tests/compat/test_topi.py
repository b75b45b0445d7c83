"""topi's arguments and defaults reach the operators as TVM means them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tilewright.compat import tvm
from tilewright.compat.tvm import te, topi
from tilewright.ir.evaluate import evaluate

nn = topi.nn
IMAGE, WEIGHTS, MATRIX = (1, 4, 7, 8), (6, 4, 3, 2), (4, 6)
LAST, HWIO = (0, 2, 3, 1), (2, 3, 1, 0)


def windows(x, window, pads, stride=1, fill=0):
    padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    return sliding_window_view(padded, window, (2, 3))[:, :, ::stride, ::stride]


def conv(x, w, pads=((0, 0), (0, 0)), stride=1):
    return np.einsum("ncyxij,kcij->nkyx", windows(x, w.shape[2:], pads, stride), w)


def normed(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


CASES = {
    "four pads": (
        [IMAGE, WEIGHTS],
        lambda x, w: nn.conv2d(x, w, 2, (1, 0, 2, 3), 1),
        lambda x, w: conv(x, w, [(1, 2), (0, 3)], 2),
    ),
    "same": (
        [IMAGE, WEIGHTS],
        lambda x, w: nn.conv2d_nchw(x, w, (1, 1), "SAME", 1),
        lambda x, w: conv(x, w, [(1, 1), (1, 0)]),
    ),
    "nhwc": (
        [IMAGE, WEIGHTS],
        lambda x, w: nn.conv2d_nhwc(topi.transpose(x, LAST), topi.transpose(w, HWIO), 1, (1, 2), 1),
        lambda x, w: conv(x, w, [(1, 1), (2, 2)]).transpose(LAST),
    ),
    "groups": (
        [IMAGE, (6, 2, 3, 3)],
        lambda x, w: nn.group_conv2d_nchw(x, w, 1, 0, 1, 2),
        lambda x, w: np.concatenate([conv(x[:, :2], w[:3]), conv(x[:, 2:], w[3:])], 1),
    ),
    "depthwise": (
        [IMAGE, (4, 1, 3, 3)],
        lambda x, w: nn.depthwise_conv2d_nchw(x, w, 1, "VALID", 1),
        lambda x, w: conv(x, w * np.eye(4, dtype="float32")[..., None, None]),
    ),
    "transposed": (
        [IMAGE, (4, 2, 3, 3)],
        lambda x, w: nn.conv2d_transpose_nchw(x, w, (1, 1), 1, "float32", (0, 0)),
        lambda x, w: conv(x, w.swapaxes(0, 1)[..., ::-1, ::-1], [(1, 1), (1, 1)]),
    ),
    "conv1d": (
        [(1, 4, 8), (6, 4, 3)],
        lambda x, w: nn.conv1d(x, w, padding=(2, 1)),
        lambda x, w: conv(x[:, :, None], w[:, :, None], [(0, 0), (2, 1)])[:, :, 0],
    ),
    "max pool": (
        [IMAGE],
        lambda x: nn.pool2d(x, (3, 2), (2, 2), (1, 1), (1, 0, 2, 1), "max"),
        lambda x: windows(x, (3, 2), [(1, 2), (0, 1)], 2, -np.inf).max((4, 5)),
    ),
    "average pool counts pads": (
        [IMAGE],
        lambda x: nn.pool2d(x, (2, 2), (1, 1), (1, 1), (1, 1, 1, 1), "avg"),
        lambda x: windows(x, (2, 2), [(1, 1), (1, 1)]).mean((4, 5)),
    ),
    "global pool": (
        [IMAGE],
        lambda x: nn.global_pool(x, "max", "NHWC"),
        lambda x: x.max((1, 2), keepdims=True),
    ),
    "adaptive": ([IMAGE], lambda x: nn.adaptive_pool(x, (7, 1), "avg"), lambda x: x.mean(3, keepdims=True)),
    "dense": ([MATRIX, (5, 6), (5,)], nn.dense, lambda x, w, b: x @ w.T + b),
    "int8 dense": (
        [MATRIX],
        lambda x: nn.dense(*[topi.cast(x * 30, "int8")] * 2, out_dtype="int32"),
        lambda x: (x @ x.T * 900).astype("int32"),
    ),
    "batch matmul": ([(2, 3, 4), (2, 5, 4)], nn.batch_matmul, lambda a, b: a @ b.swapaxes(1, 2)),
    "matmul": ([MATRIX], lambda a: topi.matmul(a, a, transp_a=True), lambda a: a.T @ a),
    "softmax": ([MATRIX], lambda x: nn.softmax(x, 0), lambda x: np.exp(x) / np.exp(x).sum(0)),
    "layer norm": (
        [MATRIX, (6,), (6,)],
        lambda x, g, b: nn.layer_norm(x, g, b, [1]),
        lambda x, g, b: normed(x, 1) * g + b,
    ),
    "group norm": (
        [IMAGE, (4,)],
        lambda x, g: nn.group_norm(x, g, g, 2, 1, [2, 3]),
        lambda x, g: (normed(x.reshape(2, -1), 1).reshape(IMAGE) + 1) * g[:, None, None],
    ),
    "batch norm": (
        [IMAGE, (8,)],
        lambda x, g: nn.batch_norm(x, g, g, g, g * g + 1, axis=3, center=False)[0],
        lambda x, g: (x - g) / np.sqrt(g * g + 1 + 1e-5) * g,
    ),
    "prelu": ([IMAGE, (4,)], nn.prelu, lambda x, s: np.where(x > 0, x, x * s[:, None, None])),
    "pad": (
        [MATRIX],
        lambda x: nn.pad(x, [1, 2], pad_value=3),
        lambda x: np.pad(x, [(1, 1), (2, 2)], constant_values=3),
    ),
    "upsampling": ([IMAGE], lambda x: nn.upsampling(x, 2, 3), lambda x: x.repeat(2, 2).repeat(3, 3)),
    "flatten": ([IMAGE], nn.flatten, lambda x: x.reshape(1, -1)),
    "sum": (
        [IMAGE],
        lambda x: topi.sum(x, axis=(1, 3), keepdims=True),
        lambda x: x.sum((1, 3), keepdims=True),
    ),
    "argmax": ([MATRIX], lambda x: topi.argmax(x, axis=1), lambda x: x.argmax(1).astype("int32")),
    "any": ([MATRIX], lambda x: topi.any(topi.greater(x, 3), axis=0), lambda x: (x > 3).any(0)),
    "where": ([MATRIX], lambda x: topi.where(x, topi.abs(x), 9), lambda x: np.where(x, abs(x), 9)),
    "clip": ([MATRIX], lambda x: topi.clip(topi.exp(x), 0.5, 2), lambda x: np.exp(x).clip(0.5, 2)),
    "no change": ([MATRIX], lambda x: topi.reshape(x, MATRIX), lambda x: x),
    "expand": ([MATRIX], lambda x: topi.expand_dims(x, -1, 2), lambda x: x[..., None, None]),
    "stack": ([MATRIX], lambda x: topi.stack([x, -x], 1), lambda x: np.stack([x, -x], 1)),
    "split": ([MATRIX], lambda x: topi.split(x, [1, 4], 1)[1], lambda x: x[:, 1:4]),
    "slice": ([MATRIX], lambda x: topi.strided_slice(x, [3, 1], [0, 99], [-1]), lambda x: x[3:0:-1, 1:]),
    "tile": (
        [MATRIX],
        lambda x: topi.tile(topi.repeat(x, 2, -1), (2, 1, 3)),
        lambda x: np.tile(x.repeat(2, 1), (2, 1, 3)),
    ),
    "take": (
        [MATRIX, (9,)],
        lambda x, i: topi.take(x, i.astype("int32"), axis=0),
        lambda x, i: x.take(i.astype(int), 0, mode="clip"),
    ),
    "full": ([MATRIX], lambda x: topi.full_like(x, 2) + x, lambda x: x + 2),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_matches_numpy(whole, name):
    shapes, operator, reference = CASES[name]
    inputs, arrays = [te.placeholder(shape) for shape in shapes], [whole(*shape) for shape in shapes]
    output = operator(*inputs)
    assert isinstance(output.op, te.ComputeOp)
    (found,) = evaluate([output.native], {tensor.native: array for tensor, array in zip(inputs, arrays)})
    assert_allclose(found, reference(*arrays), rtol=1e-5, atol=1e-5, strict=True)


def test_a_convolution_gets_the_automatic_schedule_or_the_scripts(run, nest, whole):
    x, w = te.placeholder(IMAGE, name="x"), te.placeholder(WEIGHTS, name="w")
    y = nn.conv2d(x, w, 1, 1, 1)
    arrays = whole(*IMAGE), whole(*WEIGHTS)
    s = topi.generic.schedule_conv2d_nchw([y])
    assert "pad_temp" not in str(tvm.lower(s, [x, w, y]))
    assert_array_equal(run(s, [x, w, y], *arrays), expected := conv(*arrays, [(1, 1), (1, 1)]))
    s[y.op.input_tensors[0]].compute_at(s[y], y.op.axis[2])
    assert "pad_temp: float32[1, 4, 3, 10]" in str(tvm.lower(s, [x, w, y]))
    assert_array_equal(run(s, [x, w, y], *arrays), expected)
    assert topi.utils.get_const_tuple(y.shape) == expected.shape


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: nn.global_pool(x, "max", "NCHW16c"), "NCHW16c"),
        (lambda x: nn.conv2d(x, x, 1, 0, 1, "NCHW", "HWIO"), "OIHW"),
        (lambda x: topi.image.resize2d(x, [0] * 4, (9, 9), method="cubic"), "cubic"),
        (lambda x: topi.image.resize2d(x, [0] * 4, (9, 9), method="nearest_neighbor"), "rounding_method"),
        (lambda x: nn.conv2d_NCHWc, "te.compute"),
    ],
)
def test_what_would_differ_from_tvm_is_refused(use, message):
    with pytest.raises(tw.UnsupportedError, match=message):
        use(te.placeholder(IMAGE))


def test_numpy_references_agree_with_the_operators(run, whole):
    x, w = te.placeholder((2, 4, 7, 6)), te.placeholder((4, 2, 3, 2))
    image, weights = whole(2, 4, 7, 6), whole(4, 2, 3, 2)
    grouped = topi.cuda.group_conv2d_nchw(x, w, (2, 1), (1, 0, 2, 1), 1, 2)
    found = run(None, [x, w, topi.elemwise_sum([grouped] * 3)], image, weights)
    assert_allclose(found, 3 * topi.testing.conv2d_nchw_python(image, weights, (2, 1), (1, 0, 2, 1), 2))
    found = run(None, [x, w, nn.depthwise_conv2d_nchw(x, w, 1, "SAME", 1)], image, weights)
    assert_allclose(found, topi.testing.depthwise_conv2d_python_nchw(image, weights, 1, "SAME"))
    assert_allclose(run(None, [x, nn.softmax(x, 1)], image), topi.testing.softmax_python(image), rtol=1e-5)
    w, weights = te.placeholder((3, 2, 6, 5)), whole(3, 2, 6, 5)
    found = run(None, [x, w, nn.conv2d_nhwc(x, w, 2, 1, 1)], image, weights)
    assert_allclose(found, topi.testing.conv2d_nhwc_python(image, weights, 2, 1))
