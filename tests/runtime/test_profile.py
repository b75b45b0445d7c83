"""Each kernel's calls and work, as the entry reports them."""

import re

import numpy as np
import onnx
import pytest
from compiling import calls_of
from fake_drivers import fake_driver
from fake_drivers.machine import LAUNCH_SECONDS
from onnx_builder import Builder, randn
from small_models import classifier, convolution, embedding, running_sums

import tilewright as tw
from tilewright.cli import main
from tilewright.link.op_counts import op_counts, spec_of
from tilewright.runtime.model import profile
from tilewright.target import parse_target


@pytest.mark.parametrize("target", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_work_follows_the_sizes_of_the_run(target):
    b = Builder()
    x = b.input(randn(2, 24), "x", ["rows", 24])
    model = tw.compile(b.model(b.node("Relu", b.node("MatMul", x, randn(24, 40)), name="y")), target=target)
    for rows in (3, 50):
        (kernel,) = profile(model, {"x": randn(rows, 24)}, runs=2)
        assert (kernel.spec.name, kernel.spec.shapes) == ("y:0", "[rows,24], 24x40 -> [rows,40]")
        assert (kernel.calls, kernel.operations) == (1, 2 * rows * 24 * 40)
        assert (kernel.weight_bytes, kernel.other_bytes) == (4 * 24 * 40, 4 * rows * (24 + 40))
        assert kernel.seconds > 0
    assert profile(model, {"x": randn(0, 24)}) == []


def test_a_lookup_counts_only_the_rows_that_it_reads():
    model, feeds = embedding()
    assert sum(kernel.weight_bytes for kernel in profile(tw.compile(model), feeds, runs=1)) == 3 * 4 * 4


def test_winograd_counts_the_products_that_it_makes():
    model, feeds = convolution(32, 24)
    fast, direct = (
        sum(kernel.operations for kernel in profile(tw.compile(model, winograd=allowed), feeds, runs=1))
        for allowed in (True, False)
    )
    assert direct == 2 * 32 * 32 * 24 * 24 * 9
    assert direct / 6 < fast < direct / 2


@pytest.mark.parametrize("target", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_a_kernel_in_a_loop_is_called_on_every_trip_and_later_runs_are_not_profiled(target):
    model, rows = tw.compile(running_sums(), target=target), randn(7, 3)
    assert max(kernel.calls for kernel in profile(model, {"rows": rows}, runs=1)) == 7
    np.testing.assert_allclose(model.run({"rows": rows})["sums:1"], rows.cumsum(0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "rocm", "metal"])
@pytest.mark.parametrize("shapes", [None, {"x": (5, 24)}])
def test_a_gpu_is_timed_by_its_own_clock(kind, shapes, tmp_path, capsys):
    b = Builder()
    model = b.model(b.node("Relu", b.input(randn(2, 24), "x", ["rows", 24]), name="y"))
    with fake_driver(kind):
        tw.compile(model, target=kind, input_shapes=shapes).save(tmp_path / "net.tw")
        (kernel,) = profile(tw.load(tmp_path / "net.tw"), {"x": randn(5, 24)}, runs=2)
        assert main(["run", str(tmp_path / "net.tw"), "--profile"]) == 0
    assert (kernel.calls, kernel.other_bytes) == (1, 2 * 4 * 5 * 24)
    assert kernel.seconds == pytest.approx(LAUNCH_SECONDS)
    assert re.search(r"0\.002 100\.0% .*'y:0'\nIn all 0\.002 ms", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["net.onnx", "net.tw"])
def test_the_command_prints_shares_that_add_up(tmp_path, capsys, name):
    onnx.save(model := classifier()[0], tmp_path / "net.onnx")
    tw.compile(model).save(tmp_path / "net.tw")
    assert main(["run", str(tmp_path / name), "--profile", "--repeat", "2"]) == 0
    printed = capsys.readouterr().out
    assert sum(map(float, re.findall(r"(\d+\.\d)%", printed))) == pytest.approx(100, abs=0.5)
    assert re.search(r"% (compute|memory) .*'logits:0'\n", printed)
    assert re.search(r"roofline: \d+ GFLOP/s in float32, \d+ GB/s", printed)


def test_paired_products_count_the_multiplications_that_are_made():
    b, cpu = Builder(), parse_target("llvm -mcpu=znver4", 1)
    (step,) = calls_of(b.model(b.node("MatMul", b.input(randn(128, 512)), randn(512, 512))), cpu)
    assert (spec_of(step).operators, spec_of(step).arithmetic) == (("paired_matmul",), "float32")
    assert op_counts(step)[0] == pytest.approx(2 * 128 * 512 * 512 * 11 / 16, rel=0.01)
