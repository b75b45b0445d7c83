"""Each runtime runs what the compiler makes of an ONNX model."""

import contextlib

import numpy as np
import pytest
from fake_drivers import fake_driver
from small_models import assert_right, classifier, embedding

import tilewright as tw


@pytest.fixture(params=["cuda", "rocm", "metal", "opencl"])
def kind(request):
    with contextlib.nullcontext() if request.param == "opencl" else fake_driver(request.param):
        yield request.param


def test_a_classifier_is_right_after_saving_and_loading(kind, tmp_path):
    model, feeds = classifier()
    tw.compile(model, target=kind).save(tmp_path / "m.tw")
    assert_right(tw.load(tmp_path / "m.tw"), model, feeds)


def test_an_index_out_of_range_fails_one_run_and_no_more(kind):
    model, feeds = embedding()
    compiled = tw.compile(model, target=kind)
    with pytest.raises(tw.InputError, match="lookup"):
        compiled.run({"ids": np.array([0, 10, 1])})
    assert_right(compiled, model, feeds)
