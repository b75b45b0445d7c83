"""`tilewright demo`: tune and run ResNet-18, built here from seeded weights so that nothing is downloaded."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.cli.flags import Subcommands, device_of, target_flags, time_flag
from tilewright.errors import Error

if TYPE_CHECKING:
    import onnx

_INPUT_SHAPE = (1, 3, 224, 224)
_ROUNDS = 40


def add_demo(commands: Subcommands) -> None:
    parser = commands.add("demo", "tune and run a built-in ResNet-18", "--time 30", _demo)
    time_flag(parser, "to tune (default: 20)", 20.0)
    target_flags(parser)


def _demo(args: argparse.Namespace) -> None:
    import tempfile

    import numpy as np

    from tilewright import driver
    from tilewright.bench.rounds import is_same_build
    from tilewright.frontend import open_model
    from tilewright.runtime import engine_of
    from tilewright.select.records import identity
    from tilewright.tuning.reference import TOLERANCE
    from tilewright.tuning.timing import timer_for

    target = device_of(args)
    timer_for(target).check_present()
    model = resnet18()
    feeds = {"image": np.random.default_rng(1).standard_normal(_INPUT_SHAPE, np.float32)}
    print(f"Compiling ResNet-18 for {identity(target.device, target.threads)}.", flush=True)
    (expected,) = open_model(model).to_graph(None, None).interpret(feeds).values()
    models = {"Before tuning": driver.compile(model, target=target)}
    print(f"Tuning for {args.time:g} s.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder, "resnet18.jsonl")
        driver.tune(model, records=records, seconds=args.time, target=target)
        tuned = driver.compile(model, records=records, target=target)
    if not is_same_build(models["Before tuning"], tuned):
        models["After tuning"] = tuned
    # The runs are interleaved, so that noise affects both equally.
    rounds = [[engine_of(x).time(feeds, 1)[0] for x in models.values()] for _ in range(_ROUNDS)]
    for (title, compiled), times in zip(models.items(), zip(*rounds)):
        (got,) = compiled.run(feeds).values()
        error = np.abs(got - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCE:
            raise Error(
                f"{title.lower()}, the answer is off by {error:.1e}. This is a bug: please report it."
            )
        print(f"{title + ':':15}{np.median(times) * 1e3:7.2f} ms, {error:.1e} from the interpreter")
    if len(models) == 1:
        print("After tuning:  the same code, since nothing that was tried beat the default schedules")
    print("The answers are right. For your own model: tilewright tune model.onnx")


def resnet18() -> onnx.ModelProto:
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    graph, rng = onnx.GraphProto(name="resnet18"), np.random.default_rng(0)

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind.lower()}{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def weights(mean: float, spread: float, *shape: int) -> str:
        data = mean + spread * rng.standard_normal(shape, np.float32)
        graph.initializer.append(numpy_helper.from_array(data, f"weights{len(graph.initializer)}"))
        return str(graph.initializer[-1].name)

    def conv(x: str, before: int, after: int, size: int, stride: int) -> str:
        kernel = weights(0, (before * size * size) ** -0.5, after, before, size, size)
        y = node("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4)
        return node("BatchNormalization", y, *(weights(mean, 0.1, after) for mean in (1, 0, 0, 1)))

    x, before = node("Relu", conv("image", 3, 64, 7, 2)), 64
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for after in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = after // before
        y = conv(node("Relu", conv(x, before, after, 3, stride)), after, after, 3, 1)
        x = node("Relu", node("Add", y, x if stride == 1 else conv(x, before, after, 1, stride)))
        before = after
    pooled = node("Flatten", node("GlobalAveragePool", x))
    logits = node("Gemm", pooled, weights(0, 512**-0.5, 1000, 512), weights(0, 0.1, 1000), transB=1)
    graph.input.append(helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, _INPUT_SHAPE))
    graph.output.append(helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, (1, 1000)))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
