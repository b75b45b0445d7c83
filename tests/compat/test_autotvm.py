"""Templates are tuned, logged and applied."""

import pytest
from numpy.testing import assert_array_equal
from tilewright.compat.tvm.autotvm.task.space import SplitEntity

import tilewright as tw
from tilewright.compat import tvm
from tilewright.compat.tvm import autotvm, te
from tilewright.compat.tvm.autotvm.tuner import GridSearchTuner, XGBTuner
from tilewright.select.records import read_by_task, read_records

pytestmark = pytest.mark.slow


def product(rows, depth, columns):
    a, b = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), name="k")
    c = te.compute((rows, columns), lambda y, x: te.sum(a[y, k] * b[k, x], axis=k), name="C")
    return te.create_schedule(c.op), a, b, c


@autotvm.template("tests/matmul")
def matmul(rows, depth, columns):
    s, a, b, c = product(rows, depth, columns)
    (y, x), (k,) = s[c].op.axis, s[c].op.reduce_axis
    cfg = autotvm.get_config()
    cfg.define_split("tile_y", y, num_outputs=2)
    cfg.define_split("tile_x", x, num_outputs=2)
    cfg.define_split("tile_k", k, num_outputs=2)
    cfg.define_knob("unroll", [1, 0])
    (yo, yi), (xo, xi), (ko, ki) = (cfg[f"tile_{axis.var.name}"].apply(s, c, axis) for axis in (y, x, k))
    s[c].reorder(yo, xo, ko, ki, yi, xi)
    s[c].vectorize(xi)
    if cfg["unroll"].val:
        s[c].unroll(yi)
    return s, [a, b, c]


@autotvm.template("tests/knobs")
def knobs():
    s, a, b, c = product(8, 8, 8)
    cfg = autotvm.get_config()
    cfg.define_knob("factor", [1, 2, 4, 8])
    if cfg["factor"].val in (1, 8):
        cfg.raise_error("no use")
    s[c].split(c.op.axis[0], cfg["factor"].val)
    return s, [a, b, c]


@pytest.mark.parametrize("shape", [(4, 256, 256), (64, 1024, 1024)])
def test_a_matmul_is_tuned_logged_and_applied(tmp_path, run, nest, whole, shape):
    log = str(tmp_path / "matmul.log")
    task = autotvm.task.create("tests/matmul", args=shape, target="llvm")
    option = autotvm.measure_option(builder="local", runner=autotvm.LocalRunner())
    tuner = XGBTuner(task)
    tuner.tune(n_trial=4, measure_option=option, callbacks=[autotvm.callback.log_to_file(log)])
    assert [record.failure for record in read_records(log)] == [None] * 4

    with autotvm.apply_history_best(log) as history, tvm.target.Target("llvm"):
        s, tensors = matmul(*shape)
    best = history.query(task.target, task.workload)
    assert best.choices == tuner.best_config.choices == task.native.recorded(read_by_task(log))
    mod = tvm.lower(s, tensors)
    assert str(mod) == str(tvm.lower(*task.instantiate(best)))
    if (step := best["tile_k"].size[-1]) > 1:
        assert f"k.inner < {step}" in nest(mod, "A[")
    assert_array_equal(run(s, tensors, a := whole(*shape[:2]), b := whole(*shape[1:])), a @ b)

    with autotvm.apply_history_best(log), pytest.warns(UserWarning, match=r"no record .*matmul\(8, 64, 48\)"):
        s, tensors = matmul(8, 64, 48)
    assert nest(tvm.lower(s, tensors), "A[")[-2:] == ["unrolled y.inner < 4", "vector x.inner < 16"]
    assert_array_equal(run(s, tensors, a := whole(8, 64), b := whole(64, 48)), a @ b)


def test_refused_points_cost_no_trial_and_are_no_default(tmp_path, capsys):
    logs, seen = [tmp_path / name for name in ("first", "second", "best")], []
    callbacks = [
        *map(autotvm.callback.log_to_file, logs[:2]),
        autotvm.callback.progress_bar(2),
        lambda _, inputs, results: seen.append((inputs[0].config["factor"].val, results[0].error_no)),
    ]
    task = autotvm.task.create("tests/knobs", (), "llvm")
    GridSearchTuner(task).tune(len(task.config_space), callbacks=callbacks)
    assert sorted(seen) == [(2, 0), (4, 0)]
    assert read_records(logs[0]) == read_records(logs[1])
    assert "trial 2 of 2" in capsys.readouterr().out
    autotvm.record.pick_best(logs[0], logs[2])
    assert read_records(logs[2]) == [task.native.best(read_by_task(logs[0]))]
    logs[1].write_bytes(b"torn\n" + logs[1].read_bytes())
    with pytest.warns(UserWarning, match="kept lines that are not records"):
        autotvm.record.pick_best(logs[0], logs[1])
    assert logs[1].read_bytes() == b"torn\n" + logs[2].read_bytes()
    with pytest.warns(UserWarning, match="no record"):
        assert any(f"y.inner < {factor}" in str(tvm.lower(*knobs())) for factor in (2, 4))


