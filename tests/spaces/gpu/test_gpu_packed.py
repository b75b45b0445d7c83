"""Products with packed weights on a GPU, for one row and for many."""

import numpy as np
import pytest
from compiling import calls_of
from fake_drivers import fake_driver
from frontend.test_packed_weights import n_bits
from gpu_runner import A100, M1, OPENCL, T4, VEGA, Job, assert_jobs_match
from onnx_builder import randn, run_onnxruntime
from spaces.gpu.gpu_workloads import sampled_jobs
from spaces.workloads import scheduled

import tilewright as tw
from tilewright import te
from tilewright.backends import candidates
from tilewright.ir.stage import Kernel
from tilewright.ops.packed import PANEL, Packing, packed_matmul
from tilewright.options import Options

pytestmark = pytest.mark.slow

FORMATS = {
    "4 bits": Packing(40, 160, 4, 8, (("scale", 32),)),
    "5 bits and offsets": Packing(19, 256, 5, 0, (("scale", 256), ("scale", 32), ("offset", 32))),
    "6 bits": Packing(33, 70, 6, 32, (("scale", 16),)),
    "8 bits and zeros": Packing(16, 300, 8, 0, (("scale", 128), ("zero", 128))),
    "floats": Packing(20, 50),
}


def product(rows, packing, **attributes):
    panels, words = -(-packing.rows // PANEL), packing.group * (packing.bits or 32) // 32
    x = te.placeholder((1, rows, packing.depth), name="x")
    matrix = [te.placeholder((panels, packing.groups, words, PANEL), "int32" if packing.bits else "float16")]
    matrix += [te.placeholder((panels, -(-packing.depth // n), PANEL), "float16") for _, n in packing.factors]
    y = packed_matmul(x, *matrix, packing=packing, **{"in_bytes": False, **attributes})
    return Kernel((x, *matrix), (y,), constants=frozenset(matrix))


def with_random_codes(jobs):
    for job in (job for job in jobs if job.arrays[1].dtype == np.int32):
        job.arrays[1] = np.random.default_rng(0).integers(-(2**31), 2**31, job.arrays[1].shape, np.int32)
        job.inputs[1] = job.arrays[1].ravel()
    return jobs


@pytest.mark.parametrize(("name", "gpu"), [*zip(FORMATS, (A100, VEGA, T4, OPENCL, M1))])
def test_candidates_are_right_and_leave_the_weights_as_they_are_packed(name, gpu):
    jobs = [job for rows in (1, 37) for job in sampled_jobs(product(rows, FORMATS[name]), gpu, 2, name)]
    assert_jobs_match(with_random_codes(jobs))
    for job in jobs:
        assert all(x == x.plain(len(x.digits)) for x in job.plan.operand_layouts)


def test_many_rows_in_half_precision_run_on_tensor_cores_from_packed_weights():
    model, feeds = n_bits(96, 35, rows=20), {"x": randn(2, 20, 96)}
    (call,) = calls_of(model, A100, Options(precision="float16"))
    assert "mma.sync" in call.kernel.code.source() and call.group.inputs[1].dtype == "int32"
    with fake_driver("cuda"):
        found = tw.compile(model, target="cuda", precision="float16").run(feeds)["y"]
    (expected,) = run_onnxruntime(model, feeds)
    assert np.abs(found - expected).max() < 2**-9 * np.abs(expected).max()


def test_one_row_takes_one_launch_and_no_scratch():
    kernel = product(1, Packing(4096, 4096, 4, 8, (("scale", 32),)))
    job = Job(
        scheduled(kernel, A100, candidates(kernel, A100)[0].choices).plan, A100, np.random.default_rng(0)
    )
    (launch,) = job.code.function.launches
    assert not job.program.temporaries and launch.grid[0] >= A100.units
    assert "cvt.rn.f32.s32" not in job.code.source("ptx")


def test_a_model_with_any_number_of_rows_has_a_second_kernel_for_one():
    model = n_bits(64, 32)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    (call,) = calls_of(model, T4)
    assert call.gemv.kernel.schedule.plan.operand_layouts == call.kernel.schedule.plan.operand_layouts
