"""Elementwise operators, determinants and spectra."""

import numpy as np
import pytest
from dynamic_shapes import check_dynamic_node
from onnx import TensorProto
from onnx_builder import Builder, check_model, check_node, one_node, poisoned, randn, run_model


def test_integer_division_rounds_towards_zero_and_by_zero_gives_zero():
    a, b = np.int32([7, -7, 7, -7, 5, -(2**31)]), np.int32([2, 2, -2, -2, 0, -1])
    check_node("Div", a, b, expected=np.int32([3, -3, -3, 3, 0, -(2**31)]))
    check_node("Mod", a, b, expected=np.int32([1, 1, -1, -1, 0, 0]))
    check_node("Mod", a, b, fmod=1, expected=np.int32([1, -1, 1, -1, 0, 0]))


def test_int64_keeps_every_bit():
    a = np.int64([2**53 + 5, -(2**60) - 3])
    check_node("Div", a, np.int64(7), expected=np.int64([(2**53 + 5) // 7, -((2**60 + 3) // 7)]))
    check_node("Greater", a, a - 1, expected=[True, True])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_remainder_of_floats_is_exact(dtype):
    a, b = np.array([1e30, -5.5, 3, np.inf, 2], dtype), np.array([0.7, 2, -np.inf, 1, 0], dtype)
    with np.errstate(invalid="ignore"):
        check_node("Mod", a, b, fmod=1, expected=np.fmod(a, b), rtol=0, atol=0)
        check_node("Mod", a, b, expected=np.mod(a, b), rtol=0, atol=0, opset=28)


def test_nan_passes_through_max_min_and_relu():
    a, b = np.float32([np.nan, 1, -np.inf]), np.float32([1, np.nan, 2])
    check_node("Max", a, b, expected=np.float32([np.nan, np.nan, 2]))
    check_node("Min", a, b, expected=np.float32([np.nan, np.nan, -np.inf]))
    check_node("Relu", a, expected=np.float32([np.nan, 1, 0]))


@pytest.mark.parametrize(
    ("op", "expected"), [("Sigmoid", [0, 1]), ("Tanh", [-1, 1]), ("Softplus", [0, 1e4]), ("Elu", [-1, 1e4])]
)
def test_activations_reach_their_limits(op, expected):
    check_node(op, np.float32([-1e4, 1e4]), expected=np.float32(expected))


def test_every_cast_of_a_chain_takes_effect():
    b = Builder()
    x = b.input(np.float32([-1.5, 0, 0.4, 256]))
    casts = [b.node("Cast", b.node("Cast", x, to=to), to=1) for to in (TensorProto.INT32, TensorProto.BOOL)]
    check_model(b.model(*casts), b.feeds, [np.float32([-1, 0, 0, 256]), np.float32([1, 0, 1, 1])])


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_shifts_by_every_amount(dtype):
    bits, info = 8 * np.dtype(dtype).itemsize, np.iinfo(dtype)
    x, amounts = np.array([[info.min + 3], [info.max - 5]], dtype), np.arange(-2, bits + 2).astype(dtype)
    check_node("BitShift", x, amounts, direction="LEFT", opset=28, expected=x << amounts)
    check_node("BitShift", x, amounts, direction="RIGHT", opset=28, expected=x >> amounts)


def test_real_functions_of_integers_drop_the_fraction():
    x = np.int32([[3, -4], [-5, 5]])
    check_node("ReduceL2", x, [1], keepdims=0, expected=np.int32([5, 7]))
    check_node("Shrink", x, lambd=3.0, bias=1.5, expected=np.int32([[0, -2], [-3, 3]]))


def test_dropout_in_training_drops_its_ratio_and_scales_the_rest():
    x = randn(100, 100)
    y, kept = run_model(*one_node("Dropout", x, np.float32(0.25), np.True_, seed=3, outputs=2))
    assert abs(kept.mean() - 0.75) < 0.02
    np.testing.assert_allclose(y, x * kept / 0.75, rtol=1e-6)


def test_determinants_pivot_and_may_be_zero():
    x = np.stack([randn(5, 5), np.eye(5, dtype="float32")[[1, 0, 2, 3, 4]], np.ones((5, 5), "float32")])
    check_node("Det", x, expected=np.linalg.det(x))


def as_parts(z):
    return np.stack([z.real, z.imag], -1).astype("float32")


@pytest.mark.parametrize(("given", "length"), [(6, 6), (6, 9), (7, 4), (600, 600), (521, 521), (300, 700)])
def test_dft_cuts_or_extends_the_signal(given, length):
    x = randn(2, given, 3, 2)
    z, inputs, atol = x[..., 0] + 1j * x[..., 1], [np.int64(length), np.int64(1)], 1e-4
    check_node("DFT", x, *inputs, expected=as_parts(np.fft.fft(z, length, 1)), atol=atol)
    check_node("DFT", x, *inputs, inverse=1, expected=as_parts(np.fft.ifft(z, length, 1)))
    check_node(
        "DFT", x[..., :1], *inputs, onesided=1, expected=as_parts(np.fft.rfft(z.real, length, 1)), atol=atol
    )
    check_node("DFT", x, *inputs, onesided=1, inverse=1, expected=np.fft.irfft(z, length, 1)[..., None])


def test_spectra_of_signals_of_any_length():
    check_dynamic_node("STFT", [["b", "t", 1]], {"b": (1, 2), "t": (16, 45)}, np.int64(5), randn(16))
    check_dynamic_node("DFT", [[2, "t", 1]], {"t": (1, 6, 9)}, onesided=1, opset=17)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "attrs", "transform"),
    [
        (1, {"onesided": 1}, lambda z: as_parts(np.fft.rfft(z.real, axis=1))),
        (2, {"inverse": 1}, lambda z: as_parts(np.fft.ifft(z, axis=1))),
        (2, {"inverse": 1, "onesided": 1}, lambda z: np.fft.irfft(z, axis=1)[..., None]),
    ],
)
def test_a_long_dft_of_dynamic_length_is_accurate(parts, attrs, transform):
    b = Builder()
    compiled = poisoned(b.model(b.node("DFT", b.input(np.float32(0), "x", [2, "n", parts]), **attrs)))
    for length in (2, 144, 145, 1000, 16001):
        x = randn(2, length, 2).astype("float64")
        (got,) = compiled.run({"x": x[..., :parts].astype("float32")}).values()
        expected = transform(x[..., 0] + 1j * x[..., 1])
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "uint64"]
)
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("count", [19, 300])
def test_a_full_sort_is_stable_in_every_type(dtype, largest, count):
    x = np.random.default_rng(0).integers(-40, 40, count).astype(dtype)
    if "float" in dtype:
        x[:8] = [np.nan, -0.0, 0.0, np.inf, -np.nan, -np.inf, -0.0, np.finfo(dtype).smallest_subnormal]
    else:
        x[:2] = np.iinfo(dtype).max, np.iinfo(dtype).min
    ranks = np.unique(x, return_inverse=True)[1]
    order = np.argsort(-ranks if largest else ranks, kind="stable")
    check_model(*one_node("TopK", x, [count], outputs=2, largest=largest), [x[order], order])


def test_mel_weight_matrix():
    numbers = np.int64(20), np.int64(128), np.int64(16000), np.float32(20), np.float32(7600)
    check_node("MelWeightMatrix", *numbers)
