"""Kernels as WGSL, run through wgpu on whatever adapter there is, against the interpreter."""

import os
from random import Random

import numpy as np
import pytest
from codegen.operations import assert_identical, exact_operations, pairs, with_constants
from codegen.test_gpu_arithmetic import FUNCTIONS, both_ways
from gpu_runner import Job
from lower.random_kernels import KernelMaker, random_schedule

import tilewright as tw
from tilewright import te
from tilewright.ir.expr import FLOATS, op
from tilewright.ir.term import Term
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

TINY = np.finfo("float32").tiny


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "float16"])
def test_types_that_wgsl_lacks_are_exact(dtype):
    operations = exact_operations(dtype)
    if dtype not in FLOATS:  # a driver may take the product of infinity and a constant 0 to be 0
        operations |= {name: lambda a, _, f=f: f(a) for name, f in with_constants(dtype).items()}
    del operations["as float64"]
    assert_identical(operations, *both_ways(operations.values(), pairs(dtype), "webgpu"))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_random_numbers_of_64_bits_are_exact(dtype):
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(0, 2**64, 2000, "uint64").astype(dtype) >> rng.integers(0, 64, 2000, dtype) for _ in "ab"
    )
    operations = {name: f for name, f in exact_operations(dtype).items() if name != "as float64"}
    operations |= {x: lambda a, b, x=x: Term(op(x, a.expr, (b & 63).expr)) for x in ("shl", "shr")}
    assert_identical(operations, *both_ways(operations.values(), [a, b], "webgpu"))


def spread(seed):
    """Of either sign and of every normal size, and the special values."""
    rng, edges = np.random.default_rng(seed), pairs("float32")[seed]
    found = [rng.uniform(-8, 8, 1000), rng.choice([-1, 1], 1000) * 2 ** rng.uniform(-120, 127, 1000)]
    return np.concatenate([*found, np.where((abs(edges) < TINY) & (edges != 0), 3, edges)]).astype("float32")


def test_quotients_that_are_rounded_and_remainders_are_exact():
    operations = {name: f for name, f in exact_operations("float32").items() if name != "as float64"}
    operations["fmod"] = lambda a, b: Term(op("fmod", a.expr, b.expr))
    got, expected = both_ways(operations.values(), [spread(0), spread(1)], "webgpu")
    flushed = [
        [np.where(abs(x.astype("f8")) < TINY, np.zeros_like(x), x) for x in side] for side in (got, expected)
    ]
    assert_identical(operations, *flushed)


def test_mathematical_functions_match_the_interpreter():
    functions = {"pow": te.power} | {name: lambda a, _, f=f: f(a) for name, f in FUNCTIONS.items()}
    for name, ours, theirs in zip(
        functions, *both_ways(functions.values(), [spread(0), spread(1)], "webgpu")
    ):
        # WGSL lets the error of an exponential grow with its argument.
        np.testing.assert_allclose(ours, theirs, 2e-5 if name in ("pow", "exp") else 1e-6, TINY, err_msg=name)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILEWRIGHT_TEST_GPU_SEEDS", "8"))))
def test_a_random_schedule_keeps_the_result(seed):
    maker, gpu = KernelMaker(random := Random(f"webgpu {seed}")), parse_target("webgpu")
    maker.dtype = maker.dtype.replace("float64", "float32")
    job = Job(random_schedule(maker.make(), random, gpu).plan, gpu, np.random.default_rng(seed), maker.sizes)
    job.check(job.on_device())


def test_each_copy_of_a_small_pipelined_stage_is_filled():
    x = te.placeholder((9,), "int32")
    s = tw.Schedule([x, te.compute(x.shape, lambda i: x[i] + 1, "y")])
    cache = s.cache_read("y", x, "shared")
    s.compute_at(cache, "y", "i")
    s.double_buffer(cache, 4)
    given = np.arange(9, dtype="int32") + 5
    np.testing.assert_array_equal(tw.build(s, target="webgpu")(given), given + 1)


def test_threads_agree_on_a_branch_round_a_barrier():
    x, k = te.placeholder((6, 32), "int32"), te.reduce_axis(32, "k")
    sums = te.compute((6,), lambda i: te.sum(x[i, k], k), "sums")
    te.only_where(sums, lambda i: x[i, 0] % 3 == 0)
    s = tw.Schedule([x, te.compute((6,), lambda i: te.select(x[i, 0] % 3 == 0, sums[i], -1), "y")])
    s.bind("sums", "i", "block.x")
    s.bind("sums", "k", "thread.x")
    built, given = tw.build(s, target="webgpu"), np.arange(192, dtype="int32").reshape(6, 32)
    assert "workgroupUniformLoad" in built.source()
    np.testing.assert_array_equal(built(given), np.where(given[:, 0] % 3, -1, given.sum(1)))


def test_a_grid_may_be_longer_than_a_dispatch():
    x = te.placeholder((70_001,), "int8")
    s = tw.Schedule([x, te.compute(x.shape, lambda i: x[i] + i.astype("int8"), "y")])
    s.bind("y", "i", "block.x")
    given = np.random.default_rng(0).integers(-128, 128, x.shape, "int8")
    np.testing.assert_array_equal(
        tw.build(s, target="webgpu")(given), given + np.arange(70_001).astype("int8")
    )


def test_an_index_beyond_32_bits_is_exact_or_refused():
    n = te.symbol("n")
    x = te.placeholder((n,), "int64")
    wide = tw.build([x, te.compute((n,), lambda i: x[i] + i * 2**40 // 3)], target="webgpu")
    np.testing.assert_array_equal(wide(np.arange(5)), np.arange(5) + np.arange(5) * 2**40 // 3)
    square = tw.build([x, te.compute((n,), lambda i: x[i * n // 7 % n])], target="webgpu")
    np.testing.assert_array_equal(square(np.arange(40_000)), np.arange(40_000) * 40_000 // 7 % 40_000)
    with pytest.raises(tw.InputError, match="beyond 32 bits"):
        square(np.arange(50_000))


def test_what_webgpu_lacks_is_refused():
    x = te.placeholder((4,), "float64")
    with pytest.raises(tw.UnsupportedError, match="float64"):
        tw.build([x, te.compute((4,), lambda i: x[i] + 1)], target="webgpu")
    many = [te.placeholder((4,)) for _ in range(8)]
    with pytest.raises(tw.ScheduleError, match="9 buffers, and the limit is 8"):
        tw.build([*many, te.compute((4,), lambda i: sum(x[i] for x in many))], target="webgpu")
