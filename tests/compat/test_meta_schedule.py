"""Tuning with no template."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tilewright.compat import tvm
from tilewright.compat.tvm import meta_schedule as ms
from tilewright.compat.tvm import te, tir, topi
from tilewright.errors import ExpressionError

pytestmark = pytest.mark.slow


def numpy_pool_grad(dy, x, pool_type):
    dx = np.zeros_like(x)
    for n, c, i, j in np.ndindex(*x.shape[:2], 16, 16):
        window = np.s_[n, c, max(2 * i - 1, 0) : 2 * i + 2, max(2 * j - 1, 0) : 2 * j + 2]
        if pool_type == "max":
            dx[window][np.unravel_index(x[window].argmax(), x[window].shape)] += dy[n, c, i, j]
        else:
            dx[window] += dy[n, c, i, j] / x[window].size
    return dx


def pool_grad(side, pool_type):
    x = te.placeholder((1, 16, 32, 32), dtype="float32", name="x")
    dy = te.placeholder((1, 16, side, side), dtype="float32", name="dy")
    geometry = {"kernel": [3, 3], "stride": [2, 2], "padding": [1, 1, 1, 1], "ceil_mode": False}
    dx = topi.nn.pool_grad(
        grads=dy, data=x, pool_type=pool_type, count_include_pad=False, layout="NCHW", **geometry
    )
    return [dy, x, dx]


@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize("side", [32, 16])
def test_a_pooling_gradient_is_tuned_and_right(tmp_path, whole, side, pool_type):
    if side == 32:
        with pytest.warns(UserWarning, match=r"\(1, 16, 32, 32\), but the pool gives \(1, 16, 16, 16\)"):
            tensors = pool_grad(side, pool_type)
    else:
        tensors = pool_grad(side, pool_type)
    func = te.create_prim_func(tensors).with_attr("target", tvm.target.Target("llvm"))
    mod, target = tir.Schedule(func).mod, "llvm --num-cores=16"
    db = ms.tir_integration.tune_tir(
        mod=mod, target=target, work_dir=tmp_path / "tuning", max_trials_global=1, num_trials_per_iter=1
    )
    kernel = tvm.build(ms.tir_integration.compile_tir(db, mod, target).mod, target=target)

    dy, x, dx = whole(1, 16, side, side), whole(1, 16, 32, 32), tvm.nd.empty((1, 16, 32, 32))
    kernel(tvm.nd.array(dy), tvm.nd.array(x), dx)
    assert len(db) == 1
    assert_allclose(dx.numpy(), numpy_pool_grad(dy, x, pool_type), atol=1e-6)


def test_a_gradient_that_is_too_small_is_refused():
    with pytest.raises(ExpressionError, match=r"\(1, 16, 15, 15\)"):
        pool_grad(15, "max")


def test_a_work_directory_keeps_the_best_schedule(tmp_path, run, whole):
    a, b = te.placeholder((48, 64)), te.placeholder((64, 96))
    func = te.create_prim_func(tensors := [a, b, topi.matmul(a, b)])
    with pytest.warns(UserWarning, match="does not use cost_model"):
        ms.tune_tir(func, "llvm", tmp_path, 3, cost_model="xgb")
    db = ms.database.JSONDatabase(work_dir=tmp_path)
    sch = ms.compile_tir(db, func, "llvm")
    assert len(db) == 3
    assert sch.trace == str(tw.build([t.native for t in tensors], records=db.path).schedule)
    assert_array_equal(run(sch.mod, tensors, x := whole(48, 64), y := whole(64, 96)), x @ y)
    with pytest.raises(tw.UnsupportedError, match="final"):
        sch.get_block("T_matmul")
    with pytest.warns(UserWarning, match="no record .* default schedule"):
        ms.compile_tir(db, te.create_prim_func([a, a + 1]), "llvm")
    assert isinstance(ms.tune_tir(func, "llvm", tmp_path, config=ms.TuneConfig(1)), tir.Schedule)
