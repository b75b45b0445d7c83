"""GPU scripts as TVM's users write them. They run on OpenCL, and build for the rest."""

import json
import math
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright.compat import tvm
from tilewright.compat.tvm import autotvm, te, tir, topi
from tilewright.compat.tvm import meta_schedule as ms

pytestmark = pytest.mark.slow

SMALL_GPU = "opencl -max_num_threads=64 -max_shared_memory_per_block=2048"


def on_opencl(module, shape, *inputs):
    output = tvm.nd.array(np.full(shape, 77, "float32"), tvm.cl(0))
    module(*(tvm.nd.array(x, tvm.opencl(0)) for x in inputs), output)
    return output.numpy()


def vector_add(n):
    a, b = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    c = te.compute(a.shape, lambda i: a[i] + b[i], name="C")
    s = te.create_schedule(c.op)
    block, thread = s[c].split(c.op.axis[0], factor=64)
    s[c].bind(block, te.thread_axis("blockIdx.x"))
    s[c].bind(thread, te.thread_axis("threadIdx.x"))
    return s, [a, b, c]


def matmul(rows, depth, columns):
    a, b = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), name="k")
    return a, b, te.compute((rows, columns), lambda y, x: te.sum(a[y, k] * b[k, x], axis=k), name="C")


def fetch_together(s, cache, **threads):
    rest = s[cache].fuse(*s[cache].op.axis)
    for axis, count in threads.items():
        part, rest = s[cache].split(rest, nparts=count)
        s[cache].bind(part, te.thread_axis(f"threadIdx.{axis}"))


def define_unrolling(cfg, stage, loop):
    cfg.define_knob("auto_unroll_max_step", [0, 512, 1500])
    cfg.define_knob("unroll_explicit", [0, 1])
    stage.pragma(loop, "auto_unroll_max_step", cfg["auto_unroll_max_step"].val)
    stage.pragma(loop, "unroll_explicit", cfg["unroll_explicit"].val)


@autotvm.template("gpu/matmul")
def matmul_template(rows, depth, columns):
    a, b, c = matmul(rows, depth, columns)
    s, cfg = te.create_schedule(c.op), autotvm.get_config()
    (y, x), (k,) = c.op.axis, c.op.reduce_axis
    cfg.define_split("tile_y", y, num_outputs=4)
    cfg.define_split("tile_x", x, num_outputs=4)
    cfg.define_split("tile_k", k, num_outputs=3)

    sums = s.cache_write(c, "local")
    shared = [s.cache_read(operand, "shared", [sums]) for operand in (a, b)]
    local = [s.cache_read(cache, "local", [sums]) for cache in shared]
    y, x = s[c].op.axis
    by, vy, ty, yi = cfg["tile_y"].apply(s, c, y)
    bx, vx, tx, xi = cfg["tile_x"].apply(s, c, x)
    s[c].reorder(by, bx, vy, vx, ty, tx, yi, xi)
    tags = "blockIdx.y", "blockIdx.x", "vthread", "vthread", "threadIdx.y", "threadIdx.x"
    for loop, tag in zip((by, bx, vy, vx, ty, tx), tags):
        s[c].bind(loop, te.thread_axis(tag))
    s[sums].compute_at(s[c], tx)
    ko, km, ki = cfg["tile_k"].apply(s, sums, s[sums].op.reduce_axis[0])
    s[sums].reorder(ko, km, ki, *s[sums].op.axis)
    for cache, copy in zip(shared, local):
        s[cache].compute_at(s[sums], ko)
        s[copy].compute_at(s[sums], km)
        fetch_together(s, cache, y=cfg["tile_y"].size[2], x=cfg["tile_x"].size[2])
    define_unrolling(cfg, s[c], by)
    return s, [a, b, c]


@autotvm.template("gpu/conv2d")
def conv2d_template(channels, size, filters):
    image = te.placeholder((1, channels, size, size), name="image")
    weights = te.placeholder((filters, channels, 3, 3), name="weights")
    conv = topi.nn.conv2d_nchw(image, weights, 1, 1, dilation=1, out_dtype="float32")
    s, cfg = te.create_schedule([conv.op]), autotvm.get_config()
    for name, axis in zip(("f", "y", "x"), s[conv].op.axis[1:]):
        cfg.define_split(f"tile_{name}", axis, num_outputs=4)
    for name, axis in zip(("rc", "ry", "rx"), s[conv].op.reduce_axis):
        cfg.define_split(f"tile_{name}", axis, num_outputs=3)

    padded = s[conv].op.input_tensors[0]
    s[padded].compute_inline()
    sums = s.cache_write(conv, "local")
    shared = [s.cache_read(operand, "shared", [sums]) for operand in (padded, weights)]
    local = [s.cache_read(cache, "local", [sums]) for cache in shared]
    n, *spatial = s[conv].op.axis
    parts = [cfg[f"tile_{name}"].apply(s, conv, axis) for name, axis in zip("fyx", spatial)]
    blocks, virtual, threads, inner = zip(*parts)
    for axis, block, step, thread in zip("zyx", blocks, virtual, threads):
        s[conv].bind(block, te.thread_axis(f"blockIdx.{axis}"))
        s[conv].bind(step, te.thread_axis("vthread"))
        s[conv].bind(thread, te.thread_axis(f"threadIdx.{axis}"))
    s[conv].reorder(n, *blocks, *virtual, *threads, *inner)
    s[sums].compute_at(s[conv], threads[-1])
    reduced = zip(("rc", "ry", "rx"), s[sums].op.reduce_axis)
    outer, middle, inner = zip(*(cfg[f"tile_{name}"].apply(s, sums, axis) for name, axis in reduced))
    s[sums].reorder(*outer, *middle, *inner, *s[sums].op.axis)
    for cache, copy in zip(shared, local):
        s[cache].compute_at(s[sums], outer[-1])
        s[copy].compute_at(s[sums], middle[-1])
        fetch_together(s, cache, **{axis: cfg[f"tile_{name}"].size[2] for axis, name in zip("zyx", "fyx")})
    define_unrolling(cfg, s[conv], n)
    return s, [image, weights, conv]


