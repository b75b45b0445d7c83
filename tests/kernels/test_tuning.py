"""Tuning a tensor expression, in its automatic space or in the user's own."""

import json
from random import Random

import numpy as np
import pytest
from kernel_runner import HOST, assert_matches_interpreter
from lower.random_kernels import KernelMaker

import tilewright as tw
from tilewright import te
from tilewright.backends import automatic
from tilewright.ir.choose import Chooser
from tilewright.kernels import kernel_task

pytestmark = pytest.mark.slow


def matmul(names="abc", rows=24):
    a, b = te.placeholder((rows, 40), name=names[0]), te.placeholder((40, 48), name=names[1])
    k = te.reduce_axis(40, names * 2)
    return [a, b, te.compute((rows, 48), lambda i, j: te.sum(a[i, k] * b[k, j], over=k), names[2])]


def tiled(s, target, choose):
    rows, lanes = choose("tile", [(2, 8), (4, 16), (3, 512)])
    _, _, row, lane = s.tile("c", "i", "j", rows, lanes)
    s.reorder("c", s.loops("c")[-1], row, lane)
    s.vectorize("c", lane)
    if choose("unroll", [True, False]):
        s.unroll("c", row)
    if choose("nonsense", [0, 1]):
        s.parallel("c", s.loops("c")[2])


def lines(path, kinds=("trial",)):
    return [line for line in map(json.loads, path.read_text().splitlines()) if line["kind"] in kinds]


def assert_right(kernel):
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((24, 40), (40, 48)))
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_records_apply_to_the_same_computation_under_other_names(tmp_path):
    tw.tune(matmul(), records=tmp_path / "r", trials=3, quiet=True)
    assert [line["failure"] for line in lines(tmp_path / "r")] == [None] * 3
    assert_right(tw.build(matmul("xyz"), records=tmp_path / "r"))
    with pytest.warns(UserWarning, match="default schedule") as warned:
        tw.build(matmul(rows=25), records=tmp_path / "r")
    assert warned[0].filename == __file__


def test_the_key_of_a_kernel_is_pinned(tmp_path):
    """Stored records are found by this text."""
    tw.tune(matmul(), records=tmp_path / "r", trials=1, quiet=True)
    assert lines(tmp_path / "r")[0]["task"] == (
        "kernel(float32[24,40], float32[40,48]) -> x2: "
        "for i0 < 24, i1 < 48: total = sum(x0[i0, k0] * x1[k0, i1] for k0 < 40) x2[i0, i1] = total"
    )


def test_the_key_is_pinned_for_each_kind_of_expression():
    n, k = te.symbol("n"), te.reduce_axis(3)
    x, at = te.placeholder((n, 9)), te.placeholder((n,), "int32")
    top = te.compute((n, 9), lambda i, j: te.max(x.padded([i, j + k - 1], -1.5), over=k))

    def mixed(i, j):
        e = te.exp(top[i, j // 2] / 3)
        return te.select((at[i] < 2) & (e > 0.25), e * e, -x[i, (j + 4) % 9]).astype("float16")

    assert kernel_task([x, at, te.compute((n, 9), mixed)], HOST, None, None).key == (
        "kernel(float32[n0,9], int32[n0]) -> x3: for i0 < n0, i1 < 9: "
        "total = reduce[max(a0, b0) from -inf](x0[i0, k0 + i1 - 1 or -1.5] for k0 < 3) x2[i0, i1] = total "
        "for i0 < n0, i1 < 9: let t0 = exp(x2[i0, i1 // 2] / 3) "
        "x3[i0, i1] = float16(select((x1[i0] < 2) & (0.25 < t0), t0 * t0, neg(x0[i0, (i1 + 4) % 9])))"
    )


def test_a_users_space_is_searched_whole_and_its_refused_points_cost_no_trial(tmp_path):
    tw.tune(matmul(), space=tiled, records=tmp_path / "r", trials=100, quiet=True)
    records = lines(tmp_path / "r")
    assert len({str(line["choices"]) for line in records}) == len(records) == 6
    assert all(line["failure"] is None and line["choices"]["nonsense"] == 0 for line in records)
    checked = [line for line in lines(tmp_path / "r", ("trial", "rematch")) if line["checked"]]
    best = min(checked, key=lambda line: line["seconds"])
    kernel = tw.build(matmul(), space=tiled, records=tmp_path / "r")
    assert best["choices"]["tile"].strip("()") in str(kernel.schedule)
    assert_right(kernel)


def test_a_space_with_no_valid_point_says_why(tmp_path):
    def hopeless(s, target, choose):
        s.vectorize("c", choose("loop", ["i", "j"]))

    with pytest.raises(tw.TuningError, match=r"(?s)no point.*must be innermost"):
        tw.tune(matmul(), space=hopeless, records=tmp_path / "r", trials=1, quiet=True)


def test_symbolic_sizes_are_measured_at_the_shapes_given(tmp_path):
    tensors = matmul(rows=te.symbol("n"))
    tw.tune(tensors, records=tmp_path / "r", trials=2, input_shapes={"a": (5, 40)}, quiet=True)
    assert any(line["checked"] for line in lines(tmp_path / "r"))
    assert_right(tw.build(tensors, records=tmp_path / "r"))


@pytest.mark.parametrize("seed", range(120))
def test_every_expression_has_a_valid_automatic_space(seed):
    random = Random(seed)
    maker = KernelMaker(random)
    s = tw.Schedule(maker.make())
    automatic(s, HOST, Chooser(random=random))
    assert_matches_interpreter(s.plan, np.random.default_rng(seed), maker.sizes)


@pytest.mark.parametrize("seed", range(6))
def test_a_row_major_convolution_is_computed_in_blocks_of_channels(seed):
    random = Random(seed)
    x, w = te.placeholder((2, 19, 11, 13)), te.placeholder((random.choice([16, 37]), 19, 3, 2))
    s = tw.Schedule([x, w, tw.ops.conv(x, w, strides=random.randint(1, 2), pads=1)])
    automatic(s, HOST, Chooser(random=random))
    assert "cache_write" in str(s)
    assert_matches_interpreter(s.plan, np.random.default_rng(seed))
