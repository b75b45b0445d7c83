"""Kernels written as loops, natively and in every GPU dialect, against the interpreter and NumPy."""

import numpy as np
import pytest
from gpu_runner import M1, T4, VEGA, Job
from kernel_runner import HOST, assert_matches_interpreter, run_plan

from tilewright import ops, te
from tilewright.backends import automatic, compile_kernel
from tilewright.errors import ScheduleError
from tilewright.ir.choose import Chooser
from tilewright.ir.evaluate import evaluate
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Kernel
from tilewright.ops import indexing, reductions, sorting
from tilewright.ops.procedures import updated
from tilewright.schedule import Schedule
from tilewright.target import parse_target


def planned(kernel, device=HOST):
    s = Schedule(kernel)
    automatic(s, device, Chooser({}))
    return s.plan


def top(rows, n):
    x = te.placeholder((rows, n), "int32")
    return [x, sorting.top_indices(x, k=5, axis=1, largest=True)]


def sums_between_stages(rows, n):
    x = te.placeholder((rows, n))
    return [x, ops.relu(reductions.scan(ops.tanh(x), axis=0, reverse=True, exclusive=True))]


def scatter_with_wild_indices(rows, n):
    x, indices, updates = (
        te.placeholder((r, n), t) for r, t in ((3, "int32"), (rows, "int64"), (rows, "int32"))
    )
    return [x, indices, updates, indexing.scatter_elements(x, indices, updates, axis=0, reduction="add")]


def rows_in_order(rows, n):
    x = te.placeholder((n, rows), "int8")
    return [x, sorting.sort_rows(x)]


def boxes(rows, n):
    corners, scores = te.placeholder((1, n, 4)), te.placeholder((1, rows, n))
    limit, overlap = te.compute((), lambda: 9), te.compute((), lambda: 0.2)
    fields = sorting.box_fields(corners, centred=False)
    return [corners, scores, sorting.kept_boxes(fields, scores, limit, overlap, most=n)]


KERNELS = [top, sums_between_stages, scatter_with_wild_indices, rows_in_order, boxes]


@pytest.mark.parametrize("define", KERNELS)
def test_a_procedure_stays_inside_its_buffers_at_fixed_and_symbolic_sizes(define):
    rng, rows, n = np.random.default_rng(0), te.symbol("rows"), te.symbol("n")
    assert_matches_interpreter(planned(define(37, 71)), rng)
    plan = planned(define(rows, n))
    for sizes in ({rows: 1, n: 5}, {rows: 35, n: 67}):
        assert_matches_interpreter(plan, rng, sizes)


@pytest.mark.slow
@pytest.mark.parametrize(("define", "gpu"), [*zip(KERNELS, [M1, VEGA, T4, M1, T4])])
def test_tasks_run_across_a_gpus_threads_and_blocks(define, gpu):
    job = Job(planned(define(37, 41), gpu), gpu, np.random.default_rng(0))
    job.check(job.in_shim())


@pytest.mark.slow
@pytest.mark.parametrize("define", KERNELS)
def test_procedures_run_on_opencl_at_symbolic_sizes(define):
    gpu, rows, n = parse_target("opencl"), te.symbol("rows"), te.symbol("n")
    job = Job(planned(define(rows, n), gpu), gpu, np.random.default_rng(0), {rows: 37, n: 41})
    job.check(job.on_device())


def test_a_procedure_reads_and_writes_through_layouts():
    x = te.placeholder((2, 19, 5))
    y = reductions.scan(x, axis=1)
    blocked = Layout(((0, 1), (1, 16), (2, 1), (1, 1)), border=((0, 0), (0, 0), (1, 2)))
    data = np.arange(190, dtype=np.float32).reshape(x.shape)
    (result,) = run_plan(planned(Kernel((x,), (y,), {x: blocked, y: blocked})), [data])
    np.testing.assert_array_equal(result, data.cumsum(1))


def test_a_store_outside_the_result_does_nothing():
    def steps(p, out):
        with p.loop(9) as i:
            p.set(out[2 * i - 3], x[i])

    x = te.placeholder((9,), "int32")
    y = updated((4,), lambda i: te.const(-1, "int32"), (), steps, 9, "stray")
    data = np.arange(9, dtype=np.int32)
    for (result,) in (run_plan(planned([x, y]), [data]), evaluate([y], {x: data})):
        assert result.tolist() == [-1, 2, -1, 3]


def test_only_long_tasks_are_shared_among_cores():
    assert "parallel for task" in compile_kernel(planned(top(8, 4096)), HOST).source()
    assert "parallel for task" not in compile_kernel(planned(top(2, 16)), HOST).source()


@pytest.mark.parametrize(
    "primitive",
    [
        lambda s: s.compute_inline("scan"),
        lambda s: s.cache_write("scan"),
        lambda s: s.compute_at("scan", "relu", "i0"),
        lambda s: s.compute_at("tanh", "scan", "i0"),
        lambda s: s.reverse_compute_at("relu", "scan", "i0"),
    ],
)
def test_a_schedule_refuses_to_move_a_procedure(primitive):
    with pytest.raises(ScheduleError, match="'scan' ends in a procedure"):
        primitive(Schedule(sums_between_stages(4, 4)))
