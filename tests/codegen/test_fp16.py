"""Conversions of the narrow types on the CPU, with the hardware's instructions and without."""

import numpy as np
import pytest
from codegen.elementwise import both_ways
from host_targets import FOREIGN, TARGETS

import tilewright as tw
from tilewright import te
from tilewright.backends import compile_kernel
from tilewright.ir.expr import DTYPES, FP16_TYPES, LOW_BIT_TYPES
from tilewright.ir.stage import Kernel
from tilewright.target import parse_target


def converted(values, dtype, target):
    (ours,), _ = both_ways([lambda x: x.astype(dtype)], [values], 16, parse_target(target))
    return ours


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FP16_TYPES)
def test_every_fp16_value_widens_exactly(dtype, target):
    every = np.arange(2**16, dtype="uint16").view(dtype)
    ours, expected = converted(every, "float32", target), every.astype("float32")
    np.testing.assert_array_equal(ours, expected)
    np.testing.assert_array_equal(np.signbit(ours), np.signbit(expected))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FP16_TYPES)
def test_narrowing_rounds_once_with_ties_to_even(dtype, target, source):
    below = np.arange(np.array(np.inf, dtype).view("uint16"), dtype="uint16")
    values = below.view(dtype).astype("float64")
    ties = (values + np.diff(values, append=2 * values[-1] - values[-2]) / 2).astype(source)
    given = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    expected = np.concatenate([below, below + below % 2, below + 1])
    ours = converted(np.concatenate([given, -given]), dtype, target).view("uint16")
    np.testing.assert_array_equal(ours, np.concatenate([expected, expected | 0x8000]))
    payloads = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], "uint32").view("float32").astype(source)
    assert np.isnan(converted(payloads, dtype, target).astype("float32")).all()


def test_an_integer_rounds_once_to_bfloat16():
    given = np.array([2**30 + 2**22, 2**30 + 2**22 + 1, -(2**30) - 2**22 - 1], "int32")
    assert converted(given, "bfloat16", "cpu").astype(int).tolist() == [
        2**30,
        2**30 + 2**23,
        -(2**30) - 2**23,
    ]


@pytest.mark.parametrize("lanes", [1, 3, 16])
@pytest.mark.parametrize("target", [*TARGETS, FOREIGN, "llvm -mcpu=sapphirerapids", "llvm -mcpu=apple-m1"])
def test_no_conversion_calls_a_library(target, lanes):
    inputs = tuple(te.placeholder((48,), dtype) for dtype in DTYPES)
    pairs = [(x, dtype) for x in inputs for dtype in DTYPES if {x.dtype, dtype} & {*FP16_TYPES}]
    outputs = te.compute_many((48,), lambda i: [x[i].astype(dtype) for x, dtype in pairs], "y")
    s = tw.Schedule(Kernel(inputs, outputs))
    if lanes > 1:
        s.vectorize("y", s.split("y", "i", lanes)[1])
    assembly = compile_kernel(s.plan, parse_target(target)).source("asm")
    assert not {"call", "callq", "bl"} & {*assembly.split()}


@pytest.mark.parametrize("dtype", FP16_TYPES)
def test_a_matmul_of_fp16_accumulates_in_float32(dtype):
    a, b = te.placeholder((5, 4096), dtype), te.placeholder((4096, 40), dtype)
    product = tw.build([a, b, tw.ops.matmul(a, b)])(np.ones(a.shape, dtype), np.ones(b.shape, dtype))
    assert product.dtype == dtype and (product == 4096).all()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", LOW_BIT_TYPES)
def test_low_bit_types_convert_as_ml_dtypes_does(dtype):
    every = np.arange(2 ** LOW_BIT_TYPES[dtype], dtype="uint8").view(dtype)
    values = every.astype("float32")
    np.testing.assert_array_equal(converted(every, "float32", "cpu"), values)
    if "int" in dtype:
        given = np.arange(-20, 20, dtype="int16")
        floats = np.arange(-20, 20, 0.5, "float32")
        whole = np.trunc(floats)
        assert converted(floats, dtype, "cpu").tolist() == np.where(np.isin(whole, values), whole, 0).tolist()
    else:
        steps = np.unique(np.append(values[np.isfinite(values)], [0, np.inf]).astype("float32"))
        ties = np.append(
            steps[1:] / 2 + steps[:-1] / 2, steps[-2] * np.float32([1.03, 1.04, 1.07, 1.13, 1.4])
        )
        given = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        given = np.concatenate([given, -given])
    ours, expected = (x.astype("float32") for x in (converted(given, dtype, "cpu"), given.astype(dtype)))
    np.testing.assert_array_equal(ours, expected)
    assert (np.signbit(ours) == np.signbit(expected))[~np.isnan(expected)].all()
