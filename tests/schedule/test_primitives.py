"""Each primitive has its effect on the loops, and a refused one says why and what is legal."""

import numpy as np
import pytest
from kernel_runner import assert_matches_interpreter

import tilewright as tw
from tilewright import te
from tilewright.lower import lower
from tilewright.target import parse_target
from tilewright.target.instructions import INSTRUCTIONS, usable_instructions


def matmul_relu(rows=13, depth=19, columns=37):
    a, b = te.placeholder((rows, depth), name="a"), te.placeholder((depth, columns), name="b")
    k = te.reduce_axis(depth, "k")
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], over=k), "c")
    d = te.compute(c.shape, lambda i, j: te.maximum(c[i, j], 0), "d")
    return tw.Schedule([a, b, d])


def checked_loops(s):
    assert_matches_interpreter(s.plan, np.random.default_rng(0))
    return str(lower(s.plan))


def test_tile_puts_both_inner_loops_inside():
    s = matmul_relu()
    assert (
        list(s.tile("c", "i", "j", 4, 8)) == s.loops("c")[:4] == ["i.outer", "j.outer", "i.inner", "j.inner"]
    )
    assert "for j.inner < 8" in checked_loops(s)


def test_compute_at_stores_only_the_region_that_a_step_reads():
    s = matmul_relu()
    s.compute_at("c", "d", s.tile("d", "i", "j", 4, 8)[1])
    assert "c: float32[4, 8]" in checked_loops(s)


def test_an_attached_stage_is_vectorized_by_the_extent_of_its_region():
    s = matmul_relu(columns=300)
    down, across, _, _ = s.tile("d", "i", "j", 4, 8)
    s.compute_at("c", "d", across)
    s.reorder("c", "k", "i", "j")
    s.vectorize("c", "j")
    assert "vector for j < 8" in checked_loops(s)
    s.compute_at("c", "d", down)
    with pytest.raises(tw.ScheduleError, match="j has 300 steps"):
        tw.build(s)


def test_reverse_compute_at_moves_the_outer_loops_and_their_marks_to_the_consumer():
    s = matmul_relu()
    down, across, _, column = s.tile("c", "i", "j", 4, 8)
    s.parallel("c", down)
    s.reverse_compute_at("d", "c", across)
    s.vectorize("d", column)
    assert s.loops("c") == ["i.inner", "j.inner", "k"]
    loops = checked_loops(s)
    assert "c: float32[4, 8]" in loops and loops.count("parallel for i.outer") == 1
    with pytest.raises(tw.ScheduleError, match=r"gave i\.outer to 'd'"):
        s.unroll("c", down)


def test_cache_write_hands_the_loops_to_a_stage_of_its_own():
    s = matmul_relu()
    s.compute_inline("c")
    across = s.tile("d", "i", "j", 4, 8)[1]
    cache = s.cache_write("d")
    s.reverse_compute_at("d", cache, across)
    assert "allocate local d.cache: float32[4, 8]" in checked_loops(s)


def test_cache_read_with_a_layout_packs_an_operand():
    s = matmul_relu()
    packed = s.cache_read("c", "b")
    s.set_layout(packed, tw.Layout(((1, 8), (0, 1), (1, 1))))
    assert "b.cache: float32[5, 19, 8]" in checked_loops(s)


def test_rfactor_lets_a_reduction_run_in_parallel():
    x, k = te.placeholder((101,), name="x"), te.reduce_axis(101, "k")
    total = te.compute((), lambda: te.sum(x[k], over=k), "total")
    s = tw.Schedule([x, total])
    outer, _ = s.split(total, "k", 16)
    s.parallel(s.rfactor(total, outer), outer)
    loops = checked_loops(s)
    assert "total.partial: float32[7]" in loops and "parallel for k.outer < 7" in loops


def test_a_blocked_vector_reduction_keeps_every_lane_through_a_narrower_last_k_block():
    x, k = te.placeholder((5, 13), name="x"), te.reduce_axis(13, "k")
    s = tw.Schedule([x, te.compute((5,), lambda i: te.sum(x[i, k], over=k), "y")])
    outer, lane = s.split("y", "k", 8, tail="peel")
    s.reorder("y", outer, "i")
    s.vectorize("y", lane)
    assert "partial" in checked_loops(s)


def tensorized(name, rows=5, depth=23, columns=35):
    wanted = INSTRUCTIONS[name]
    a, b = (
        te.placeholder((rows, depth), wanted.types[0], "a"),
        te.placeholder((depth, columns), wanted.types[1], "b"),
    )
    k = te.reduce_axis(depth, "k")
    c = te.compute(
        (rows, columns), lambda i, j: te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k), "c"
    )
    s = tw.Schedule([a, b, c])
    s.set_layout(s.cache_read(c, b), tw.Layout(((1, wanted.n), (0, wanted.k), (1, 1), (0, 1))))
    _, lane = s.split(c, "j", wanted.n, tail="mask")
    steps, step = s.split(c, "k", wanted.k, tail="peel")
    s.reorder(c, steps, step, lane)
    s.vectorize(c, lane)
    s.tensorize(c, step, name)
    return s


