"""Kernels as C99 give the interpreter's answers, with no warning and nothing for a sanitizer to report."""

import os

import numpy as np
import pytest
from c_runner import SANITIZED, run_static
from codegen.operations import assert_identical, exact_operations, pairs, with_constants
from kernel_runner import assert_close, random_inputs
from lower.test_random_schedules import case

from tilewright import te
from tilewright.errors import ScheduleError
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import DTYPES
from tilewright.ir.index import resolve
from tilewright.ir.stage import Kernel
from tilewright.link.c import link_kernel_for_c
from tilewright.schedule import Schedule

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("TILEWRIGHT_TEST_C_SEEDS", "40")))
BUILDS = {"sanitized": ("clang-19", ("-O0", *SANITIZED)), "optimised": ("gcc", ("-O2",))}


def both_ways(tables, build):
    """(C's results, the interpreter's) for each (formulas, arrays)."""
    jobs, expected = [], []
    for formulas, arrays in tables:
        inputs = tuple(te.placeholder(array.shape, array.dtype.name) for array in arrays)
        outputs = te.compute_many(
            arrays[0].shape, lambda i, fs=formulas, xs=inputs: [f(*(x[i] for x in xs)) for f in fs], "y"
        )
        jobs.append((link_kernel_for_c(Schedule(Kernel(inputs, outputs)).plan, {}), arrays))
        expected.append(evaluate(outputs, dict(zip(inputs, arrays))))
    return zip(run_static(jobs, *BUILDS[build]), expected)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("first", SEEDS[::20])
def test_a_random_schedule_keeps_the_result(first, build):
    cases = [case(seed) for seed in range(first, first + 20)]
    inputs = [random_inputs(s.plan.kernel, np.random.default_rng(first), maker.sizes) for maker, s in cases]
    jobs = [
        (
            link_kernel_for_c(s.plan, maker.sizes),
            [s.plan.layout(t).pack(x) for t, x in zip(s.plan.kernel.inputs, xs)],
        )
        for (maker, s), xs in zip(cases, inputs)
    ]
    for (maker, s), arrays, results in zip(cases, inputs, run_static(jobs, *BUILDS[build])):
        kernel = s.plan.kernel
        expected = evaluate(kernel.outputs, dict(zip(kernel.inputs, arrays)), maker.sizes)
        for tensor, flat, want in zip(kernel.outputs, results, expected, strict=True):
            shape = [resolve(n, maker.sizes) for n in tensor.shape]
            assert_close(s.plan.layout(tensor).unpack(flat.ravel(), shape), want)


@pytest.mark.parametrize("build", BUILDS)
def test_exact_operations_match_the_interpreter(build):
    operations = [
        exact_operations(dtype) | {name: lambda a, _, f=f: f(a) for name, f in with_constants(dtype).items()}
        for dtype in DTYPES
    ]
    tables = [(some.values(), pairs(dtype)) for some, dtype in zip(operations, DTYPES)]
    for some, results in zip(operations, both_ways(tables, build)):
        assert_identical(some, *results)


def test_mathematical_functions_match_the_interpreter():
    unary = (te.exp, te.log, te.tanh, te.erf, te.sin, te.cos)
    formulas = [te.power, *(lambda a, _, f=f: f(a) for f in unary)]
    for results in both_ways([(formulas, pairs(dtype)) for dtype in ("float32", "float64")], "sanitized"):
        for ours, theirs in zip(*results):
            info = np.finfo(ours.dtype)
            np.testing.assert_allclose(ours, theirs, 8 * float(info.eps), 2 * float(info.tiny))


def test_a_loop_bound_to_a_gpu_is_refused():
    a = te.placeholder((8,), "float32")
    s = Schedule([a, te.compute((8,), lambda i: a[i] + 1.0, "y")])
    s.bind("y", "i", "thread.x")
    with pytest.raises(ScheduleError, match=r"bound to thread\.x, which the target 'c' lacks"):
        link_kernel_for_c(s.plan, {})
