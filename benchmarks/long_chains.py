"""Compile chains of 2,000 and 20,000 nodes, and compare the CPU time that each takes."""

import argparse
import multiprocessing
import sys
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw

MOST_GROWTH = 15  # for ten times the nodes
KINDS = {  # the input's shape, the weights' shape, and one layer's operators
    "relu": ((4, 16), None, ["Relu"]),
    "layers": ((4, 16), (16, 16), ["MatMul", "Add", "Tanh"]),
    "open": (("rows", 16), (16, 16), ["MatMul", "Add", "Tanh"]),
    "convolutions": ((1, 16, 4, 4), (16, 16, 1, 1), ["Conv", "Relu"]),
}


def chain(kind, count):
    shape, weights, layer = KINDS[kind]
    rng, graph = np.random.default_rng(0), onnx.GraphProto(name=kind)
    graph.input.append(helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, shape))
    for n in range(count):
        operator, inputs = layer[n % len(layer)], [f"t{n}"]
        if operator in ("MatMul", "Conv"):
            graph.initializer.append(numpy_helper.from_array(rng.random(weights, np.float32) / 8, f"w{n}"))
            inputs.append(f"w{n}")
        elif operator == "Add":
            inputs.append(f"t{n - 1}")
        graph.node.append(helper.make_node(operator, inputs, [f"t{n + 1}"]))
    graph.output.add(name=f"t{count}")
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def cpu_seconds(kind, count):
    """A short chain goes first, so that imports and the kernels' code do not flatter the ratio."""
    tw.compile(chain(kind, 48))
    model, start = chain(kind, count), time.process_time()
    tw.compile(model)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2000, help="in the shorter chain")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    args, worst = parser.parse_args(), 0
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for kind in args.kinds:
            short, long = (fresh.apply(cpu_seconds, (kind, n)) for n in (args.nodes, 10 * args.nodes))
            print(f"{kind:13}{short:7.2f} s, and {long:6.2f} s for ten times the nodes: {long / short:.1f}x")
            worst = max(worst, long / short)
    sys.exit(worst > MOST_GROWTH)


if __name__ == "__main__":
    main()
