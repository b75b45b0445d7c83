"""Compares one build of a model with dynamic shapes against ONNX Runtime, at several sizes."""

import numpy as np
from onnx_builder import Builder, run_onnxruntime

from tilewright.driver import compile_program
from tilewright.runtime import Model
from tilewright.target import parse_target


def check_at_sizes(model, feeds):
    compiled = Model(compile_program(model, parse_target("cpu", 2)).engine())
    for feed in feeds:
        for ours, theirs in zip(compiled.run(feed).values(), run_onnxruntime(model, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)


def check_dynamic_node(op_type, dims, sizes, *constants, opset=21, outputs=1, **attrs):
    """`dims` has the shape of each float input, in which a name takes each of its `sizes` in turn."""
    b = Builder(opset)
    names = [b.input(np.float32(0), dims=shape) for shape in dims]
    results = b.node(op_type, *names, *constants, outputs=outputs, **attrs)
    rng, runs = np.random.default_rng(0), [dict(zip(sizes, row)) for row in zip(*sizes.values())]
    feeds = [
        {x: rng.standard_normal([run.get(d, d) for d in shape], "float32") for x, shape in zip(names, dims)}
        for run in runs
    ]
    check_at_sizes(b.model(*([results] if outputs == 1 else results)), feeds)
