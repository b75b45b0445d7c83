"""Hand-written schedules that share tiles among a block's threads."""

import re
from dataclasses import replace

import gpu_shim
import numpy as np
import pytest
from gpu_runner import A100, H100, M1, OPENCL, T4, VEGA, Job, assert_jobs_match

import tilewright as tw
from tilewright import ops, te
from tilewright.codegen.gpu.dialects import DIALECTS

GPUS = {"cuda": A100, "rocm": VEGA, "metal": M1, "opencl": OPENCL}


def tiled_matmul(shape=(19, 29, 23), tile=8, depth=8, copies=1):
    rows, columns, terms = shape
    a, b = te.placeholder((rows, terms), name="a"), te.placeholder((terms, columns), name="b")
    s = tw.Schedule([a, b, c := ops.matmul(a, b)])
    for loop, axis in zip(s.tile(c, "i", "j", tile, tile), ("block.y", "block.x", "thread.y", "thread.x")):
        s.bind(c, loop, axis)
    steps, _ = s.split(c, "k", depth)
    for operand in (a, b):
        s.compute_at(copy := s.cache_read(c, operand, "shared"), c, steps)
        for loop, axis in (("i0", "thread.y"), ("i1", "thread.x")):
            s.bind(copy, s.split(copy, loop, parts=tile)[0], axis)
        s.double_buffer(copy, copies)
    return s


def job(s, gpu):
    return Job(s.plan, gpu, np.random.default_rng(0))


@pytest.mark.slow
@pytest.mark.parametrize("kind", GPUS)
def test_ragged_tiles_are_right_with_any_number_of_copies(kind):
    assert_jobs_match([job(tiled_matmul(depth=5, copies=copies), GPUS[kind]) for copies in (1, 2, 3, 7)])


@pytest.mark.parametrize(("copies", "barriers"), [(1, 2), (2, 1)])
def test_a_step_has_a_barrier_for_reuse_only_with_one_copy(copies, barriers):
    assert job(tiled_matmul(copies=copies), T4).code.source().count("__syncthreads") == barriers


@pytest.mark.slow
@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize(("copies", "which"), [(1, 0), (1, 1), (2, 0)])
def test_the_checks_catch_a_deleted_barrier(kind, copies, which):
    intact = job(tiled_matmul(copies=copies), GPUS[kind])
    parts = intact.code.texts[0].split(barrier := DIALECTS[kind].barrier)
    broken = barrier.join([*parts[:which], parts[which] + parts[which + 1], *parts[which + 2 :]])
    if kind == "opencl":
        program = replace(
            intact.program, kernels=(replace(intact.program.kernels[0], image=broken.encode()),)
        )
        assert "data race" in gpu_shim.oclgrind([(program, intact.inputs)], check=False)[0][1]
    else:
        with pytest.raises(gpu_shim.KernelError):
            intact.in_shim(lambda text: broken)


def test_too_much_shared_memory_is_refused_with_the_buffers_the_total_and_the_limit():
    with pytest.raises(tw.ScheduleError) as refusal:
        tw.build(tiled_matmul((512, 512, 512), tile=16, depth=256, copies=2), target="apple/m1-gpu")
    for part in (
        "65,536 bytes of shared memory",
        "limit is 32,768",
        "'a.cache' (32,768)",
        "'b.cache' (32,768)",
    ):
        assert part in str(refusal.value)


def test_too_many_threads_are_refused():
    with pytest.raises(tw.ScheduleError, match=r"64 x 64 x 1 = 4096 threads, and the limit is 1024"):
        tw.build(tiled_matmul((512, 512, 512), tile=64), target=H100)


@pytest.mark.parametrize(("gpu", "size"), [(T4, 70_000), (VEGA, 2**32)])
def test_too_many_blocks_are_refused(gpu, size):
    x = te.placeholder((size,), "uint8")
    s = tw.Schedule([x, y := ops.add(x, x)])
    s.bind(y, s.loops(y)[0], "block.y")
    with pytest.raises(tw.ScheduleError, match=f"the grid has 1 x {size} x 1 blocks"):
        tw.build(s, target=gpu)


def test_too_many_arguments_are_refused():
    xs = [te.placeholder((4,), name=f"x{n}") for n in range(40)]
    with pytest.raises(tw.ScheduleError, match="41 buffers and sizes, and the limit is 31"):
        tw.build(tw.Schedule([*xs, ops.concat(*xs)]), target=M1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda s: s.compute_root("a.cache"), "must be computed under a loop"),
        (lambda s: s.set_scope("a.cache", "local"), "is local to a thread, but its loops are spread"),
        (lambda s: s.bind("a.cache", "i0.inner", "block.z"), "cannot be bound to blocks"),
        (lambda s: s.parallel("a.cache", "i0.inner"), "for a CPU's cores"),
    ],
)
def test_what_threads_could_not_agree_on_is_refused(change, reason):
    change(s := tiled_matmul())
    with pytest.raises(tw.ScheduleError, match=reason):
        tw.build(s, target=T4)


def test_a_type_that_the_device_lacks_is_named():
    x = te.placeholder((4,), "float64")
    with pytest.raises(tw.UnsupportedError, match=r"float64, which metal/Apple M1 lacks\. Use float32"):
        tw.build([x, ops.add(x, x)], target=M1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", GPUS)
def test_names_stay_text(kind):
    names = ["*/ int x; /*", "kernel", "M_PI", "9\n#error", "ü", "tw_shared"]
    xs = [te.placeholder((5,), name=name) for name in names]
    y = te.compute((5,), lambda i: sum((x[i] for x in xs[1:]), xs[0][i]), '"); trap(', ["for"])
    assert_jobs_match([built := job(tw.Schedule([*xs, y]), GPUS[kind])])
    assert not re.search(r"#error|\*/|ü|trap\(", built.code.source())