def test_vector_add_runs_at_any_length_and_is_timed(whole, tmp_path):
    add = tvm.build(*vector_add(te.var("n")), tvm.target.Target("opencl", host="llvm"), name="add")
    a, b = whole(100), whole(100)
    assert_array_equal(on_opencl(add, 100, a, b), a + b)
    assert "get_group_id" in add.imported_modules[0].get_source()

    tvm.build(*vector_add(100), "opencl").export_library(tmp_path / "add.so")
    loaded, device = tvm.runtime.load_module(tmp_path / "add.so"), tvm.device("opencl")
    assert_array_equal(on_opencl(loaded, 100, a, b), a + b)
    arrays = [tvm.nd.array(x, device) for x in (a, b, a)]
    device.sync()
    assert all(0 < m.time_evaluator(m.entry_name, device, number=3)(*arrays).mean < 1 for m in (add, loaded))


@pytest.mark.parametrize(
    ("target", "form", "text"),
    [
        (tvm.target.cuda(arch="sm_80"), "", "__global__"),
        ("nvidia/nvidia-t4", "ptx", ".target sm_75"),
        (tvm.target.rocm(options="-mcpu=gfx803"), "llvm", "amdgpu_kernel"),
        ("rocm -mcpu=gfx906", "asm", "s_endpgm"),
        ("metal", "metal", "kernel void"),
    ],
)
def test_a_build_needs_no_device_and_keeps_its_source(target, form, text):
    assert text in tvm.build(*vector_add(1000), target).imported_modules[0].get_source(form)


def test_targets_and_devices_describe_themselves():
    t4, device = tvm.target.Target("nvidia/nvidia-t4"), tvm.opencl()
    assert (t4.kind.name, t4.arch, t4.max_num_threads, t4.thread_warp_size) == ("cuda", "sm_75", 1024, 32)
    assert tvm.device(t4) == tvm.device(str(t4)) == tvm.gpu(0)
    assert device.exist and device.max_threads_per_block == tvm.target.Target("opencl").max_num_threads
    assert not tvm.opencl(99).exist
    with pytest.raises(tw.TargetError, match=r"no device opencl\(99\)"):
        tvm.nd.empty((1,), device=tvm.opencl(99))


def test_an_array_on_another_device_than_the_kernels_is_refused():
    arrays = [tvm.nd.empty((8,), device=tvm.opencl()) for _ in range(3)]
    with pytest.raises(tw.InputError, match=r"is on opencl\(0\), but the kernel runs on metal\(0\)"):
        tvm.build(*vector_add(8), "metal")(*arrays)


def test_threads_share_a_reduction(whole):
    a = te.placeholder((te.var("n"), te.var("m")), name="A")
    k = te.reduce_axis((0, a.shape[1]), "k")
    b = te.compute(a.shape[:1], lambda i: te.sum(a[i, k], axis=k), name="B")
    s, lane = te.create_schedule(b.op), te.thread_axis("threadIdx.x")
    partial = s.rfactor(b, s[b].split(k, factor=16)[1])
    block, row = s[b].split(s[b].op.axis[0], factor=4)
    s[b].bind(block, te.thread_axis("blockIdx.x"))
    s[b].bind(row, te.thread_axis("threadIdx.y"))
    s[b].bind(s[b].op.reduce_axis[0], lane)
    s[partial].compute_at(s[b], s[b].op.reduce_axis[0])
    s[b].set_store_predicate(lane.var.equal(0))
    assert_array_equal(on_opencl(tvm.build(s, [a, b], "opencl"), 7, x := whole(7, 37)), x.sum(1))


