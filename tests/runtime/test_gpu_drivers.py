"""What is particular to one vendor's API."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import pyopencl
import pytest
from fake_drivers import fake_driver
from runtime.gpu_programs import check, scale_twice

import tilewright as tw
from tilewright.runtime.gpu import find_devices, opencl, rocm
from tilewright.runtime.gpu.driver import driver_for
from tilewright.runtime.gpu.executable import GpuExecutable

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


def test_cuda_captures_one_graph_for_runs_and_one_for_each_count_of_repeats():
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


def test_cuda_copies_large_tensors_without_pinning_them(monkeypatch):
    with fake_driver("cuda") as gpu:
        monkeypatch.setattr(sys.modules["tilewright.runtime.gpu.cuda"], "_STAGED_BYTES", 1000)
        executable = GpuExecutable(scale_twice("cuda", size=1000))
        check(executable, size=1000)
        assert sum(block.data.size for block in gpu.held("pinned block")) < 1000


def test_cuda_pins_nothing_for_launches_with_no_copies():
    with fake_driver("cuda") as gpu:
        find_devices("cuda")
        driver = driver_for("cuda")(0)
        with driver.current():
            run = driver.runner([])
            for _ in range(3):
                run([], [])
        assert not gpu.held("pinned block")
        driver.close()


def test_cuda_shares_one_context_and_leaves_none_current():
    with fake_driver("cuda") as gpu:
        program = scale_twice("cuda")
        for _ in range(2):
            check(GpuExecutable(program))
        assert (gpu.api.retained, gpu.api.thread.contexts) == ([0], [])


def test_cuda_puts_off_freeing_a_model_that_is_collected_during_a_capture():
    with fake_driver("cuda") as gpu:
        program = scale_twice("cuda")
        executable, others = GpuExecutable(program), [GpuExecutable(program)]
        gpu.api.during_capture = others.clear
        check(executable)
        assert len(gpu.held("stream")) == 3  # one model's: of its constants, its other buffers and its graph


def test_cuda_recovers_from_an_interrupted_capture():
    def interrupt():
        raise KeyboardInterrupt

    with fake_driver("cuda") as gpu:
        executable, calm = GpuExecutable(scale_twice("cuda")), gpu.api.during_capture
        gpu.api.during_capture = interrupt
        with pytest.raises(KeyboardInterrupt):
            check(executable)
        gpu.api.during_capture = calm
        check(executable)
        assert not gpu.held("graph")


def test_hip_says_when_its_library_is_missing(monkeypatch):
    monkeypatch.setattr(rocm, "_NAMES", ("libtilewright-absent.so",))
    monkeypatch.setattr(rocm, "_library", rocm._library.__wrapped__)
    with pytest.raises(tw.TargetError, match=r"libamdhip64.*Install ROCm"):
        find_devices("rocm")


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
