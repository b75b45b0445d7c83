"""What is particular to one vendor's API."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyopencl
import pytest
from fake_drivers import fake_driver
from onnx_builder import Builder, randn
from runtime.gpu_programs import check, run, scale_twice
from small_models import assert_right

import tilewright as tw
from tilewright.codegen.gpu.toolchain import compile_source
from tilewright.runtime.gpu import find_devices, opencl, rocm
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.target import parse_target

pytestmark = pytest.mark.slow


def test_cuda_says_when_the_driver_is_missing_or_broken_or_old():
    def missing(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    with fake_driver("cuda") as gpu:
        gpu.api.version = 11080
        with pytest.raises(tw.TargetError, match=r"driver is for CUDA 11.*Update the driver"):
            find_devices("cuda")
        gpu.api.cuInit = lambda flags: (gpu.api.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)
        with pytest.raises(tw.TargetError, match=r"SYSTEM_DRIVER_MISMATCH.*nvidia-smi"):
            find_devices("cuda")
        gpu.api.cuInit = missing
        with pytest.raises(tw.TargetError, match=r"cannot load NVIDIA's driver.*Install"):
            find_devices("cuda")


def test_cuda_names_what_to_install_for_a_driver_that_is_older_than_the_bindings_or_nvrtc():
    with fake_driver("cuda") as gpu:
        program = scale_twice("cuda")
        gpu.api.version = 12080
        with pytest.raises(tw.TargetError, match=r"cuda-bindings is for CUDA 13.*'cuda-bindings>=12.8,<13'"):
            find_devices("cuda")
        gpu.api.CUDA_VERSION = 12090
        with pytest.raises(
            tw.TargetError, match=r"NVRTC for CUDA 13.*uninstall .*nvrtc-cu12.*compile it again"
        ):
            GpuExecutable(program)
        assert not gpu.held()


def test_cuda_makes_one_graph_for_runs_and_one_for_each_count_of_repeats():
    with fake_driver("cuda") as gpu:
        executable = GpuExecutable(scale_twice("cuda"))
        for _ in range(2):
            check(executable)
            executable.time(3)
        assert gpu.api.graphs == [[False] * 2, [False] * 6]


def test_cuda_overlaps_only_kernels_that_follow_a_kernel():
    with fake_driver("cuda") as gpu:
        executable = GpuExecutable(scale_twice("cuda", overlaps=True))
        check(executable)
        executable.time(2)
        assert gpu.api.graphs == [[False, True], [False, True, True, True]]


def test_cuda_opts_in_to_large_shared_memory():
    with fake_driver("cuda"):
        check(GpuExecutable(scale_twice("cuda", shared_bytes=100 << 10)))


def test_cuda_stages_small_copies_in_pinned_memory_and_no_large_ones(monkeypatch):
    with fake_driver("cuda") as gpu:
        monkeypatch.setattr(sys.modules["tilewright.runtime.gpu.cuda"], "_STAGED_BYTES", 1000)
        for size, is_staged in ((100, True), (1000, False)):
            executable, pixels = GpuExecutable(scale_twice("cuda", size=size)), np.full(size, 7, "float32")
            assert (run(executable, pixels)[1] == 10.5).all()
            assert (pixels.tobytes() in gpu.held("pinned block")[-1].data.tobytes()) == is_staged


def test_cuda_shares_one_context_and_leaves_none_current():
    with fake_driver("cuda") as gpu:
        program = scale_twice("cuda")
        for _ in range(2):
            check(GpuExecutable(program))
        assert (gpu.api.retained, gpu.api.thread.contexts) == ([0], [])


def test_cuda_frees_a_model_that_is_collected_while_a_graph_is_made():
    with fake_driver("cuda") as gpu:
        program = scale_twice("cuda")
        executable, others = GpuExecutable(program), [GpuExecutable(program)]
        gpu.api.on_each_node = others.clear
        check(executable)
        assert len(gpu.held("stream")) == 1


def test_cuda_recovers_from_an_interrupt_while_a_graph_is_made_or_updated():
    def interrupt():
        raise KeyboardInterrupt

    b = Builder()
    model = b.model(b.node("Relu", b.input(randn(1), dims=["n"])))
    with fake_driver("cuda") as gpu:
        compiled, calm = tw.compile(model, target="cuda"), gpu.api.on_each_node
        for feeds in ({"x0": randn(9)}, {"x0": randn(5)}):
            gpu.api.on_each_node = interrupt
            with pytest.raises(KeyboardInterrupt):
                compiled.run(feeds)
            assert not gpu.held("graph")
            gpu.api.on_each_node = calm
            assert_right(compiled, model, feeds)


def test_hip_says_when_its_library_is_missing(monkeypatch):
    monkeypatch.setattr(rocm, "_NAMES", ("libtilewright-absent.so",))
    monkeypatch.setattr(rocm, "_library", rocm._library.__wrapped__)
    with pytest.raises(tw.TargetError, match=r"libamdhip64.*Install ROCm"):
        find_devices("rocm")


@pytest.mark.parametrize(
    ("arch", "warp"), [("gfx908", 64), ("gfx1031", 32), ("gfx1151", 32), ("gfx1201", 32)]
)
def test_hip_runs_on_any_chip_that_the_compiler_knows(arch, warp):
    x, rows = tw.te.placeholder((3, 256), name="x"), np.arange(768, dtype="float32").reshape(3, 256)
    with fake_driver("rocm", arch=arch, warp=warp):
        assert (tw.build([x, tw.ops.reduce_sum(x, axes=1)], target="rocm")(rows).ravel() == rows.sum(1)).all()


def test_hip_says_when_the_compiler_is_older_than_the_chip():
    with pytest.raises(tw.TargetError, match=r"does not know gfx19ff.*as new as the chip"):
        compile_source("", parse_target("rocm -mcpu=gfx19ff"))


def test_hip_leaves_the_threads_device_as_it_was():
    with fake_driver("rocm", count=2) as gpu:
        check(GpuExecutable(dataclasses.replace(scale_twice("rocm"), device=1)))
        assert gpu.api.thread.device == 0


def test_metal_asks_each_pipeline_for_its_threads_and_its_width():
    with fake_driver("metal", warp=16) as gpu:
        with pytest.raises(tw.TargetError, match=r"32 threads in a warp, and its pipeline .* allows 16"):
            GpuExecutable(scale_twice("metal", warp=32))
        gpu.api.pipeline_threads = 32
        with pytest.raises(tw.TargetError, match=r"64 threads in a block, and its pipeline .* allows 32"):
            GpuExecutable(scale_twice("metal"))


def test_opencl_times_by_events_and_keeps_compiler_warnings_to_itself(capfd, recwarn):
    program = scale_twice("opencl")
    noisy = dataclasses.replace(program.kernels[0], image=b"#warning hello\n" + program.kernels[0].image)
    executable = GpuExecutable(dataclasses.replace(program, kernels=(noisy,)))
    check(executable)
    each = [executable.time(3, (launch,)) for launch in program.fixed_launches]
    assert all(0 < seconds < 1 for seconds in (executable.time(3), *each))
    assert (capfd.readouterr().err, recwarn.list) == ("", [])


def test_opencl_asks_each_kernel_for_its_own_limit_on_threads(monkeypatch):
    monkeypatch.setattr(opencl, "_most_threads", lambda *both, ask=opencl._most_threads: min(ask(*both), 32))
    with pytest.raises(tw.TargetError, match=r"needs 64 threads .* 'opencl -max_num_threads=32'"):
        GpuExecutable(scale_twice("opencl"))


def test_opencl_scales_the_ticks_of_apples_own_gpus(monkeypatch):
    def timebase(ratio):
        ratio[:] = 125, 3

    monkeypatch.setattr(opencl.ctypes, "CDLL", lambda name: SimpleNamespace(mach_timebase_info=timebase))
    devices = [SimpleNamespace(platform=SimpleNamespace(name="Apple"), vendor=x) for x in ("Apple", "AMD")]
    assert [*map(opencl._tick_seconds, devices)] == pytest.approx([125e-9 / 3, 1e-9], abs=0, rel=1e-9)


def test_opencl_lists_gpus_first_and_passes_over_a_driver_with_no_hardware(monkeypatch):
    def device(kind):
        return SimpleNamespace(type=kind, available=True, compiler_available=True)

    def absent():
        raise pyopencl.RuntimeError("clGetDeviceIDs failed")

    cpu, gpu = device(pyopencl.device_type.CPU), device(pyopencl.device_type.GPU)
    platforms = [SimpleNamespace(get_devices=get) for get in (absent, lambda: [cpu], lambda: [gpu])]
    monkeypatch.setattr(pyopencl, "get_platforms", lambda: platforms)
    assert opencl._devices() == [gpu, cpu]
    del platforms[1:]
    with pytest.raises(tw.TargetError, match=r"find no device.*PoCL"):
        find_devices("opencl")


def test_opencl_says_when_no_driver_is_installed(monkeypatch):
    def none():
        raise pyopencl.LogicError("clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR")

    monkeypatch.setattr(pyopencl, "get_platforms", none)
    with pytest.raises(tw.TargetError, match=r"no OpenCL driver.*PoCL"):
        find_devices("opencl")


def test_no_vendors_package_is_imported_until_it_is_needed():
    script = "import sys, tilewright.runtime; print({'cuda', 'pyopencl', 'Metal'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
