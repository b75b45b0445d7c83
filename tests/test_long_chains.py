"""The cost of compiling grows in step with the model."""

import re
import sys

import numpy as np
import pytest
from onnx_builder import Builder, poisoned, randn, run_onnxruntime
from small_models import assert_close

import tilewright as tw
from tilewright.link import cpu

pytestmark = pytest.mark.slow


def chain(layers):
    """Symbolic rows, and a check of its own in each layer."""
    b = Builder()
    x, ids = b.input(randn(3, 4), "x", ["rows", 4]), b.input([1], "ids")
    for layer in range(layers):
        bias = b.node("Gather", randn(2 + (layer < layers - 1), 4) + layer / layers, ids, name=f"bias{layer}")
        x = b.node("Tanh", b.node("Add", b.node("MatMul", x, randn(4, 4) / 4), bias))
    return b.model(x), b.feeds


def lines_run(model):
    """Of Python, which unlike calls also counts the trips of a comprehension."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        tw.compile(model, threads=1)
    finally:
        sys.settrace(before)
    return count


def test_each_further_layer_costs_the_same():
    models = [chain(layers)[0] for layers in (10, 40, 160)]
    tw.compile(models[0], threads=1)
    few, more, most = map(lines_run, models)
    assert (most - more) / 120 < 1.05 * (more - few) / 30


def test_a_long_entry_is_cut_into_short_functions_and_still_reports_failures(monkeypatch):
    texts, compile_object = [], cpu.compile_object
    monkeypatch.setattr(
        cpu, "compile_object", lambda text, to: texts.append(text) or compile_object(text, to)
    )
    model, feeds = chain(100)
    compiled = poisoned(model)
    calls = [function.count(" call ") for function in re.split("^define", texts[0], flags=re.MULTILINE)]
    assert max(calls) < sum(calls) / 4
    for rows in (1, 5):
        feeds["x"] = randn(rows, 4)
        assert_close(compiled.run(feeds).values(), run_onnxruntime(model, feeds))
    with pytest.raises(tw.InputError, match="bias99"):
        compiled.run(feeds | {"ids": np.array([2])})


def test_a_chain_longer_than_pythons_stack_compiles():
    b = Builder()
    x = b.input(np.zeros(4, "float32"))
    for _ in range(count := sys.getrecursionlimit() + 500):
        x = b.node("Add", x, np.float32(1))
    assert tw.compile(b.model(x)).run(b.feeds)[x].tolist() == [count] * 4
