"""Kernels with symbolic sizes get the same spaces as fixed ones, and are right at every size."""

from random import Random

import numpy as np
import pytest
from kernel_runner import HOST, assert_close, random_inputs
from spaces.test_candidates import SAMPLES
from spaces.workloads import scheduled

from tilewright import ops, te
from tilewright.backends import candidates, compile_kernel
from tilewright.ir.evaluate import evaluate
from tilewright.ir.index import resolve
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Kernel
from tilewright.ops.winograd import winograd_conv
from tilewright.runtime import Executable

N, M, K = te.symbol("n"), te.symbol("m"), te.symbol("k")
BLOCKS = Layout(((0, 1), (1, 16), (2, 1), (3, 1), (1, 1)))


def kernel(op, *shapes, constant=False, images=False, **attrs):
    inputs = tuple(te.placeholder(shape, name=f"in{i}") for i, shape in enumerate(shapes))
    result = op(*inputs, **attrs)
    layouts = dict.fromkeys((inputs[0], result), BLOCKS) if images else {}
    return Kernel(inputs, (result,), layouts, frozenset(inputs[1:] if constant else ()))


def windowed(op, *shapes, **attrs):
    return kernel(op, *shapes, constant=True, images=True, **attrs)


TILED = {"pads": ((1, 1),) * 2, "strides": (1, 1), "tile": 4, "phases": False}
CONTRACTIONS = {
    "rows": kernel(ops.matmul, (N, M - 1, 37), (37, 83), constant=True),
    "scores": kernel(ops.batch_matmul, (N, 3, M, 11), (N, 3, K - 1, 11), transpose_b=True),
    "context": kernel(ops.matmul, (N, 3, M, K - 1), (N, 3, K - 1, 19)),
    "all three": kernel(ops.matmul, (M, K), (K, N + M)),
    "batch of images": windowed(ops.conv, (N, 19, 5, 7), (21, 19, 3, 3), pads=1),
    "any image": windowed(ops.conv, (N, 19, M, K), (37, 19, 3, 3), pads=1, strides=2),
    "row-major image": kernel(ops.conv, (N, 5, M, K), (17, 5, 3, 3), pads=1),
    "winograd": windowed(winograd_conv, (N, 19, M, K), (21, 19, 3, 3), (6, 6, 21, 19), (19,), **TILED),
}
OTHERS = {
    "softmax": kernel(ops.softmax, (N, M - 1, K)),
    "column sum": kernel(ops.reduce_sum, (N, K - 1, 19), axes=(1,)),
    "depthwise": windowed(ops.conv, (N, 19, M, K), (19, 1, 3, 3), pads=1, groups=19),
    "max pool": windowed(ops.max_pool, (N, 19, M, K), window=3, strides=2, pads=1),
    "global pool": windowed(ops.global_average_pool, (N, 19, M, K)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CONTRACTIONS, *OTHERS])
def test_one_schedule_is_right_at_small_large_and_empty_sizes(name):
    found, rng = (CONTRACTIONS | OTHERS)[name], np.random.default_rng(0)
    best, *others = candidates(found, HOST)
    assert ("vectors" in best.choices) == (name in CONTRACTIONS)
    for candidate in [best, *Random(name).sample(others, min(len(others), SAMPLES - 1))]:
        plan = scheduled(found, HOST, candidate.choices).plan
        code = compile_kernel(plan, HOST)
        for numbers in ((1, 1, 1), (2, 7, 1), (1, 2, 18), (3, 29, 71)):
            sizes = dict(zip((N, M, K), numbers))
            arrays, (result,) = random_inputs(found, rng, sizes), found.outputs
            (expected,) = evaluate([result], dict(zip(found.inputs, arrays)), sizes)
            buffers = [plan.layout(tensor).pack(array) for tensor, array in zip(found.inputs, arrays)]
            buffers.append(np.full(resolve(plan.layout(result).elements(result.shape), sizes), np.nan, "f"))
            executable = Executable(code.program(sizes), HOST.threads, poison=True)
            assert executable.call([buffer.ctypes.data for buffer in buffers]) == 0
            assert_close(plan.layout(result).unpack(buffers[-1], expected.shape), expected)