def test_shared_tiles_are_padded_and_double_buffered(whole):
    a, b, c = matmul(24, 40, 20)
    s = te.create_schedule(c.op)
    sums = s.cache_write(c, "local")
    tile = s.cache_read(a, "global", [sums])
    by, bx, ty, tx = s[c].tile(*s[c].op.axis, 8, 8)
    for loop, tag in zip((by, bx, ty, tx), ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x")):
        s[c].bind(loop, te.thread_axis(tag))
    s[sums].compute_at(s[c], tx)
    s[tile].compute_at(s[sums], s[sums].split(s[sums].op.reduce_axis[0], 8)[0])
    s[tile].set_scope("shared.dyn")
    s[tile].storage_align(s[tile].op.axis[0], 16, 1)
    s[tile].double_buffer()
    fetch_together(s, tile, y=8, x=8)
    built = tvm.build(s, [a, b, c], "opencl")
    assert "skew=(0, 9)" in str(built.entry_func.native.schedule) and "double_buffer" in str(
        built.entry_func.native.schedule
    )
    assert_array_equal(on_opencl(built, (24, 20), x := whole(24, 40), w := whole(40, 20)), x @ w)


def test_a_tir_schedule_sees_the_loops_of_the_whole_blocks_box(whole):
    sch = tir.Schedule(te.create_prim_func(matmul(32, 24, 16)))
    block = sch.get_block("C")
    y, x, k = sch.get_loops(block)
    (by, vy, ty), (bx, tx), (ko, ki) = (
        sch.split(y, [None, 2, 4]),
        sch.split(x, [None, 8]),
        sch.split(k, [None, 8]),
    )
    sch.reorder(by, bx, vy, ty, tx, ko, ki)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), tx)
    for loop, tag in zip(
        (by, bx, vy, ty, tx), ("blockIdx.y", "blockIdx.x", "vthread.x", "threadIdx.y", "threadIdx.x")
    ):
        sch.bind(loop, tag)
    for operand in (0, 1):
        cache = sch.cache_read(block, operand, "shared")
        sch.compute_at(cache, ko)
        assert [sch.get(loop).extent for loop in sch.get_loops(cache)[-2:]] == [8, 8]
        _, row, column, lanes = sch.split(sch.fuse(*sch.get_loops(cache)[-2:]), [None, 4, 8, 2])
        sch.bind(row, "threadIdx.y")
        sch.bind(column, "threadIdx.x")
        sch.vectorize(lanes)
        sch.storage_align(cache, 0, -2, 16, 4)
    sch.annotate(by, "pragma_auto_unroll_max_step", 16)
    built = tvm.build(sch.mod, target="opencl")
    assert_array_equal(on_opencl(built, (32, 16), a := whole(32, 24), b := whole(24, 16)), a @ b)


def test_a_schedule_over_a_limit_is_refused_at_build():
    with pytest.raises(tw.ScheduleError, match=r"64.*32"):
        tvm.build(*vector_add(1000), "opencl -max_num_threads=32")


@pytest.mark.parametrize("shape", [(4, 256, 256), (1024, 1024, 1024)])
def test_the_matmul_template_builds_for_rocm(shape):
    with tvm.target.Target("rocm -mcpu=gfx906"), pytest.warns(UserWarning, match="no record"):
        built = tvm.build(*matmul_template(*shape))
    assembly = built.imported_modules[0].get_source("asm")
    assert "gfx906" in assembly and "ds_read" in assembly
    assert re.search(r"\.private_segment_fixed_size:\s+0\b", assembly)


def test_the_matmul_template_tunes_and_its_points_over_a_limit_cost_no_trial(whole, tmp_path):
    log, task = tmp_path / "matmul.log", autotvm.task.create("gpu/matmul", (32, 32, 32), SMALL_GPU)
    widest = task.config(dict.fromkeys(("tile_y", "tile_x"), "[-1, 1, 32, 1]"))
    with pytest.raises(tw.ScheduleError, match="threads"):
        tvm.build(*task.instantiate(widest), SMALL_GPU)

    autotvm.tuner.XGBTuner(task).tune(n_trial=4, callbacks=[autotvm.callback.log_to_file(log)])
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [record["failure"] for record in records] == [None] * 4
    for candidate in task.native.candidates:
        assert math.prod(json.loads(candidate.choices[knob])[2] for knob in ("tile_y", "tile_x")) <= 64
    with autotvm.apply_history_best(log), tvm.target.Target(SMALL_GPU):
        built = tvm.build(*matmul_template(32, 32, 32))
    assert_array_equal(on_opencl(built, (32, 32), a := whole(32, 32), b := whole(32, 32)), a @ b)


def test_the_convolution_template_is_right_untuned(whole):
    with tvm.target.Target("opencl"), pytest.warns(UserWarning, match="no record"):
        built = tvm.build(*conv2d_template(8, 6, 16))
    image, weights = whole(1, 8, 6, 6), whole(16, 8, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image[0], ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2)
    )
    assert_array_equal(
        on_opencl(built, (1, 16, 6, 6), image, weights)[0], np.einsum("cyxij,fcij->fyx", windows, weights)
    )


def test_meta_schedule_tunes_for_a_gpu(whole, tmp_path):
    function = te.create_prim_func(matmul(16, 24, 32))
    database = ms.tune_tir(function, "opencl", tmp_path, max_trials_global=2)
    built = tvm.build(ms.compile_tir(database, function, "opencl").mod, target="opencl")
    assert len(database) == 2
    assert_array_equal(on_opencl(built, (16, 32), a := whole(16, 24), b := whole(24, 32)), a @ b)
