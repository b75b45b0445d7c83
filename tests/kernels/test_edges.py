"""Kernels at the edges: empty extents, integers that wrap, and schedules that are very large."""

import json

import numpy as np
import pytest

import tilewright as tw
from tilewright import te


def test_numpy_types_name_a_type():
    x = te.placeholder((3,), np.dtype("float32"))
    y = te.compute((3,), lambda i: x[i].astype(np.int16))
    assert tw.build([x, y])(np.float32([1.5, -2.5, 3])).tolist() == [1, -2, 3]


@pytest.mark.parametrize("inline", [False, True])
def test_index_arithmetic_wraps_as_the_machine_does(inline):
    factor = 6364136223846793005
    hashed = te.compute((9,), lambda i: i * factor, "hashed")
    s = tw.Schedule([te.compute((9,), lambda i: hashed[i] % 1000 + (hashed[i] < 0).astype("int64"))])
    if inline:
        s.compute_inline(hashed)
    expected = np.arange(9) * factor
    np.testing.assert_array_equal(tw.build(s)(), expected % 1000 + (expected < 0))


def test_an_index_that_wraps_stays_inside_its_tensor():
    x = te.placeholder((5,))
    y = te.compute((9,), lambda i: x[te.minimum(i * 6364136223846793005, 4)])
    expected = np.minimum(np.arange(9) * 6364136223846793005, 4).clip(0)
    np.testing.assert_array_equal(tw.build([x, y])(np.arange(5, dtype=np.float32)), expected)


@pytest.mark.parametrize("rows", [1, 2, 6])
def test_a_reduction_that_may_be_empty_has_an_automatic_schedule(rows):
    n = te.symbol("n")
    x, k = te.placeholder((n, 37)), te.reduce_axis(n - 1)
    data = np.random.default_rng(0).random((rows, 37), np.float32)
    kernel = tw.build([x, te.compute((37,), lambda j: te.sum(x[k + 1, j], k))])
    np.testing.assert_allclose(kernel(data), data[1:].sum(0), atol=1e-6)


def test_fusing_two_negative_extents_leaves_the_reduction_empty():
    n, m = te.symbol("n"), te.symbol("m")
    x, k, r = te.placeholder((n, m)), te.reduce_axis(n - 4, "k"), te.reduce_axis(m - 4, "r")
    s = tw.Schedule([x, te.compute((), lambda: te.sum(x[k, r] + 1, [k, r]), "y")])
    s.fuse("y", "k", "r")
    kernel = tw.build(s)
    assert (kernel(np.ones((1, 1), np.float32)), kernel(np.ones((6, 7), np.float32))) == (0, 12)


def test_the_last_pass_finishes_the_sums_even_when_it_is_past_the_end():
    x, k = te.placeholder((5, 7)), te.reduce_axis(7, "k")
    s = tw.Schedule([x, te.compute((5,), lambda i: te.sum(x[i, k], k), "y")])
    outer, row = s.split("y", "i", 2)
    s.reorder("y", *s.split("y", "k", 4), outer, row)
    s.unroll("y", row)
    assert tw.build(s)(np.ones((5, 7), np.float32)).tolist() == [7] * 5


def test_a_tensor_that_turns_out_empty_is_not_read():
    table, picks = te.placeholder((te.symbol("n") - 1,)), te.placeholder((2,), "int64")
    kernel = tw.build([table, picks, te.compute((2,), lambda i: table[picks[i]])])
    assert kernel(np.full(4, 777, np.float32)[2:2], np.int64([0, 5])).tolist() == [0, 0]


def test_padded_gives_its_fill_for_an_index_from_data():
    x, picks = te.placeholder((3,)), te.placeholder((4,), "int32")
    kernel = tw.build([x, picks, te.compute((4,), lambda i: x.padded([picks[i]], -9))])
    assert kernel(np.float32([1, 2, 3]), np.int32([-1, 0, 2, 3])).tolist() == [-9, 1, 3, -9]


def test_a_cached_read_keeps_the_sign_of_its_fill():
    x = te.placeholder((1,), name="x")
    s = tw.Schedule([x, te.compute((2,), lambda i: 1 / x.padded([i], -0.0), "y")])
    s.cache_read("y", x)
    assert tw.build(s)(np.float32([1])).tolist() == [1, -np.inf]


def doubled_rows(rows, columns):
    x, k = te.placeholder((rows, columns)), te.reduce_axis(columns)
    twice = te.compute(x.shape, lambda i, j: x[i, j] * 2, "twice")
    s = tw.Schedule([x, te.compute((rows,), lambda i: te.max(twice[i, k], k), "y")])
    s.compute_at(twice, "y", "i")
    return s


def test_the_copies_of_an_unrolled_loop_share_their_stack_memory():
    s = doubled_rows(40, 2048)
    s.reorder("y", "i", s.split("y", "k", 1)[0])
    s.unroll("y", "i")
    assert tw.build(s).source("llvm").count("alloca [2048 x float]") == 1


def test_unrolling_is_limited_across_stages():
    s = doubled_rows(100, 100)
    s.unroll("y", "i")
    s.unroll("twice", "j")
    with pytest.raises(tw.ScheduleError, match="10000 copies"):
        tw.build(s)


def test_a_long_chain_of_stages_builds_and_an_endless_formula_is_refused():
    x = y = te.placeholder((5,))
    for _ in range(300):
        y = te.compute((5,), lambda i, y=y: y[i] + 1)
    assert tw.build([x, y])(np.zeros(5, np.float32)).tolist() == [300] * 5
    with pytest.raises(tw.UnsupportedError, match="nests too deeply"):
        tw.build([x, te.compute((5,), lambda i: sum(x[i] * n for n in range(3000)))])


@pytest.mark.slow
def test_a_filter_longer_than_the_default_size_builds_and_tunes(tmp_path):
    n = te.symbol("n")
    x, k = te.placeholder((n,), name="x"), te.reduce_axis(255)
    tensors = [x, te.compute((n - 254,), lambda i: te.sum(x[i + k], k))]
    assert tw.build(tensors)(np.ones(256, np.float32)).tolist() == [255, 255]
    for shapes in (None, {"x": (300,)}):
        tw.tune(tensors, records=tmp_path / "r", trials=1, input_shapes=shapes, quiet=True)
    records = [json.loads(line) for line in (tmp_path / "r").read_text().splitlines()]
    assert [(record["sizes"], record["checked"]) for record in records] == [([1024], True), ([300], True)]


def test_a_result_that_cancels_is_not_taken_for_a_wrong_answer(tmp_path):
    x, k = te.placeholder((4, 500)), te.reduce_axis(500)
    mean = te.compute((4,), lambda i: te.sum(x[i, k], k) / 500)
    tw.tune(
        [x, te.compute((4,), lambda i: te.sum(x[i, k] - mean[i], k))],
        records=tmp_path / "r",
        trials=1,
        quiet=True,
    )
    assert json.loads((tmp_path / "r").read_text())["checked"]
