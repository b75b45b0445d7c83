"""Check for wrong answers and growing memory: 100,000 runs from four threads, and 200 loads. Linux only."""

import argparse
import gc
import mmap
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw

CALLERS, WIDTH = 4, 16
ROWS = (1100, 1, 7, 300, 1500)  # the outputs of the first and last are large enough to be reused
MOST_GROWTH = 4 << 20  # bytes, which the allocator's own moods can account for
WEIGHTS = np.random.default_rng(0).integers(-3, 4, (WIDTH, WIDTH)).astype(np.float32)


def model(rows):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("MatMul", ["b", "w"], ["y"]),
        helper.make_node("ReduceMax", ["y"], ["largest"]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (rows, WIDTH))
    outputs = [onnx.ValueInfoProto(name=name) for name in ("y", "largest")]
    graph = helper.make_graph(nodes, "small", [x], outputs, [numpy_helper.from_array(WEIGHTS, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def cases(rows, seed):
    """Inputs with their answers. Small whole numbers make those exact."""
    rng = np.random.default_rng(seed)
    inputs = [rng.integers(-3, 4, (n, WIDTH)).astype(np.float32) for n in rows]
    return [(x, np.maximum(x @ WEIGHTS, 0) @ WEIGHTS) for x in inputs]


def wrong_answers(compiled, known, runs):
    """Each result is judged after the next run, which must not have reused its memory."""
    wrong, last = 0, None
    for number in range(runs + 1):
        x, y = known[number % len(known)]
        latest = (compiled.run({"x": x}), y) if number < runs else None
        if last:
            wrong += not (np.array_equal(last[0]["y"], last[1]) and last[0]["largest"] == last[1].max())
        last = latest
    return wrong


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def endure(work, count):
    """The wrong answers, and the growth in memory after a tenth as much work to warm up."""
    wrong, before = work(count // 10), resident_bytes()
    return wrong + work(count), resident_bytes() - before


def check(rows, runs, loads, path):
    compiled = tw.compile(model(rows), threads=2)
    compiled.save(path)
    known = [cases(ROWS if isinstance(rows, str) else [rows] * 3, seed) for seed in range(CALLERS)]
    with ThreadPoolExecutor(CALLERS) as callers:

        def run(count):
            return sum(callers.map(lambda own: wrong_answers(compiled, own, count // CALLERS), known))

        yield f"{runs:,} runs from {CALLERS} threads", *endure(run, runs)

    def load(count):
        return sum(wrong_answers(tw.load(path), known[0], 2) for _ in range(count))

    yield f"{loads:,} loads", *endure(load, loads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--loads", type=int, default=200)
    args, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        for sizes, rows in (("fixed", ROWS[0]), ("open", "rows")):
            for title, wrong, growth in check(rows, args.runs, args.loads, Path(folder, "small.tw")):
                print(f"{sizes} sizes, {title}: {wrong} wrong, memory {growth / 2**20:+.2f} MiB", flush=True)
                failed |= wrong > 0 or growth > MOST_GROWTH
    sys.exit(failed)


if __name__ == "__main__":
    main()
