"""What every GPU runtime does alike. OpenCL runs on its real driver, and the others on fakes."""

import contextlib
import dataclasses
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fake_drivers import fake_driver
from fake_drivers.machine import DEVICES, LAUNCH_SECONDS
from runtime.gpu_programs import NEGATIVE, SIZE, check, making, run, scale_twice

import tilewright as tw
from tilewright.errors import install_command
from tilewright.runtime import TensorSpec
from tilewright.runtime.gpu import FaultError, Launch, find_devices
from tilewright.runtime.gpu.driver import runs_on
from tilewright.runtime.gpu.executable import GpuExecutable

pytestmark = pytest.mark.slow

FAKED = ("cuda", "rocm", "metal")
PIXELS = np.arange(SIZE, dtype=np.float32)
each_fake = pytest.mark.parametrize("kind", FAKED)


@pytest.fixture(params=[*FAKED, "opencl"])
def program(request):
    with fake_driver(request.param) if request.param in FAKED else contextlib.nullcontext():
        yield scale_twice(request.param)


def test_launches_run_in_order_on_each_new_input(program):
    executable = GpuExecutable(program)
    for seed in range(3):
        check(executable, seed)


def test_a_failure_is_reported_and_then_forgotten(program):
    executable = GpuExecutable(program)
    assert run(executable, PIXELS - 1)[0] == NEGATIVE
    check(executable)


def test_poison_shows_what_was_never_written(program):
    second_only = dataclasses.replace(program, script=program.script[1:])
    _, y, unwritten, _ = run(GpuExecutable(second_only, poison=True), PIXELS)
    assert np.isnan(y).all()
    assert unwritten.tolist() == [0xFF] * 3


def test_threads_take_turns(program):
    executable = GpuExecutable(program)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: check(executable, seed), range(40)))


