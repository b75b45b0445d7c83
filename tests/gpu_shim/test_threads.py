"""The shim runs right kernels, and catches wrong ones."""

import numpy as np
import pytest

import gpu_shim
from gpu_shim import KernelError
from gpu_shim.handwritten import launch, source
from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.errors import InputError
from tilewright.runtime.gpu.program import GpuKernel, GpuProgram, Launch, script_of
from tilewright.runtime.program import TensorSpec

pytestmark = pytest.mark.slow

KINDS = ("cuda", "rocm", "metal")
REVERSE = "s[t] = a[block * 64 + t]; BARRIER b[block * 64 + t] = s[63 - t] + n;"


def butterfly(kind, width):
    shuffle = DIALECTS[kind].shuffle.format(value="x", mask="m")
    return f"uint x = a[t]; for (int m = 1; m < {width}; m *= 2) x += {shuffle}; b[t] = x;"


def twice(kind, body, failures=()):
    """A program that runs the kernel into a temporary, and then from that into its output."""
    text, spec = source(kind, body), TensorSpec("x", (2, 64), "float32")
    launches = tuple(Launch(0, (2, 1, 1), buffers, (5,)) for buffers in ((0, 2), (2, 1)))
    kernels = (GpuKernel("k", text.encode(), (64, 1, 1), 256),)
    empty = np.zeros(0, np.uint8)
    code = kernels, tuple(launch.template for launch in launches), script_of(launches)
    return GpuProgram(kind, "", *code, (spec,), (spec,), empty, (), (512,), failures), [text]


X = np.arange(128, dtype=np.float32).reshape(2, 64)


@pytest.mark.parametrize("kind", KINDS)
def test_threads_share_memory_across_a_barrier(kind):
    np.testing.assert_array_equal(launch(kind, REVERSE, blocks=2), X[:, ::-1].ravel() + 5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_deleted_barrier_is_caught(kind):
    with pytest.raises(KernelError, match=r"(?s)races.*line \d+: s\[t\] = a"):
        launch(kind, REVERSE.replace("BARRIER", ""))


@pytest.mark.parametrize(("kind", "warp"), [("cuda", 32), ("metal", 32), ("rocm", 32), ("rocm", 64)])
def test_shuffles_stay_in_their_warp(kind, warp):
    sums = X[0].reshape(-1, warp).sum(axis=1)
    np.testing.assert_array_equal(launch(kind, butterfly(kind, warp), warp=warp), sums.repeat(warp))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("s[t] = 1; b[t] = s[t / 2];", "reads shared byte 0, which another thread wrote"),
        (
            "s[t] = 1; BARRIER b[t] = s[t ? t : 1]; s[t] = 2;",
            "writes shared byte 4, which another thread read",
        ),
        ("s[0] = t;", "overwrites shared byte 0, which thread 0 wrote"),
        ("if (t < 63) { BARRIER }", "waits at a barrier that other threads never reach"),
        ("if (t < 32) { BARRIER } else { BARRIER }", "diverges"),
        (f"if (t != 7) {{ {butterfly('cuda', 2)} }}", "waits at a shuffle that other threads never reach"),
        (butterfly("cuda", 64), "lane 32, which is missing"),
        ("s[t + 1] = 0;", "out of bounds: 4 bytes at 256 in shared memory of 256"),
        ("b[t] = s[t - 1];", "out of bounds: 4 bytes at -4 in shared memory"),
        ("b[t] = a[t * 10000000];", "out of bounds: it reads"),
        ("b[t + 1] = 0;", "out of bounds: it writes 4 bytes at 256 in buffer 1 of 256"),
        ("float local[4] = {}; b[t] = local[t];", "out of bounds in a local array"),
        ("b[t] = 5 / t;", "divides by 0"),
        ("b[t] = (*(tw_float4*)(a + 2)).x;", "misaligned: 16 bytes at 8 in buffer 0"),
        ("b[t] = (*(tw_float2*)(s + 1)).x;", "misaligned: 8 bytes at 4 in shared memory"),
        ("b[t] = nothing;", "undeclared identifier 'nothing'"),
    ],
)
def test_a_fault_is_an_exception_and_spoils_no_later_launch(body, complaint):
    with pytest.raises(KernelError, match=complaint):
        launch("cuda", body)
    np.testing.assert_array_equal(launch("cuda", REVERSE), X[0, ::-1] + 5)


def test_threads_may_store_one_value_together():
    assert (launch("cuda", "s[0] = n; BARRIER b[t] = s[0];") == 5).all()


def test_each_block_starts_with_poisoned_shared_memory():
    assert np.isnan(launch("cuda", "b[block * 64 + t] = s[t]; s[t] = 1;", blocks=2)).all()


def test_a_launch_must_fit_its_kernel():
    kernel = gpu_shim.load("cuda", source("cuda", REVERSE), "k")
    with pytest.raises(KernelError, match="takes 2 buffers and 1 sizes"):
        kernel.launch((1, 1, 1), (64, 1, 1), 256, [X], [5, 5])
    with pytest.raises(KernelError, match="cannot run as"):
        kernel.launch((1, 1, 1), (64, 2, 1), 256, [X, X], [5])


def test_a_program_runs_whole_and_its_loads_are_counted():
    np.testing.assert_array_equal(gpu_shim.run(*twice("cuda", REVERSE), [X])[0], X + 10)
    assert gpu_shim.global_loads(*twice("cuda", REVERSE), [X]) == [512, 0, 512]


def test_what_a_program_never_writes_is_poison():
    assert np.isnan(gpu_shim.run(*twice("cuda", ""), [X])[0]).all()
    with pytest.raises(InputError, match="flagged"):
        gpu_shim.run(*twice("cuda", "", ((2, "flagged"),)), [X])


def test_oclgrind_tells_the_job_that_races():
    jobs = [(twice("opencl", body)[0], [X]) for body in (REVERSE.replace("BARRIER", ""), REVERSE)]
    (_, racy), (outputs, log) = gpu_shim.oclgrind(jobs, check=False)
    assert "data race" in racy
    assert not log
    np.testing.assert_array_equal(outputs[0], X + 10)


def test_right_metal_passes_its_check():
    gpu_shim.check_metal(
        source("metal", f"{REVERSE} {butterfly('metal', 32)} b[t] = as_type<half>((ushort)t);")
    )


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("b[t] = (*(tw_float4*)a).x;", "address space|not allowed"),
        ("b[t] = (*(device tw_float4*)s).x;", "address space|not allowed"),
        ("double x = a[t];", "no double"),
        ("b[t] = 0.1 * a[t];", "double precision"),
        ("b[t] = erf(a[t]);", "undeclared identifier 'erf'"),
    ],
)
def test_what_metal_would_refuse_fails_its_check(body, complaint):
    with pytest.raises(KernelError, match=complaint):
        gpu_shim.check_metal(source("metal", body))
