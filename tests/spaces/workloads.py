"""Small models with one main computation each, at sizes that leave a tail everywhere."""

from dataclasses import replace

import numpy as np
from compiling import partitioned, tasks_of, variants_of
from onnx_builder import Builder, randn

from tilewright.backends import automatic
from tilewright.compiler import Compilation
from tilewright.graph.layouts import add_halos
from tilewright.ir.choose import Chooser
from tilewright.options import Options
from tilewright.runtime import Model, engine_of
from tilewright.runtime.cpu import Executable
from tilewright.schedule import Schedule
from tilewright.target import parse_target

ZEN = parse_target("llvm -mcpu=znver4", threads=2)  # which is offered every algorithm


def conv(image, weights, constant=True, **attrs):
    """With a bias and an activation."""
    b = Builder()
    x, w = b.input(randn(*image)), randn(*weights)
    y = b.node("Conv", x, w if constant else b.input(w), randn(weights[0]), **attrs)
    return b.model(b.node("Relu", y))


def matmul(left, right, constant=True, dtype="float32", transposed=""):
    b = Builder()
    x, w = b.input(randn(*left).astype(dtype)), randn(*right).astype(dtype)
    w = b.constant(w) if constant else b.input(w)
    for side, name, rank in (("a", x, len(left)), ("b", w, len(right))):
        if side in transposed:
            swapped = b.node("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])
            x, w = (swapped, w) if side == "a" else (x, swapped)
    return b.model(b.node("Add", b.node("MatMul", x, w), np.array(3, dtype)))


def plain(op_type, shape, *constants, **attrs):
    b = Builder()
    return b.model(b.node(op_type, b.input(randn(*shape)), *constants, **attrs))


def blocked(op_type, shape, *constants, **attrs):
    """After a convolution, so that the channels are in blocks."""
    b = Builder()
    x = b.node("Conv", b.input(randn(*shape)), randn(shape[1], shape[1], *[1] * (len(shape) - 2)))
    return b.model(b.node("Conv", b.node(op_type, x, *constants, **attrs), randn(1, shape[1], 1, 1)))


def kernel_of(model, algorithm="direct", anchor=0):
    """The kernel of one of the model's main computations, or else its last, laid out as in the model."""
    parts = partitioned(model)
    group = ([group for group in parts.groups if group.anchor] or parts.groups[-1:])[anchor]
    group = variants_of(group, ZEN)[algorithm]
    return group.kernel(
        add_halos(parts.layouts, [group, *(g for g in parts.groups if g.output is not group.output)])
    )


def scheduled(kernel, cpu, choices):
    s, chooser = Schedule(kernel), Chooser(choices)
    automatic(s, cpu, chooser)
    assert not chooser.missed
    return s


def offered(model, device=ZEN, winograd=True):
    """The algorithms of a model's one main computation."""
    (task,) = tasks_of(model, device, Options(winograd=winograd))
    return set(task.variants)


def compiled(model, algorithm):
    """A function from the model's one input to its output, by that algorithm, with poisoned memory."""
    parts, host = partitioned(model), parse_target("cpu", threads=2)
    groups = [variants_of(group, ZEN).get(algorithm, group) for group in parts.groups]
    assert groups != parts.groups
    compilation = Compilation(replace(parts, groups=groups), host, Options(winograd=False))
    program = compilation.link(compilation.lower())
    result = Model(program.engine())
    engine_of(result).executable = Executable(program, host.threads, poison=True)
    return lambda x: next(iter(result.run({result.inputs[0].name: x}).values()))


def bottleneck(image, weights, window=(3, 3), activation="Relu", first=(), **attrs):
    """A convolution with the attributes `first`, and then a depthwise one. Both have an activation."""
    b, channels = Builder(), weights[0]
    x = b.node("Conv", b.input(randn(*image)), randn(*weights), randn(channels), **dict(first))
    y = b.node("Conv", b.node(activation, x), randn(channels, 1, *window), group=channels, **attrs)
    return b.model(b.node(activation, y))
