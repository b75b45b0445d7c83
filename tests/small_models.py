"""Whole models that compile in a moment, and the measure by which a whole model is right."""

import numpy as np
from onnx import TensorProto
from onnx_builder import Builder, randn, run_onnxruntime

TOLERANCE = 2e-4  # of each output's largest value


def classifier(batch=1):
    """(model, feeds) with four tasks. `batch` may be a symbol, and then the feeds have a batch of 2."""
    b = Builder()
    x = b.input(randn(batch if isinstance(batch, int) else 2, 16, 12, 12), "image", [batch, 16, 12, 12])
    y = b.node("Conv", x, randn(16, 16, 3, 3) / 12, randn(16), pads=[1] * 4)
    y = b.node("MaxPool", b.node("Relu", y), kernel_shape=[2, 2], strides=[2, 2])
    y = b.node("Flatten", b.node("GlobalAveragePool", y))
    return b.model(b.node("Gemm", y, randn(10, 16), randn(10), transB=1, name="logits")), b.feeds


def convolution(channels=16, size=12):
    """(model, feeds) with one task, which Winograd's algorithm suits."""
    b = Builder()
    x, weights = b.input(randn(1, channels, size, size), "image"), randn(channels, channels, 3, 3)
    return b.model(b.node("Relu", b.node("Conv", x, weights, pads=[1] * 4))), b.feeds


def stored_in(dtype):
    """A model of one task whose residual and result are stored in this type."""
    b = Builder(opset=25)
    residual = b.input(np.ones((8, 24), dtype))
    y = b.node("MatMul", b.input(randn(8, 16)), randn(16, 24))
    y = b.node("Add", y, b.node("Cast", residual, to=TensorProto.FLOAT))
    return b.model(b.node("CastLike", y, residual))


def bfloat16_weights():
    """(model, feeds) in float32, with weights that the compiler keeps in bfloat16."""
    b = Builder()
    weights = randn(128, 128).astype("bfloat16").astype("float32")
    return b.model(b.node("MatMul", b.input(randn(1, 128)), weights)), b.feeds


def embedding():
    """(model, feeds) that looks up three of ten rows."""
    b = Builder()
    return b.model(b.node("Gather", randn(10, 4), b.input([0, 9, -10], "ids"), name="lookup")), b.feeds


def decoder():
    """One head of causal attention over a cache, with every dimension symbolic."""
    b = Builder()
    ids = b.input(np.int64([[0]]), "ids", ["batch", "length"])
    cache = b.input(randn(1, 0, 8), "cache", ["batch", "past", 8])
    x = b.node("Gather", randn(10, 8), ids)
    keys = b.node("Concat", cache, b.node("MatMul", x, randn(8, 8) / 3), axis=1)
    past, total = (b.node("Gather", b.node("Shape", value), 1) for value in (cache, keys))
    rows = b.node("Unsqueeze", b.node("Range", past, total, 1), [1])
    visible = b.node("LessOrEqual", b.node("Range", 0, total, 1), rows)
    scores = b.node("MatMul", x, b.node("Transpose", keys, perm=[0, 2, 1]))
    weights = b.node("Softmax", b.node("Where", visible, scores, np.float32(-np.inf)))
    return b.model(b.node("MatMul", weights, keys), keys)


def running_sums():
    b, body = Builder(), Builder()
    total = body.node("Add", body.input(randn(3), "total"), body.input(randn(3), "row"))
    graph = body.model(total, body.node("Identity", total)).graph
    rows, start = b.input(randn(2, 3), "rows", ["steps", 3]), np.zeros(3, "float32")
    return b.model(b.node("Scan", start, rows, outputs=2, name="sums", body=graph, num_scan_inputs=1)[1])


def unsupported():
    b = Builder()
    x = b.node("Frobnicate", b.input(randn(3)), name="first")
    return b.model(b.node("Twiddle", b.node("Relu", x), name="second"))


def assert_close(ours, theirs):
    for got, want in zip(ours, theirs, strict=True):
        atol = TOLERANCE * max(
            np.abs(want).max(initial=0), 0.01
        )  # an output may be nothing but rounding error
        np.testing.assert_allclose(got, want, rtol=0, atol=atol, strict=True)


def assert_right(compiled, model, feeds):
    assert_close(compiled.run(feeds).values(), run_onnxruntime(model, feeds))
