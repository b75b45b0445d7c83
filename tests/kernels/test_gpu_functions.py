"""Kernels built for a GPU."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import te
from tilewright.runtime.gpu import driver

pytestmark = pytest.mark.slow


def scaled(n):
    x = te.placeholder((n, 6), name="x")
    return [x, te.compute((n, 6), lambda i, j: x[i, j] * 2, "y")]


def test_a_kernel_takes_any_size_and_any_strides():
    kernel = tw.build(scaled(te.symbol("n")), target="opencl")
    for rows in (1, 70):
        x, y = np.arange(rows * 6, dtype="float32").reshape(6, rows).T, np.zeros((rows, 12), "float32")
        kernel(x, out=y[:, ::2])
        assert (y[:, ::2] == x * 2).all() and not y[:, 1::2].any()
    times = kernel.time(x, repeat=2, number=3)
    assert len(times) == 2 and 0 < min(times) < 1


def test_a_saved_kernel_loads_as_a_model(tmp_path):
    tw.build(scaled(5), target="opencl").save(tmp_path / "k.tw")
    assert (tw.load(tmp_path / "k.tw").run({"x": np.ones((5, 6), "float32")})["y"] == 2).all()


def test_the_device_is_first_needed_by_a_call(monkeypatch):
    def absent(program):
        raise tw.TargetError("no device")

    monkeypatch.setattr(driver, "check_device", absent)
    kernel = tw.build(scaled(5), target="nvidia/nvidia-t4")
    assert kernel.source() == kernel.source("source") != kernel.source("loops")
    assert ".entry" in kernel.source("ptx")
    with pytest.raises(tw.InputError, match=r"Choose from: .*ptx"):
        kernel.source("llvm")
    with pytest.raises(tw.TargetError, match="no device"):
        kernel(np.ones((5, 6), "float32"))
