"""A kernel that an algorithm labelled gets that algorithm's space, or else an error."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import partitioned, variants_of
from kernel_runner import HOST, assert_matches_interpreter
from onnx_builder import Builder, randn
from spaces.workloads import ZEN, conv, kernel_of, matmul, scheduled

from tilewright import ScheduleError, ops, te
from tilewright.ir.printer import describe_kernel
from tilewright.ir.stage import Kernel, Role, labelled
from tilewright.spaces import CPU_SPACES
from tilewright.spaces.gpu import GPU_SPACES
from tilewright.target import parse_target

GPU = parse_target("cuda -arch=sm_80")


def with_epilogue(*op_types):
    b = Builder()
    y = b.node("Conv", b.input(randn(1, 32, 9, 7)), randn(32, 32, 3, 3), pads=[1] * 4)
    for op_type in op_types:
        y = b.node(op_type, y)
    return b.model(y)


MODELS = {
    "3x3": with_epilogue("Relu"),
    "an epilogue too tall to inline": with_epilogue(*["Mish", "Softplus", "Selu", "Erf"] * 5),
    "3x1": conv((1, 32, 9, 7), (33, 32, 3, 1)),
    "1x3": conv((1, 32, 9, 7), (32, 32, 1, 3)),
    "1-D": conv((1, 32, 50), (32, 32, 3)),
    "stride 2": conv((1, 32, 9, 9), (32, 32, 3, 3), strides=[2, 2]),
    "phases": conv((1, 3, 23, 17), (16, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
    "one pixel": conv((1, 32, 3, 3), (32, 32, 3, 3)),
    "matmul": matmul((19, 67), (67, 41)),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_fast_algorithm_finds_its_own_space(name):
    found = {}
    for device, spaces in ((ZEN, CPU_SPACES), (GPU, GPU_SPACES)):
        parts = partitioned(MODELS[name], device)
        group = next(group for group in parts.groups if group.anchor)
        for algorithm, variant in variants_of(group, device).items():
            if algorithm != "direct":
                found[algorithm, device] = spaces.space_name(variant.kernel(parts.layouts), device)
    assert found and found == {key: "paired" if key[0] == "paired" else "winograd" for key in found}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["winograd4", "paired_winograd2", "paired"])
@pytest.mark.parametrize("name", ["3x1", "an epilogue too tall to inline"])
def test_stages_that_look_unusual_are_scheduled_rightly(name, algorithm):
    plan = scheduled(kernel_of(MODELS[name], algorithm), HOST, {}).plan
    assert_matches_interpreter(plan, np.random.default_rng(0), tolerance=1e-5)


def test_a_labelled_kernel_that_no_space_takes_is_an_error():
    winograd, paired = (kernel_of(MODELS["3x3"], name) for name in ("winograd4", "paired"))
    with pytest.raises(ScheduleError, match=r"no search space .* transformed_input, products"):
        CPU_SPACES.candidates(replace(winograd, constants=frozenset()), ZEN)
    with pytest.raises(ScheduleError, match=r"no search space .* paired_products"):
        GPU_SPACES.candidates(paired, GPU)


def test_two_algorithms_in_one_kernel_are_an_error():
    x = te.placeholder((4, 4))
    y = labelled(Role.PRODUCTS, ops.matmul(labelled(Role.PRODUCTS, ops.matmul(x, x)), x))
    with pytest.raises(ScheduleError, match="two fast algorithms"):
        CPU_SPACES.candidates(Kernel.of([x, y]), ZEN)


def test_a_role_is_no_part_of_a_records_key():
    x = te.placeholder((4, 4))
    keys = [
        describe_kernel(Kernel.of([x, y]))
        for y in (ops.matmul(x, x), labelled(Role.PRODUCTS, ops.matmul(x, x)))
    ]
    assert keys[0] == keys[1]


def test_a_users_own_formulas_get_their_spaces_by_structure():
    q, k, v = (te.placeholder((3, 64, 32)) for _ in range(3))
    d, j = te.reduce_axis(32, "d"), te.reduce_axis(64, "j")
    scores = te.compute((3, 64, 64), lambda h, i, m: te.sum(q[h, i, d] * k[h, m, d], d))
    total = te.compute((3, 64), lambda h, i: te.sum(te.exp(scores[h, i, j]), j))
    weights = te.compute(scores.shape, lambda h, i, m: te.exp(scores[h, i, m]) / total[h, i])
    context = te.compute(q.shape, lambda h, i, c: te.sum(weights[h, i, j] * v[h, j, c], j))
    x, w = te.placeholder((16, 20, 20)), te.placeholder((32, 16, 3, 3))
    c, a, b = over = [te.reduce_axis(n) for n in (16, 3, 3)]
    image = te.compute((32, 18, 18), lambda o, y, z: te.sum(x[c, y + a, z + b] * w[o, c, a, b], over))
    kernels = [q, k, scores], [x, w, image], [q, k, v, context]
    found = [CPU_SPACES.space_name(Kernel.of(tensors), ZEN) for tensors in kernels]
    assert found == ["contraction", "contraction", "attention"]
