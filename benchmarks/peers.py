"""Time ONNX Runtime and OpenVINO on a model: python peers.py MODEL.onnx [--threads N]

As a module:
    feeds = peers.inputs(model)
    runs = peers.peers(model, feeds, threads=2)    # {name: callable returning a list of arrays}
    runs["mine"] = lambda: mine.run(feeds)
    peers.race(runs)                               # {name: {"median_ms": ..., "min_ms": ..., "ratio": ...}}
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then falls back to its silent stub


def inputs(model):
    """The arrays in the .npz beside the model."""
    with np.load(Path(model).with_suffix(".npz")) as arrays:
        return dict(arrays)


def session_options(threads):
    """ONNX Runtime's options, with all graph optimisations."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    return options


def session(model, options):
    import onnxruntime as ort

    return ort.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def onnxruntime(model, feeds, threads, static=True):
    """With static, symbolic dimensions are fixed to those of the feeds."""
    options = session_options(threads)
    runner = session(model, options)
    symbols = {
        d: n for i in runner.get_inputs() for d, n in zip(i.shape, feeds[i.name].shape) if isinstance(d, str)
    }
    if static and symbols:
        for symbol, size in symbols.items():
            options.add_free_dimension_override_by_name(symbol, size)
        del runner
        runner = session(model, options)
    return lambda: runner.run(None, feeds)


def openvino(model, feeds, threads, static=True):
    """Latency hint, and f32 forced: it would pick bf16 where it can. Each call overwrites the outputs."""
    import openvino as ov

    core = ov.Core()
    graph = core.read_model(str(model))
    if static and graph.is_dynamic():
        graph.reshape({name: list(array.shape) for name, array in feeds.items()})
    request = core.compile_model(
        graph,
        "CPU",
        {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
        },
    ).create_infer_request()
    return lambda: list(request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple())


PEERS = {"onnxruntime": onnxruntime, "openvino": openvino}


def peers(model, feeds, threads, static=True):
    return {name: load(model, feeds, threads, static) for name, load in PEERS.items()}


def settle(limit=2.0, window=0.02):
    """Sleep until no thread of this process uses the CPU; False if one still does after limit seconds."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < 0.05 * window:
            return True
    return False


def foreign_cpu():
    """A running count of the CPU seconds taken by other processes and the hypervisor (Linux; else 0)."""
    if not os.path.exists("/proc/stat"):
        return 0.0
    with open("/proc/stat") as stat:
        user, nice, system, _, _, irq, soft, steal = map(int, stat.readline().split()[1:9])
    return (user + nice + system + irq + soft + steal) / os.sysconf("SC_CLK_TCK") - time.process_time()


def burst(run, seconds):
    """Call run back to back for about so long, at least once; the seconds each call took."""
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def race(runs, rounds=24, seconds=0.04, budget=math.inf):
    """Time a dict of callables in turns, the first place rotating from round to round.

    Thread pools spin after a call, which slows whoever runs next. So a turn waits for the process to go
    idle, warms up untimed (waking its own threads, refilling the caches), and only then is timed.
    Calls that all take over 0.15 s are not warmed. It ends after `budget` seconds, if all have led.
    A round in which other processes took over 0.15 of a core is dropped for all contestants.

    Compare by `ratio`: the median over rounds of a contestant's time over the first contestant's. Many
    short rounds cancel the machine's drift far better than a few long ones.

    Distrust the figures if `clean_rounds` is 0 (then none was dropped), or if `settled` is False for
    any contestant (its threads never went to sleep). `cores` is CPU time over wall time.
    """
    names = list(runs)
    brief = {name: min(burst(runs[name], 0.25)) < 0.15 for name in names}
    deadline = time.perf_counter() + budget
    settle()
    played, clean, settled = [], [], dict.fromkeys(names, True)
    for r in range(rounds):
        if r >= len(names) and time.perf_counter() > deadline:
            break
        turns, start, taken = {}, time.perf_counter(), foreign_cpu()
        for name in names[r % len(names) :] + names[: r % len(names)]:
            if any(brief.values()):
                burst(runs[name], seconds / 4)
            used = time.process_time()
            turns[name] = burst(runs[name], seconds), time.process_time() - used
            settled[name] &= settle()
        played.append(turns)
        if foreign_cpu() - taken < 0.15 * (time.perf_counter() - start):
            clean.append(turns)
    result = {}
    for name in names:
        times, cpu = zip(*(turns[name] for turns in clean or played))
        medians = [1e3 * statistics.median(turn) for turn in times]
        first = result[names[0]]["rounds_ms"] if result else medians
        result[name] = {
            "median_ms": statistics.median(medians),
            "min_ms": 1e3 * min(map(min, times)),
            "ratio": statistics.median(a / b for a, b in zip(medians, first)),
            "rounds_ms": medians,
            "clean_rounds": len(clean),
            "cores": sum(cpu) / sum(map(sum, times)),
            "settled": settled[name],
        }
    return result


def main():
    parser = argparse.ArgumentParser(description="Time ONNX Runtime and OpenVINO on a model; prints JSON.")
    parser.add_argument("model", help="NAME.onnx, with NAME.npz beside it")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--dynamic", action="store_true", help="leave symbolic dimensions symbolic")
    args = parser.parse_args()
    runs = peers(args.model, inputs(args.model), args.threads, not args.dynamic)
    print(json.dumps(race(runs, args.rounds), indent=1))


if __name__ == "__main__":
    main()
