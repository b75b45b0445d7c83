"""Random graphs whose input sizes are left open give ONNX Runtime's answers at other sizes too."""

import os
import re
from random import Random

import numpy as np
import pytest
from graph.random_models import ModelMaker
from onnx import printer
from onnx_builder import poisoned, run_onnxruntime
from small_models import assert_close

import tilewright as tw

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("TILEWRIGHT_TEST_GRAPHS", "16")))


def opened(seed):
    """(model, feeds) where the first input's axes, and some of the others', have names."""
    (model, feeds), random = ModelMaker(seed).make(), Random(seed)
    weights = {name for node in model.graph.node if node.op_type == "Conv" for name in node.input[1:]}
    for k, entry in enumerate(entry for entry in model.graph.input if entry.name not in weights):
        for axis, dim in enumerate(entry.type.tensor_type.shape.dim):
            if random.random() < (0.2 if k or axis == 1 else 0.8):
                dim.dim_param = f"n{k}{axis}"
    return model, feeds


def resized(model, feeds, random):
    """The feeds with other values of the symbolic dimensions."""
    found = {}
    for entry in model.graph.input:
        dims, array = entry.type.tensor_type.shape.dim, feeds[entry.name]
        shape = [
            random.choice((n, n, 1, n + 1, 2 * n + 3)) if dim.dim_param and axis != 1 else n
            for axis, (dim, n) in enumerate(zip(dims, array.shape))
        ]
        found[entry.name] = np.resize(array, shape)
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_one_build_matches_onnxruntime_at_several_sizes(seed):
    (model, feeds), random = opened(seed), Random(seed)
    print(*map(printer.to_text, model.graph.node), sep="\n")
    compiled = poisoned(model, target="opencl" if seed % 8 == 7 else "cpu", threads=1 + seed % 2)
    print(compiled)
    assert_close(compiled.run(feeds).values(), run_onnxruntime(model, feeds))
    for other in (resized(model, feeds, random) for _ in range(5)):
        print({name: array.shape for name, array in other.items()})
        try:
            expected = run_onnxruntime(model, other)
        except Exception as error:
            if re.search("only supports|Pad reflect", str(error)):  # limits of its own
                continue
            with pytest.raises(tw.InputError):
                compiled.run(other)
        else:
            assert_close(compiled.run(other).values(), expected)
