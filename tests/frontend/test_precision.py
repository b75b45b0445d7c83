"""Models in float16 and bfloat16, and casts to the tiny types."""

import ml_dtypes
import numpy as np
import pytest
from compiling import calls_of
from onnx import TensorProto
from onnx_builder import Builder, check_node, one_node, randn, run_model, run_onnxruntime

import tilewright as tw
from tilewright.errors import UnsupportedError
from tilewright.ir.expr import FP16_TYPES
from tilewright.target import parse_target

NODES = [
    ("Softmax", [(3, 900)], {}),
    ("LayerNormalization", [(3, 900), (900,), (900,)], {}),
    ("InstanceNormalization", [(1, 3, 30, 30), (3,), (3,)], {}),
    ("ReduceMean", [(3, 5000)], {}),
    ("ReduceL2", [(3, 5000)], {}),
    ("AveragePool", [(1, 2, 20, 20)], {"kernel_shape": (9, 9)}),
    ("Gemm", [(5, 300), (7, 300), (7,)], {"transB": 1, "alpha": 0.3}),
    ("Conv", [(1, 8, 9, 9), (4, 8, 2, 2), (4,)], {}),
    ("Gelu", [(500,)], {}),
]


@pytest.mark.parametrize("dtype", FP16_TYPES)
@pytest.mark.parametrize(("operator", "shapes", "attrs"), NODES, ids=[node[0] for node in NODES])
def test_a_node_rounds_once(operator, shapes, attrs, dtype):
    inputs = [(randn(*shape) + 3).astype(dtype) for shape in shapes]
    (ours,) = run_model(*one_node(operator, *inputs, **attrs))
    (exact,) = run_onnxruntime(*one_node(operator, *(x.astype("float32") for x in inputs), **attrs))
    assert ours.dtype == dtype
    half_a_step = 0.51 * float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(ours.astype("float32"), exact, rtol=half_a_step, atol=1e-5)


def test_casts_and_comparisons_see_rounded_values():
    b = Builder()
    total = b.node("Add", b.input(np.float16([2048, 60000])), b.input(np.float16([1, 60000])))
    outputs = (
        b.node("Cast", total, to=TensorProto.FLOAT),
        b.node("Equal", total, "x0"),
        b.node("IsInf", total),
    )
    assert [x.tolist() for x in run_model(b.model(*outputs), b.feeds)] == [
        [2048, np.inf],
        [True, False],
        [False, True],
    ]


@pytest.mark.parametrize("dtype", FP16_TYPES)
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("rounded_by", ["Cast", "Equal"])
def test_a_half_that_one_reader_rounds_is_rounded_for_all(dtype, constant, rounded_by):
    b, x = Builder(), randn(40, 30).astype(dtype)
    s = b.node("Mul", x if constant else b.input(x), np.array(0.37, dtype))
    outputs = []
    if rounded_by == "Cast":  # as a converter to mixed precision leaves it
        least = b.node("ReduceMin", b.node("Cast", s, to=TensorProto.FLOAT), [1])
        least = b.node("CastLike", least, s)
    else:
        least = b.node("Neg", b.node("ReduceMax", b.node("Neg", b.node("Transpose", s)), [0]))
        least = b.node("Transpose", least)
        outputs.append(b.node("Equal", least, np.array(0, dtype)))
    above, *_ = run_model(b.model(b.node("Sub", s, least), *outputs), b.feeds)
    assert above.min(axis=1).tolist() == [0] * 40


@pytest.mark.parametrize("reader", ["Identity", "IsInf"])
def test_equal_halves_cancel_whoever_else_reads_one(reader):
    b = Builder()
    x, y = (b.input(randn(n, 50)[:8].astype("float16")) for n in (8, 9))
    product = b.node("Mul", x, y)
    model = b.model(b.node("Sub", product, b.node("Mul", y, x)), b.node(reader, product))
    assert not run_model(model, b.feeds)[0].any()


@pytest.mark.slow
def test_a_half_that_a_gpu_stores_in_16_bits_equals_the_one_that_it_came_from():
    b = Builder()
    s = b.node("Mul", b.input(np.abs(randn(2, 16, 8, 8)).astype("float16")), np.float16(0.37))
    r = b.node("Relu", s)
    model = b.model(b.node("Sub", r, s), b.node("Conv", r, randn(16, 16, 3, 3).astype("float16")))
    difference, _ = tw.compile(model, target="opencl").run(b.feeds).values()
    assert not difference.any()


def test_each_result_has_the_type_that_onnx_gives_it():
    x = randn(2, 8).astype("float16")
    results = run_model(*one_node("LayerNormalization", x, x[0], outputs=3))
    assert [result.dtype for result in results] == ["float16", "float32", "float32"]
    check_node("Pow", np.float32([1.0001]), np.float16([2]), expected=np.float32([1.0002]), rtol=1e-6)


def two_layers(dtype, widen=False):
    b = Builder()
    x = b.node(
        "Relu", b.node("Conv", b.input(randn(1, 32, 16, 16).astype(dtype)), randn(64, 32, 1, 1).astype(dtype))
    )
    x = b.node("Cast", x, to=TensorProto.FLOAT) if widen else x
    return b.model(
        b.node("Gemm", b.node("Flatten", x, axis=2), randn(256, 128).astype("float32" if widen else dtype))
    )


def anchored_steps(model, target):
    steps = calls_of(model, parse_target(target))
    return [step for step in steps if step.group.anchor]


def test_a_cpu_multiplies_halves_with_the_kernels_of_float32():
    half, single = (anchored_steps(two_layers(dtype), "cpu")[0] for dtype in ("float16", "float32"))
    assert half.kernel.code.source("llvm") == single.kernel.code.source("llvm")


@pytest.mark.parametrize(("widen", "expected"), [(False, [True, True]), (True, [True, False])])
def test_tensor_cores_take_only_what_the_model_has_as_float16(widen, expected):
    steps = anchored_steps(two_layers("float16", widen), "cuda -arch=sm_80")
    assert ["mma.sync" in step.kernel.code.source("ptx") for step in steps] == expected


@pytest.mark.parametrize(
    ("to", "attrs", "expected"),
    [
        (TensorProto.FLOAT8E4M3FN, {}, [0.3125, 3, 448, 448]),
        (TensorProto.FLOAT8E4M3FN, {"saturate": 0}, [0.3125, 3, np.nan, np.nan]),
        (TensorProto.FLOAT8E5M2FNUZ, {"opset": 21}, [0.3125, 3, 1024, np.nan]),
        (TensorProto.FLOAT8E8M0, {}, [0.5, 4, 1024, 2.0**127]),
        (TensorProto.FLOAT8E8M0, {"round_mode": "down", "saturate": 0}, [0.25, 2, 512, np.nan]),
        (TensorProto.FLOAT4E2M1, {}, [0.5, 3, 6, 6]),
    ],
)
def test_a_cast_to_a_tiny_float_follows_its_attributes(to, attrs, expected):
    (ours,) = run_model(
        *one_node("Cast", np.float32([0.3, 3, 1000, np.inf]), to=to, **{"opset": 24, **attrs})
    )
    np.testing.assert_array_equal(ours.astype("float32"), expected)


def test_tiny_types_are_moved_but_not_computed_with():
    x = np.arange(-3, 3).reshape(2, 3).astype("int4")
    assert run_model(*one_node("Transpose", x))[0].tolist() == x.T.tolist()
    with pytest.raises(UnsupportedError, match="int4"):
        run_model(*one_node("Add", x, x))
