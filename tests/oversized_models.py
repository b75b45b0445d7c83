"""Models at and past each limit. As a script, it compiles those past them under a cap on memory and time."""

import itertools
import json
import resource
import sys
import time

import numpy as np
import onnx
from onnx import helper
from onnx_builder import Builder, one_node, randn

import tilewright as tw
from tilewright import limits
from tilewright.driver import compile_program
from tilewright.target import parse_target

X = np.float32([1, 2])


def nested(operator, depth):
    """x + 1, under so many levels of If or Loop. Built in place, since a copy has a limit of its own."""
    b = Builder()
    b.input(X, "x"), b.input(True, "yes"), b.constant(np.float32(1), "one"), b.constant(1, "once")
    model = b.model("y0")
    graph, x = model.graph, "x"
    for level in range(depth):
        node, inner = graph.node.add(op_type=operator, output=[f"y{level}"]), f"y{level + 1}"
        graph = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        if operator == "If":
            node.attribute[0].name = "then_branch"
            node.input.append("yes")
            other = helper.make_graph([], "else", [], [onnx.ValueInfoProto(name="x")])
            node.attribute.append(helper.make_attribute("else_branch", other))
        else:
            node.input.extend(["once", "", x])
            x = f"x{level}"
            graph.input.extend(onnx.ValueInfoProto(name=name) for name in (f"i{level}", f"go{level}", x))
            graph.output.add(name=f"go{level}")
        graph.output.add(name=inner)
    graph.node.add(op_type="Add", input=[x, "one"], output=[f"y{depth}"])
    return model


def calling(depth, calls=1):
    """-x, under so many functions, each of which calls the next so many times."""
    model, _ = one_node("F0", X)
    for level in range(depth):
        callee, names = f"F{level + 1}" if level < depth - 1 else "Neg", [f"t{n}" for n in range(calls + 1)]
        nodes = [helper.make_node(callee, [a], [b]) for a, b in itertools.pairwise(names)]
        model.functions.append(helper.make_function("", f"F{level}", ["t0"], names[-1:], nodes, []))
    return model


def summed(operator, *inputs, **attrs):
    b = Builder()
    return b.model(b.node("ReduceSum", b.node(operator, *inputs, **attrs), keepdims=0))


def sparse(*dims):
    model, parts = Builder().model("w"), (np.float32([1]), np.int64([0]))
    values, indices = (onnx.numpy_helper.from_array(part, "w") for part in parts)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))
    return model


def declared(dims):
    b = Builder()
    return b.model(b.node("Relu", b.input(X, "x", dims)))


def listing(operator, length):
    """A node whose second input is a list of so many ones, which only the run knows."""
    b = Builder()
    return b.model(b.node(operator, b.input(randn(1)), b.input([1], "list", [length])))


def split(length):
    b = Builder()
    return b.model(b.node("SequenceLength", b.node("SplitToSequence", b.input(X, "x", [length]))))


REFUSED = {
    "branches": (lambda: nested("If", limits.GRAPH_DEPTH + 1), "subgraphs past the limit"),
    "branches in memory": (lambda: nested("If", 2000), "subgraphs past the limit"),
    "branches in a file": (lambda: nested("If", 200).SerializeToString(), "subgraphs past the limit"),
    "loops": (lambda: nested("Loop", limits.LOOP_DEPTH + 1), "loops past the limit"),
    "calls": (lambda: calling(limits.CALL_DEPTH + 1), "functions past the limit"),
    "thousands of calls": (lambda: calling(3000), "functions past the limit"),
    "calls that double": (lambda: calling(50, calls=2), "limit of 1,000,000 nodes"),
    "an input's rank": (lambda: declared([1] * (limits.RANK + 1)), "25 axes, past the limit"),
    "a reshape's rank": (lambda: one_node("Reshape", randn(1), [1] * 5000)[0], "5,000 axes, past the limit"),
    "an unsqueeze's rank": (lambda: one_node("Unsqueeze", X, [*range(5000)])[0], "axes, past the limit"),
    "a list": (lambda: listing("Reshape", 10**9), "items, past the limit"),
    "parts": (lambda: one_node("Split", X, num_outputs=10**9)[0], ""),
    "an input's size": (lambda: declared([2**31, 2**31, 2**31]), "GiB for one tensor"),
    "a filling": (lambda: summed("ConstantOfShape", [2**40, 2**40]), "GiB for one tensor"),
    "a range": (lambda: summed("Range", 0, 2**62, 1), "GiB for one tensor"),
    "a resize": (lambda: one_node("Resize", X, "", "", [2**45], mode="linear")[0], "GiB for one tensor"),
    "a sparse tensor": (lambda: sparse(2**20, 2**20), "is sparse"),
}
LEFT_TO_THE_RUN = {
    "a long sequence": lambda: split(10**9),
    "a large range": lambda: summed("Range", 0, 2**33, 1),
    "a large filling": lambda: summed("ConstantOfShape", [2**17, 2**17]),
    "a large tiling": lambda: summed("Tile", X, [2**33]),
    "a large padding": lambda: summed("Pad", X, [0, 2**33]),
    "a large identity": lambda: summed("OneHot", [1, 2], 2**33, X),
    "a large resize": lambda: summed("Resize", X, "", "", [2**33], mode="linear"),
}


def outcome(action):
    start = time.process_time()
    try:
        text = f"gave {action()}"
    except tw.Error as error:
        text = str(error)
    return text, time.process_time() - start


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    cpu = parse_target("cpu", 1)
    for name, make in ({name: x for name, (x, _) in REFUSED.items()} | LEFT_TO_THE_RUN).items():
        found = outcome(lambda make=make: f"{compile_program(make(), cpu).constants.size} bytes")
        print(json.dumps([name, *found]), flush=True)
    b = Builder()
    y = b.node("CumSum", b.node("Range", 0, b.input(0, "n"), 1), 0)
    model = tw.compile(b.model(y), threads=1)
    for name, n in (("a run that asks too much", 2**33), ("the next run", 4)):
        json.dump([name, *outcome(lambda n=n: model.run({"n": n})[y].tolist())], sys.stdout)
        print()