def test_a_script_without_loops_is_one_graph_however_long(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.gpu.executable._LONGEST_BATCH", 1)
    with fake_driver("cuda") as gpu:
        check(GpuExecutable(scale_twice("cuda")))
        assert gpu.api.graphs == [[False, False]]


def test_only_fixed_launches_can_be_timed():
    program = scale_twice("opencl")
    executable = GpuExecutable(dataclasses.replace(program, script=[["if", 1, program.script, []]]))
    check(executable)
    with pytest.raises(tw.InputError, match="depend on the run"):
        executable.time(1)


def test_a_program_with_no_launches_takes_no_time(program):
    executable = GpuExecutable(dataclasses.replace(program, kernels=(), **making(), failures=()))
    assert run(executable, PIXELS)[0] is None
    assert (executable.time(3), executable.program.fixed_launches) == (0, ())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_to_spawn_and_leaves_the_parent_working(program):
    executable = GpuExecutable(program)
    if not (child := os.fork()):
        status = 1
        try:
            with pytest.raises(tw.Error, match="spawn"):
                check(executable)
            with pytest.raises(tw.Error, match="spawn"):
                GpuExecutable(program)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    check(executable)


def test_code_that_the_driver_refuses_is_a_target_error(program):
    spoilt = dataclasses.replace(program.kernels[0], image=b"not a kernel")
    with pytest.raises(tw.TargetError, match=r"(refuses|cannot compile).*Update"):
        GpuExecutable(dataclasses.replace(program, kernels=(spoilt,)))


def test_running_out_of_memory_says_what_to_do(program):
    with pytest.raises(tw.Error, match=r"out of GPU memory.*smaller input shapes"):
        GpuExecutable(dataclasses.replace(program, temporaries=(*program.temporaries, 1 << 50)))


@pytest.mark.parametrize("pixels", [PIXELS[:-1], np.repeat(PIXELS, 2)[::2]], ids=["short", "strided"])
def test_arrays_that_do_not_match_their_buffers_are_refused(pixels):
    with fake_driver("metal"), pytest.raises(tw.InputError, match=r"contiguous arrays of \[400\] bytes"):
        run(GpuExecutable(scale_twice("metal")), pixels)


@each_fake
def test_limits_are_those_that_the_driver_gives(kind):
    changes = {"shared_bytes": 12345, "max_threads": 512, "max_block": (512, 256, 32)}
    with fake_driver(kind, count=2, **changes):
        assert find_devices(kind) == [dataclasses.replace(DEVICES[kind], **changes)] * 2


@each_fake
def test_time_is_the_mean_of_a_pass_by_the_devices_clock(kind):
    with fake_driver(kind) as gpu:
        executable = GpuExecutable(scale_twice(kind))
        assert executable.time(5) == pytest.approx(2 * LAUNCH_SECONDS)
        assert gpu.launches == 10
        each = [executable.time(3, (launch,)) for launch in executable.program.fixed_launches]
        assert each == pytest.approx([LAUNCH_SECONDS] * 2)
        with pytest.raises(tw.InputError, match="1 or more"):
            executable.time(0)


@each_fake
def test_nothing_is_made_twice_and_all_is_freed_from_any_thread(kind):
    with fake_driver(kind, count=2) as gpu:
        holder = [GpuExecutable(dataclasses.replace(scale_twice(kind), device=1))]
        held = []
        for _ in range(2):
            check(holder[0])
            holder[0].time(2)
            held.append(set(gpu.live))
        assert held[0] == held[1]
        assert {thing.device for thing in gpu.held()} == {1}
        with ThreadPoolExecutor(1) as thread:
            thread.submit(holder.clear).result()
        assert not gpu.held()


@each_fake
def test_memory_is_given_back_before_a_failed_load_is_reported(kind):
    with fake_driver(kind, memory=1000) as gpu:
        with pytest.raises(tw.Error, match="out of GPU memory") as traceback_kept:
            GpuExecutable(scale_twice(kind))
        assert traceback_kept.value
        assert not gpu.held("buffer")


@each_fake
def test_a_fault_is_an_error_and_leaks_nothing(kind):
    with fake_driver(kind, faulty_launch=3) as gpu:
        executable = GpuExecutable(scale_twice(kind))
        check(executable)
        with pytest.raises(FaultError, match=r"(?i)address.*new process"):
            check(executable)
        del executable
        gc.collect()
        assert not gpu.held()


@each_fake
def test_a_driver_with_no_device_says_so(kind):
    with fake_driver(kind, count=0), pytest.raises(tw.TargetError, match=r"no device.*another target"):
        find_devices(kind)


@pytest.mark.parametrize(
    ("kind", "package"), [("cuda", "cuda.bindings"), ("opencl", "pyopencl"), ("metal", "Metal")]
)
def test_a_missing_package_names_the_extra(monkeypatch, kind, package):
    monkeypatch.delitem(sys.modules, f"tilewright.runtime.gpu.{kind}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tw.TargetError, match=install_command(kind.replace("cuda", "cuda13"))):
        find_devices(kind)


@pytest.mark.parametrize(
    ("kind", "limits", "changes", "complaint"),
    [
        ("cuda", {"arch": "sm_75"}, {}, "built for sm_80, but Fake A100 is sm_75"),
        ("rocm", {"arch": "gfx90a"}, {}, "built for gfx906, but Fake MI50 is gfx90a"),
        ("metal", {}, {"device": 1}, r"no metal device 1. Choose from: 0 \(Fake M1\)"),
        ("metal", {}, {"device": -1}, "no metal device -1"),
        ("metal", {}, {"needs_float64": True}, "float64, which Fake M1 lacks"),
        ("metal", {"shared_bytes": 1000}, {}, "1,024 bytes of shared memory, and Fake M1 allows 1,000"),
        ("metal", {}, making(Launch(0, (1, 1, 1), (0,) * 31, (1,))), "32 arguments"),
        ("cuda", {"max_threads": 32}, {}, "64 threads in a block"),
        ("cuda", {}, making(Launch(0, (1, 65536, 1), ())), "65,536 blocks along y"),
        ("rocm", {"warp": 16}, {}, "32 threads in a warp"),
    ],
)
def test_a_program_that_the_device_cannot_run_is_refused_before_it_is_loaded(
    kind, limits, changes, complaint
):
    with fake_driver(kind, **limits) as gpu:
        program = dataclasses.replace(scale_twice(kind, shared_bytes=1024, warp=32), **changes)
        with pytest.raises(tw.TargetError, match=complaint):
            GpuExecutable(program)
        assert not gpu.held()


def test_a_cubin_runs_on_later_minor_versions_only_and_tegra_shares_none():
    present = ("sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120")
    runs = {
        built: [p for p in present if runs_on(built, p)]
        for built in ("sm_86", "sm_87", "sm_90a", "sm_100a", "sm_100")
    }
    assert runs == {
        "sm_86": ["sm_86", "sm_89"],
        "sm_87": ["sm_87"],
        "sm_90a": ["sm_90"],
        "sm_100a": ["sm_100"],
        "sm_100": ["sm_100", "sm_103"],
    }


def test_scalars_and_booleans_cross_to_the_device(program):
    specs = (TensorSpec("a", (), "float32"), TensorSpec("b", (), "float32"), TensorSpec("sign", (), "bool"))
    launch = Launch(0, (1, 1, 1), (0, 0, 1, 2), (1,))
    square = dataclasses.replace(program, **making(launch), inputs=specs[:1], outputs=specs[1:], failures=())
    assert tw.Model(square.engine()).run({"a": -3.0}) == {"b": 9.0, "sign": True}