@pytest.mark.parametrize(
    "name", [n for n, x in usable_instructions(parse_target()).items() if not x.widened_by]
)
def test_tensorize_is_exact_over_the_whole_range_of_its_types(name):
    kernel, rng = tw.build(tensorized(name)), np.random.default_rng(0)
    a, b = (
        rng.integers(np.iinfo(t.dtype).min, np.iinfo(t.dtype).max, t.shape, t.dtype, True)
        for t in kernel.inputs
    )
    a[0], b[:, 0], a[1], b[:, 1] = (
        end(x.dtype)
        for x, end in zip((a, b, a, b), [lambda t: np.iinfo(t).min] * 2 + [lambda t: np.iinfo(t).max] * 2)
    )
    np.testing.assert_array_equal(kernel(a, b), (a.astype(np.int64) @ b).astype(np.int32))


@pytest.mark.parametrize(
    ("name", "cpu"),
    [("pmaddwd", "x86-64"), ("vpmaddwd", "haswell"), ("vpdpbusd", "cascadelake"), ("sdot", "neoverse-n1")],
)
def test_tensorize_emits_its_instruction(name, cpu):
    assert name in tw.build(tensorized(name), target=f"llvm -mcpu={cpu}").source("asm")


def test_an_instruction_that_the_target_lacks_is_an_error():
    with pytest.raises(tw.TargetError, match=r"lacks avx512vnni\. It has: .*vpmaddwd, pmaddwd"):
        tw.build(tensorized("vpdpbusd"), target="llvm -mcpu=haswell")


def test_a_bound_loop_is_lowered_but_a_cpu_refuses_it():
    s = matmul_relu()
    s.bind("d", "i", "block.x")
    assert "block.x for i < 13" in str(lower(s.plan))
    with pytest.raises(tw.ScheduleError, match="Use parallel"):
        tw.build(s)


def both_parallel(s):
    s.parallel("c", "j")
    s.parallel("d", "i")
    s.compute_at("c", "d", "i")


def inside_a_vector(s):
    s.vectorize("d", "j")
    s.compute_at("c", "d", "j")


def peeled_out_of_order(s):
    s.reorder("c", *s.split("c", "j", 8, tail="peel")[::-1])


def splitting_a_place(s):
    s.compute_at("c", "d", "i")
    s.split("d", "i", 2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda s: s.parallel("c", "k"), "k is a reduction loop.*Pick a spatial loop"),
        (lambda s: s.vectorize("c", "i"), "must be innermost.*Reorder first"),
        (lambda s: s.split("c", "z", 2), "name each loop once, from: i, j, k"),
        (lambda s: s.split("c", "i", 0), "whole number from 1 up"),
        (lambda s: s.split("c", "i", 2, tail="wrap"), "guard, mask, peel, shift, pad"),
        (lambda s: s.split("c", "k", 2, tail="shift"), "extra step would count"),
        (lambda s: s.split("d", "i", 2, tail="pad"), "Use tail='mask'"),
        (lambda s: s.unroll("e", "i"), "The stages are: c, d"),
        (lambda s: s.fuse("c", "i", "k"), "adjacent"),
        (lambda s: s.fuse("c", "j", "k"), "cannot be fused with a spatial"),
        (lambda s: s.compute_inline("d"), "is an output"),
        (lambda s: s.compute_at("d", "c", "i"), "is an output.*Legal places for 'd': root"),
        (lambda s: s.reverse_compute_at("d", "c", "k"), "not finished at k. Legal loops: i, j"),
        (lambda s: s.rfactor("c", "i"), "only a reduction loop can be factored. 'c' has: k"),
        (lambda s: s.cache_read("d", "a"), "reads only: c"),
        (lambda s: s.cache_write("c", "texture"), "global, shared, warp, local"),
        (lambda s: s.set_layout("a", tw.Layout(((1, 1), (0, 1)))), "the caller decides"),
        (lambda s: s.set_layout("c", tw.Layout(((0, 1),))), "each of the axes 0 to 1"),
        (lambda s: s.tensorize("c", "k", "vpdpbusd"), "Instructions that fit it: none"),
        (lambda s: s.tensorize("c", "k", "magic"), "one of: vpdpbusd, .*, pmaddwd, .*sdot"),
        (lambda s: s.bind("c", "i", "warp"), "block.x, block.y"),
        (lambda s: s.prefetch("c", "b", "i", "k"), "i must be inside k"),
        (both_parallel, "would both be parallel"),
        (inside_a_vector, "Legal places for 'c': root, i of 'd'"),
        (peeled_out_of_order, "tail='guard'"),
        (splitting_a_place, "Place stages last"),
    ],
)
def test_a_refusal_gives_the_reason_the_way_out_and_the_loops(action, message):
    s = matmul_relu()
    with pytest.raises(tw.ScheduleError, match=f"(?s){message}.*The loops are:.*compute 'd'"):
        action(s)
    checked_loops(s)  # the refused step has left no mark


def test_a_trace_keeps_odd_names_as_text():
    x = te.placeholder((9,), name="x")
    y = te.compute((9,), lambda i: x[i] + 1, "');\nraise SystemExit #")
    s, replayed = tw.Schedule([x, y]), tw.Schedule([x, y])
    s.vectorize(y, s.split(y, "i", np.int64(4))[1])
    exec(str(s), {"s": replayed})
    assert checked_loops(replayed) == checked_loops(s)
