"""How far a candidate's numbers may be from the interpreter's."""

import numpy as np
import pytest

from tilewright import te
from tilewright.ir.evaluate import evaluate
from tilewright.ir.stage import Kernel
from tilewright.ops.quantisation import quantise
from tilewright.tuning.reference import Reference, random_inputs


def kernel_that_rounds(times):
    x, zero = te.placeholder((20000,)), te.compute((), lambda: te.const(100, "uint8"))
    y = te.compute(x.shape, lambda i: te.select(x[i] < 0, te.const(9, "uint8"), te.const(7, "uint8")))
    for turn in range(times):
        y = quantise(te.compute(x.shape, lambda i: x[i] * 90 + y[i].astype("float32") * 0.1 * turn), zero)  # noqa: B023
    return Kernel.of([x, y])


@pytest.mark.parametrize(
    ("roundings", "count", "steps", "is_accepted"),
    [
        (0, 1, 1, False),
        (1, 2, 1, True),
        (1, 1, 2, False),
        (1, 8, 1, False),
        (2, 2, 3, True),
        (2, 1, 5, False),
        (2, 9, 1, False),
    ],
)
def test_bytes_may_differ_only_as_rare_ties_can_make_them(roundings, count, steps, is_accepted):
    kernel = kernel_that_rounds(roundings)
    inputs = random_inputs(kernel, {})
    got = evaluate(kernel.outputs, inputs)[0].copy()
    got[:count] += np.uint8(steps)
    assert Reference().accepts(kernel, {}, inputs, [got]) == is_accepted


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn", "int4"])
@pytest.mark.parametrize(
    ("count", "steps", "is_accepted"), [(0, 0, True), (2, 1, True), (1, 2, False), (9, 1, False)]
)
def test_so_may_the_types_that_are_only_stored(dtype, count, steps, is_accepted):
    x = te.placeholder((200,))
    kernel = Kernel.of([x, te.compute(x.shape, lambda i: x[i].astype(dtype))])
    inputs = {x: np.float32([1] * 199 + [np.nan])}
    got = evaluate(kernel.outputs, inputs)[0].copy()
    got.view(np.uint8)[:count] += steps
    assert Reference().accepts(kernel, {}, inputs, [got]) == is_accepted


def test_an_answer_is_remembered_only_for_its_own_inputs():
    x, reference = te.placeholder((4,)), Reference()
    kernel = Kernel.of([x, te.compute((4,), lambda i: x[i] * 2)])
    for values in (np.float32([1, 2, 3, 4]), np.float32([5, 6, 7, 8])):
        assert reference.accepts(kernel, {}, {x: values}, [values * 2])
        assert not reference.accepts(kernel, {}, {x: values}, [values * 2.01])
