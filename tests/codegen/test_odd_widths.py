"""Short rows become vectors of any width. Each compiles for every vector unit, whichever this machine has."""

import re
from random import Random

import numpy as np
import pytest
from back_ends import CPUS, can_run, compile_for, run_on
from codegen.operations import exact_operations
from onnx_builder import Builder

from tilewright import te
from tilewright.backends import compile_kernel
from tilewright.ir.expr import DTYPES
from tilewright.schedule import Schedule
from tilewright.target import parse_target

pytestmark = pytest.mark.slow


def short_rows():
    """(model, feeds, outputs): every length up to 17 in float32, and a few in each other type."""
    b, random, rng, expected = Builder(), Random(0), np.random.default_rng(0), {}
    for dtype in DTYPES:
        for n in range(1, 18) if dtype == "float32" else [random.randint(8, 14), random.randint(1, 35)]:
            row, one = (rng.integers(0, 100, (1, size)).astype(dtype) for size in (n, 1))
            x, (before, after) = b.input(row), random.choice([(1, 0), (0, 1), (1, 2)])
            expected[b.node("Concat", x, b.input(one), axis=1)] = np.concatenate([row, one], 1)
            if dtype == "float32" or n % 2:
                expected[b.node("Pad", x, [0, before, 0, after])] = np.pad(row, [(0, 0), (before, after)])
            else:
                padded = b.node("Pad", b.node("Slice", x, [-1], [-n - 1], [1], [-2]), [0, before, 0, after])
                expected[padded] = np.pad(row[:, ::-2], [(0, 0), (before, after)])
    return b.model(*expected), b.feeds, list(expected.values())


@pytest.mark.parametrize("unit", CPUS)
def test_short_rows_are_padded_and_joined_in_every_type(unit, tmp_path):
    model, feeds, expected = short_rows()
    if not can_run(unit):
        assert len(compile_for(unit, model).objects) > len(DTYPES)
        return
    for got, want in zip(run_on(unit, model, feeds, expected, tmp_path), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("unit", CPUS)
@pytest.mark.parametrize("lanes", [3, 5])
def test_every_cast_compiles_between_a_plain_load_and_a_plain_store(lanes, unit):
    pairs = [(te.placeholder((lanes,), source), dtype) for source in DTYPES for dtype in DTYPES]
    s = Schedule(
        [
            *(x for x, _ in pairs),
            *te.compute_many((lanes,), lambda i: [x[i].astype(t) for x, t in pairs], "y"),
        ]
    )
    s.vectorize("y", "i")
    code = compile_kernel(s.plan, parse_target(f"llvm -mcpu={CPUS[unit][0]}"))
    assert not re.search(rf"(trunc|ext|itofp) <{lanes} x", code.source("llvm"))
    assert code.object[1]


@pytest.mark.parametrize("unit", CPUS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operation_and_access_compiles_at_an_odd_width(dtype, unit):
    lanes, n = Random(dtype + unit).choice([3, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15]), te.symbol("n")
    a, places = te.placeholder((n,), dtype), te.placeholder((n,), "int32")

    def results(i):
        moved = [a[places[i]], a.padded([2 * i], 0), a.padded([n - i], 0)]
        return [*moved, *(f(a[i], a.padded([i - 1], 0)) for f in exact_operations(dtype).values())]

    s = Schedule([a, places, *te.compute_many((n,), results, "y")])
    s.vectorize("y", s.split("y", "i", lanes, tail="mask")[1])
    code = compile_kernel(s.plan, parse_target(f"llvm -mcpu={CPUS[unit][0]}"))
    masked = [line for line in code.source("llvm").splitlines() if "llvm.masked" in line]
    assert masked and not any(f"<{lanes} x" in line for line in masked)
    assert code.object[1]
