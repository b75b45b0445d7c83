import gc

import numpy as np
import pytest
from onnx_builder import Builder, randn

import tilewright as tw


def appending(is_dynamic):
    b = Builder()
    past = b.input(randn(600, 64), "past", ["past", 64] if is_dynamic else None)
    return tw.compile(b.model(b.node("Concat", past, b.input(randn(1, 64), "new"), axis=0)))


def run(model, past, new):
    (present,) = model.run({"past": past, "new": new}).values()
    return present


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_result_is_left_alone_while_any_view_of_it_lives(is_dynamic):
    model, inputs = appending(is_dynamic), [randn(600, 64) + n for n in range(6)]
    corners = [run(model, past, past[:1])[::100, 3].T for past in inputs]
    del model
    gc.collect()
    for corner, past in zip(corners, inputs):
        np.testing.assert_array_equal(corner, np.concatenate([past, past[:1]])[::100, 3])


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_memory_of_dropped_results_is_used_again(is_dynamic):
    model, past = appending(is_dynamic), randn(600, 64)
    places = {run(model, past, past[:1]).ctypes.data for _ in range(20)}
    assert len(places) <= 2 and not any(place % 64 for place in places)


def test_a_cache_that_grows_and_shrinks_can_be_fed_back():
    model, rng = appending(is_dynamic=True), np.random.default_rng(0)
    cache = expected = randn(250, 64)
    for step in range(700):
        new, keep = rng.standard_normal((1, 64), np.float32), 20 if step == 400 else None
        cache, expected = run(model, cache[:keep], new), np.concatenate([expected[:keep], new])
        assert cache.flags.writeable and np.array_equal(cache, expected)