def test_tuning_stops_when_nothing_improves():
    tuner = XGBTuner(autotvm.task.create("tests/matmul", (4, 16, 16), "llvm"))
    tuner.tune(50, early_stopping=1)
    assert tuner.trials == tuner.best_iter + 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {1, 2, 3, 4, 6, 12}),
        ({"policy": "power2"}, {1, 2, 4, 8}),
        ({"policy": "verbose", "max_factor": 8}, {1, 2, 3, 4, 6, 8}),
        ({"policy": "verbose", "no_tail": True, "filter": lambda e: e.size[-1] > 3}, {4, 6, 12}),
        ({"policy": "candidate", "candidate": [[-1, 5], [2, 6]]}, {5, 6}),
    ],
)
def test_a_split_offers_what_its_policy_says(options, expected):
    cfg = autotvm.task.space.ConfigSpace()
    cfg.define_split("tile", cfg.axis(12), num_outputs=2, **options)
    assert {cfg.get(index)["tile"].size[-1] for index in range(len(cfg))} == expected


def test_orders_annotations_and_fallbacks_shape_the_loops(nest):
    @autotvm.template("tests/everything")
    def everything(a):
        c = te.compute(a.shape, lambda y, x: a[y, x] + 1, name="C")
        s, cfg = te.create_schedule(c.op), autotvm.get_config()
        y, x = cfg.axis(c.op.axis[0]), cfg.axis(c.op.axis[1])
        outer, middle, inner = cfg.define_split("x", x, num_outputs=3)
        cfg.define_reorder("order", [y, outer], "candidate", candidate=[[outer, y], [y, outer]])
        cfg.define_annotate("marks", [middle, inner], "try_unroll_vec")
        if cfg.is_fallback:
            cfg.fallback_split("x", [-1, 3, 5])
            assert cfg["x"] == SplitEntity([-1, 3, 4])
        outer, middle, inner = cfg["x"].apply(s, c, c.op.axis[1])
        cfg["order"].apply(s, c, [c.op.axis[0], outer])
        cfg["marks"].apply(s, c, [middle, inner], max_unroll=16, cfg=cfg)
        return s, [a, c]

    a = te.placeholder((5, 48))
    space = autotvm.task.create("tests/everything", [a], "llvm").config_space
    assert len(space) == 45 * 2 * 8
    config = space.get(0)
    config["x"], config["marks"] = (
        SplitEntity([-1, 2, 8]),
        autotvm.task.space.AnnotateEntity(["unroll", "vec"]),
    )
    with autotvm.task.ApplyConfig(config):
        loops = nest(tvm.lower(*everything(a)), "C[")
    assert loops == ["x.outer.outer < 3", "y < 5", "unrolled x.outer.inner < 2", "vector x.inner < 8"]
    with pytest.warns(UserWarning, match="no record"):
        assert nest(tvm.lower(*everything(a)), "C[")[-2:] == ["x.outer.inner < 3", "x.inner < 4"]


def test_options_that_are_not_used_are_named():
    with pytest.warns(UserWarning, match="LocalRunner does not use number, repeat"):
        autotvm.LocalRunner(number=5, repeat=3)


def test_mistakes_are_refused(tmp_path):
    (log := tmp_path / "tvm.log").write_text('{"input": ["llvm", "matmul", [], {}], "version": 0.2}\n')
    with pytest.raises(tw.TuningError, match="no tuning records"):
        autotvm.apply_history_best(log)
    with pytest.raises(tw.InputError, match="tests/matmul"):
        autotvm.task.create("matmul", (), "llvm")
    with pytest.raises(tw.InputError, match="only inside"):
        autotvm.get_config()
    with pytest.raises(tw.UnsupportedError, match="LocalRunner"):
        remote = autotvm.measure_option("local", autotvm.RPCRunner("key", "host", 0))
        autotvm.tuner.RandomTuner(autotvm.task.create("tests/matmul", (8, 8, 8), "llvm")).tune(1, remote)
