"""Each directive of a te schedule shows in the lowered loops, and leaves the result as it was."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright.compat import tvm
from tilewright.compat.tvm import te, tir
from tilewright.errors import ScheduleError


def chain(rows=12, columns=20):
    a = te.placeholder((rows, columns), name="A")
    b = te.compute(a.shape, lambda i, j: a[i, j] + 1, name="B")
    c = te.compute(a.shape, lambda i, j: b[i, j] * 2, name="C")
    return te.create_schedule(c.op), a, b, c


def matmul(rows, depth, columns):
    a, b = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")
    return te.create_schedule(c.op), a, b, c


@pytest.mark.parametrize(
    ("direct", "loops"),
    [
        (lambda s, i, j: s.split(j, factor=8), ["i < 12", "j.outer < 3", "j.inner < 8"]),
        (lambda s, i, j: s.split(j, nparts=4), ["i < 12", "j.outer < 4", "j.inner < 5"]),
        (lambda s, i, j: s.tile(i, j, 4, 10), ["i.outer < 3", "j.outer < 2", "i.inner < 4", "j.inner < 10"]),
        (lambda s, i, j: s.fuse(i, j), ["i_j < 240"]),
        (lambda s, i, j: s.reorder(j, i), ["j < 20", "i < 12"]),
        (lambda s, i, j: s.parallel(i), ["parallel i < 12", "j < 20"]),
        (lambda s, i, j: s.unroll(i), ["unrolled i < 12", "j < 20"]),
        (lambda s, i, j: s.vectorize(j), ["i < 12", "vector j < 20"]),
        (lambda s, i, j: s.vectorize(i), ["j < 20", "vector i < 12"]),
        (lambda s, i, j: (s.vectorize(i), s.reorder(j, i)), ["j < 20", "vector i < 12"]),
        (lambda s, i, j: s.pragma(i, "auto_unroll_max_step", 239), ["i < 12", "unrolled j < 20"]),
        (lambda s, i, j: s.pragma(i, "auto_unroll_max_step", 240), ["unrolled i < 12", "unrolled j < 20"]),
        (lambda s, i, j: s.pragma(i, "auto_unroll_max_step", 0), ["i < 12", "j < 20"]),
    ],
)
def test_a_directive_shapes_the_loops(run, nest, whole, direct, loops):
    s, a, _, c = chain()
    direct(s[c], *c.op.axis)
    assert nest(tvm.lower(s, [a, c], simple_mode=True), "C[") == loops
    assert_array_equal(run(s, [a, c], x := whole(12, 20)), (x + 1) * 2)


def test_a_schedule_with_no_directive_is_the_automatic_one():
    s, a, b, c = matmul(64, 64, 64)
    native = tw.build([a.native, b.native, c.native]).source("loops")
    assert tvm.build(s, [a, b, c]).get_source("loops") == native
    assert native in str(tvm.lower(s, [a, b, c]))


@pytest.mark.parametrize("columns", [1000, te.var("n")])
def test_a_long_loop_is_vectorized_in_pieces(run, nest, whole, columns):
    s, a, _, c = chain(2, columns)
    s[c].vectorize(c.op.axis[1])
    assert nest(tvm.lower(s, [a, c]), "C[")[-1] == "vector j.inner < 32"
    assert_array_equal(run(s, [a, c], x := whole(2, 1000), shapes=[x.shape]), (x + 1) * 2)


def test_parts_of_a_symbolic_loop_take_turns(run, nest, whole):
    s, a, _, c = chain(te.var("m"))
    with pytest.warns(UserWarning, match="take elements in turn"):
        s[c].parallel(s[c].split(c.op.axis[0], nparts=4)[0])
    assert nest(tvm.lower(s, [a, c]), "C[")[0] == "parallel i.inner < 4"
    assert_array_equal(run(s, [a, c], x := whole(13, 20), shapes=[x.shape]), (x + 1) * 2)


def test_stages_are_placed_inlined_and_put_back(run, nest, whole):
    s, a, b, c = chain()
    s[b].compute_at(s[c], c.op.axis[0])
    assert "B: float32[1, 20]" in str(tvm.lower(s, [a, c]))
    s[b].compute_inline()
    assert "B" not in str(tvm.lower(s, [a, c]))
    assert_array_equal(run(s, [a, c], x := whole(12, 20)), (x + 1) * 2)
    s[b].compute_root()
    s[c].unroll(c.op.axis[1])
    assert "B: float32[12, 20]" in str(tvm.lower(s, [a, c]))
    te.schedule.AutoInlineInjective(s)
    assert "B" not in str(tvm.lower(s, [a, c]))


def test_a_placed_stage_is_split_and_marked_by_its_own_extent(run, nest, whole):
    s, a, b, c = chain(4, 1024)
    outer, _ = s[c].split(c.op.axis[1], 32)
    s[b].vectorize(s[b].split(b.op.axis[1], nparts=4)[1])
    s[b].compute_at(s[c], outer)
    assert nest(tvm.lower(s, [a, c]), "= A[") == [
        "i < 4",
        "j.outer < 32",
        "j.outer < 4",
        "vector j.inner < 8",
    ]
    assert_array_equal(run(s, [a, c], x := whole(4, 1024)), (x + 1) * 2)


def test_a_placed_stage_that_is_an_argument_is_still_filled(run, whole):
    s, a, b, c = chain()
    s[b].compute_at(s[c], c.op.axis[0])
    with pytest.warns(UserWarning, match="second time"):
        assert "B: float32[1, 20]" in str(tvm.lower(s, [a, b, c]))
        found = run(s, [a, b, c], x := whole(12, 20))
    assert_array_equal(found, [x + 1, (x + 1) * 2])


def test_stages_with_one_name_are_told_apart(run, nest, whole):
    a, b = te.placeholder((8,)), te.placeholder((8,))
    c, d = te.compute((8,), lambda i: a[i] + 1), te.compute((8,), lambda j: b[j] * 2)
    s = te.create_schedule([c.op, d.op])
    s[d].vectorize(d.op.axis[0])
    assert nest(tvm.lower(s, [d, b, c, a]), "* 2") == ["vector j < 8"]
    assert_array_equal(run(s, [d, b, c, a], x := whole(8), y := whole(8)), [x * 2, y + 1])


def test_a_stage_with_several_outputs_is_scheduled_as_one(run, whole):
    a = te.placeholder((m := te.var("m"), 6), name="A")
    plus, times = te.compute(a.shape, lambda i, j: (a[i, j] + 2, a[i, j] * 3), name="B")
    c = te.compute((m, 6), lambda i, j: plus[i, j] + times[i, j], name="C")
    s = te.create_schedule(c.op)
    s[times].compute_at(s[c], c.op.axis[0])
    assert str(tvm.lower(s, [a, c])).count("float32[1, 6]") == 2
    assert_array_equal(run(s, [a, c], x := whole(5, 6), shapes=[x.shape]), 4 * x + 2)


@pytest.mark.parametrize("rows", [64, 50])
def test_a_packed_matmul_with_a_write_cache(run, nest, whole, rows):
    depth, columns, bn = 24, 320, 32
    a, b = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), "k")
    packed = te.compute((columns / bn, depth, bn), lambda p, d, q: b[d, p * bn + q], name="packed")
    c = te.compute(
        (rows, columns), lambda m, n: te.sum(a[m, k] * packed[n // bn, k, tir.indexmod(n, bn)], axis=k), "C"
    )
    s = te.create_schedule(c.op)
    cache = s.cache_write(c, "global")
    mo, no, _, ni = s[c].tile(*c.op.axis, bn, bn)
    s[cache].compute_at(s[c], no)
    mc, nc = s[cache].op.axis
    ko, ki = s[cache].split(s[cache].op.reduce_axis[0], factor=4)
    s[cache].reorder(ko, mc, ki, nc)
    s[cache].vectorize(nc)
    s[cache].unroll(ki)
    s[c].parallel(mo)
    s[c].vectorize(ni)
    s[packed].vectorize(s[packed].op.axis[2])
    s[packed].parallel(s[packed].op.axis[0])

    mod = tvm.lower(s, [a, b, c])
    loops = nest(mod, "A[")
    assert loops[:3] == ["parallel m.outer < 2", "n.outer < 10", "k.outer < 6"]
    assert loops[4:] == ["unrolled k.inner < 4", "vector n < 32"]
    assert nest(mod, "B[") == ["parallel p < 10", "d < 24", "vector q < 32"]
    assert "C.cache: float32[32, 32]" in str(mod)
    assert_array_equal(run(s, [a, b, c], x := whole(rows, depth), y := whole(depth, columns)), x @ y)


def test_caches_chain_and_are_placed_in_any_order(run, whole):
    s, a, b, c = matmul(16, 32, 24)
    far = s.cache_read(b, "global", [c])
    near = s.cache_read(far, "local", [c])
    sums = s.cache_write(c, "local")
    ko, ki = s[sums].split(sums.op.reduce_axis[0], 8)
    s[sums].reorder(ko, ki, *sums.op.axis)
    s[far].compute_at(s[sums], ko)
    s[near].compute_at(s[sums], ki)
    s[sums].compute_at(s[c], s[c].tile(*s[c].op.axis, 4, 12)[1])
    text = str(tvm.lower(s, [a, b, c]))
    for storage in ("global B.cache: float32[8, 12]", "local B.cache.cache: float32[1, 12]", "local C.cache"):
        assert storage in text
    assert_array_equal(run(s, [a, b, c], x := whole(16, 32), y := whole(32, 24)), x @ y)


def test_rfactor_makes_a_reduction_parallel(run, nest, whole):
    a = te.placeholder((n := te.var("n"), m := te.var("m")), name="A")
    k = te.reduce_axis((0, m), "k")
    b = te.compute((n,), lambda i: te.sum(a[i, k], axis=k), name="B")
    s = te.create_schedule(b.op)
    partial = s.rfactor(b, s[b].split(b.op.reduce_axis[0], factor=16)[1])
    s[partial].parallel(partial.op.axis[0])
    s[b].unroll(s[b].op.reduce_axis[0])
    mod = tvm.lower(s, [a, b])
    assert nest(mod, "A[")[:2] == ["parallel k.inner < 16", "i < n"]
    assert nest(mod, "B.partial[") == ["i < n", "unrolled k.inner < 16"]
    assert_array_equal(run(s, [a, b], x := whole(3, 37), shapes=[3]), x.sum(1))


def test_a_bound_loop_lowers_but_no_cpu_runs_it(nest):
    s, a, _, c = chain()
    s[c].bind(c.op.axis[0], te.thread_axis("blockIdx.x"))
    s[c].bind(c.op.axis[1], te.thread_axis((0, 20), "threadIdx.x"))
    assert nest(tvm.lower(s, [a, c]), "C[") == ["block.x i < 12", "thread.x j < 20"]
    with pytest.raises(ScheduleError, match="a CPU lacks"):
        tvm.build(s, [a, c])


def test_the_loops_of_an_inlined_stage_are_reported_gone():
    s, a, b, c = chain()
    s[b].unroll(s[b].split(b.op.axis[0], 2)[1])
    s[b].pragma(b.op.axis[1], "auto_unroll_max_step", 64)
    s[b].compute_inline()
    with pytest.warns(UserWarning, match="'B' is inlined and has no loops"):
        assert "unrolled" not in str(tvm.lower(s, [a, c]))


def test_unrolling_is_always_explicit():
    s, _, _, c = chain()
    s[c].pragma(c.op.axis[0], "unroll_explicit", True)
    with pytest.warns(UserWarning, match="in full") as caught:
        s[c].pragma(c.op.axis[0], "unroll_explicit", 0)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("direct", "error", "message"),
    [
        (lambda s, b, c: s[c].pragma(c.op.axis[0], "import_llvm", ""), tw.UnsupportedError, "import_llvm"),
        (lambda s, b, c: s[c].bind(c.op.axis[0], te.thread_axis("pipeline")), tw.UnsupportedError, "vthread"),
        (lambda s, b, c: s[b].prefetch(b, b.op.axis[0], 1), tw.UnsupportedError, "tw.Schedule"),
        (lambda s, b, c: s[b].set_store_predicate(True), tw.UnsupportedError, "no reduction"),
        (lambda s, b, c: s[c].split(b.op.axis[0], 2), ScheduleError, "not an axis of 'C'"),
        (lambda s, b, c: s[c].split(c.op.axis[0]), ScheduleError, "factor or nparts"),
        (lambda s, b, c: s[c].split(c.op.axis[0], 0), ScheduleError, "from 1 up"),
        (lambda s, b, c: (s[c].fuse(*c.op.axis), s[c].unroll(c.op.axis[0])), ScheduleError, "no loop i"),
        (lambda s, b, c: (s[c].unroll(c.op.axis[0]), s[c].fuse(*c.op.axis)), ScheduleError, "already has"),
        (lambda s, b, c: [s[c].parallel(axis) for axis in c.op.axis], ScheduleError, "both be parallel"),
        (lambda s, b, c: s[c].compute_at(s[b], b.op.axis[0]), ScheduleError, "is an output"),
        (lambda s, b, c: s[chain()[2]], ScheduleError, "not in this schedule"),
    ],
)
def test_a_directive_that_cannot_take_effect_is_refused(direct, error, message):
    s, a, b, c = chain()
    with pytest.raises(error, match=message):
        direct(s, b, c)
        tvm.lower(s, [a, c])


def test_a_lowered_module_is_not_changed_by_later_directives(whole):
    s, a, _, c = chain()
    s[c].unroll(c.op.axis[1])
    mod = tvm.lower(s, [a, c], name="twice")
    s[c].parallel(c.op.axis[0])
    function = tvm.build(mod, target="llvm")
    assert "parallel" not in function.get_source("loops")
    function["twice"](x := whole(12, 20), y := np.empty_like(x))
    assert_array_equal(y, (x + 1) * 2)
