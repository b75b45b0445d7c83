"""`tw.compile` and `tw.load` as a user meets them."""

import dataclasses
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from host_targets import FOREIGN, TARGETS
from onnx_builder import Builder, one_node, randn
from small_models import assert_right, classifier, convolution, embedding, unsupported

import tilewright as tw
from tilewright.runtime import read_program, write_program

MODEL, FEEDS = classifier()


@pytest.fixture(scope="module")
def compiled():
    return tw.compile(MODEL)


@pytest.mark.parametrize("target", TARGETS)
def test_a_file_compiles_saves_loads_and_runs_on_any_thread_count(tmp_path, target):
    onnx.save(MODEL, tmp_path / "m.onnx")
    tw.compile(tmp_path / "m.onnx", target=target, threads=2).save(tmp_path / "m.tw")
    for threads in (1, 2, 5):
        assert_right(tw.load(tmp_path / "m.tw", threads=threads), MODEL, FEEDS)


def test_dynamic_shapes_are_taken_from_input_shapes():
    model, feeds = classifier("batch")
    assert_right(tw.compile(model, input_shapes={"image": (2, 16, 12, 12)}), model, feeds)
    assert tw.compile(model, input_shapes={"image": (None, 16, 12, 12)}).inputs[0].shape[0] == "batch"


def test_arrays_need_not_be_contiguous(compiled):
    assert_right(compiled, MODEL, {"image": np.asfortranarray(FEEDS["image"])[..., ::-1]})


def test_without_winograd_a_nan_reaches_only_its_own_windows():
    model, feeds = convolution(32, 24)
    feeds["image"][0, 0, 9, 9] = np.nan
    (got,) = tw.compile(model, winograd=False).run(feeds).values()
    assert np.isnan(got[..., 8:11, 8:11]).all() and np.isnan(got).sum() == 32 * 9


@pytest.mark.parametrize("job", [tw.compile, lambda model: tw.tune(model, records=f"{model}.jsonl")])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "does not exist"),
        (MODEL.SerializeToString()[:999], "truncated"),
        (b"<html>", "not an ONNX file"),
    ],
    ids=["missing", "truncated", "other"],
)
def test_a_bad_model_file_is_named(tmp_path, job, contents, cause):
    if contents:
        (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(tw.ModelError, match=rf"bad\.onnx.*{cause}"):
        job(tmp_path / "bad.onnx")


def test_unsupported_operators_are_all_named_with_their_nodes():
    with pytest.raises(tw.UnsupportedError, match=r"(?s)Frobnicate.*'first'.*Twiddle.*'second'"):
        tw.compile(unsupported())


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"input_shapes": {"imag": (1, 16, 12, 12)}}, tw.InputError, "Did you mean 'image'"),
        ({"input_shapes": {"image": (1, 16, 12)}}, tw.InputError, "rank 3"),
        ({"target": "llvm -mcpu=haswel"}, tw.TargetError, "haswell"),
        ({"target": FOREIGN}, tw.TargetError, "built for"),
        ({"threads": 0}, tw.InputError, "threads"),
        ({"records": "no such file"}, tw.TuningError, "no such file"),
        ({"records": 3}, tw.InputError, "records"),
    ],
)
def test_a_bad_option_is_explained(options, error, cause):
    with pytest.raises(error, match=cause):
        tw.compile(MODEL, **options)


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"imag": FEEDS["image"]}, "did you mean 'image'"),
        ({}, "missing input 'image'"),
        ({"image": FEEDS["image"][0]}, r"shape \[16, 12, 12\]"),
        ({"image": FEEDS["image"].astype("float64")}, "type float64"),
    ],
)
def test_a_wrong_input_is_explained(compiled, feeds, cause):
    with pytest.raises(tw.InputError, match=cause):
        compiled.run(feeds)


@pytest.mark.parametrize("bad", [10, -11, 2**32, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_is_an_error_and_the_model_stays_usable(bad):
    model, feeds = embedding()
    compiled = tw.compile(model)
    with pytest.raises(tw.InputError, match="lookup"):
        compiled.run({"ids": np.array([0, bad, 1])})
    assert_right(compiled, model, feeds)


def test_a_model_too_large_for_memory_is_an_error():
    b = Builder()
    y = b.node("Expand", b.input(randn(1, 1)), [2**24, 2**24])
    with pytest.raises(tw.Error, match="memory"):
        tw.compile(b.model(b.node("Softmax", y))).run(b.feeds)


def test_a_damaged_file_is_refused(compiled, tmp_path):
    compiled.save(path := tmp_path / "m.tw")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(tw.ModelError, match="damaged"):
        tw.load(path)


def test_a_file_that_needs_other_instructions_is_refused(compiled, tmp_path):
    compiled.save(path := tmp_path / "m.tw")
    write_program(dataclasses.replace(read_program(path), features=("avx2048",)), path)
    with pytest.raises(tw.TargetError, match="lacks: avx2048"):
        tw.load(path)


def test_loading_and_running_import_neither_onnx_nor_the_compiler(compiled, tmp_path):
    compiled.save(path := tmp_path / "m.tw")
    script = (
        "import sys, numpy, tilewright as tw;"
        "tw.load(sys.argv[1]).run({'image': numpy.zeros((1, 16, 12, 12), 'float32')});"
        "print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", script, path], text=True).split())
    assert "tilewright.runtime" in modules and not modules & {"onnx", "rich", "tilewright.ir"}


def test_threads_compile_at_once_into_one_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    cases = [classifier(), classifier(), convolution(9, 5), embedding()]
    with ThreadPoolExecutor(len(cases)) as pool:
        for compiled, case in zip(pool.map(tw.compile, (model for model, _ in cases)), cases):
            assert_right(compiled, *case)


def test_compiling_twice_gives_the_same_file(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    compiled.save(tmp_path / "first.tw")
    tw.compile(MODEL).save(tmp_path / "second.tw")
    assert (tmp_path / "first.tw").read_bytes() == (tmp_path / "second.tw").read_bytes()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("tilewright.activity.QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    tw.compile(one_node("Relu", randn(3))[0])
    assert ("s: generating kernels: 1 of 1" in capsys.readouterr().err) == is_terminal


def test_a_compile_leaves_the_interpreters_settings_as_they_were():
    before = sys.getswitchinterval(), gc.get_threshold()
    tw.compile(one_node("Relu", randn(3))[0])
    assert (sys.getswitchinterval(), gc.get_threshold()) == before
