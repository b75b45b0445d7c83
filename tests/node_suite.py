"""Runs the node tests of the installed onnx package, and sorts the outcomes.

    python tests/node_suite.py [PATTERN ...] [--op Gather ...] [--peer] [--list] [--trace] [--update]

A pattern is a regular expression for a test's name. Cases run in forked workers, so a crash costs one case.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import re
import signal
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.runner import Runner

import tilewright as tw
from tilewright.compat import onnx_backend
from tilewright.frontend.onnx.traversal import graphs_in

SECONDS_A_CASE = 120
REFUSED = Path(__file__).with_name("refused_node_tests.txt")
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")


class Outcome(NamedTuple):
    """`kind` is right, refused, wrong, crashed, or random: a draw that differs from NumPy's, as it may."""

    kind: str
    detail: str = ""


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None)}


def operators(case):
    return {node.op_type for graph in graphs_in(case.model.graph) for node in graph.node}


def is_random(case):
    """Dropout draws only in training, and when its ratio is not zero."""
    if any(name.startswith(_RANDOM) for name in operators(case)):
        return True
    first, (inputs, _) = case.model.graph.node[0], case.data_sets[0]
    return first.op_type == "Dropout" and len(inputs) == 3 and bool(inputs[1]) and bool(inputs[2])


def run_tilewright(case, inputs, target="cpu"):
    return onnx_backend.run_model(case.model, inputs, target=target, threads=1)


def run_onnxruntime(case, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        feeds = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
        return session.run(None, dict(zip((entry.name for entry in case.model.graph.input), feeds)))
    except Exception as error:
        raise tw.UnsupportedError(str(error)) from None


def judge(case, run, trace=False):
    for given, wanted in case.data_sets:
        inputs, expected = (
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]
            for values in (given, wanted)
        )
        try:
            outputs = run(case, inputs)
        except tw.UnsupportedError as error:
            return Outcome("refused", str(error))
        except Exception as error:  # the models are valid, so any other error is ours
            return Outcome("crashed", traceback.format_exc() if trace else f"{type(error).__name__}: {error}")
        try:
            _compare(outputs, expected, case)
        except (AssertionError, AttributeError, TypeError) as error:
            return Outcome("random" if is_random(case) else "wrong", " ".join(str(error).split()))
    return Outcome("right")


def _compare(ours, expected, case):
    """ONNX's own comparison, extended to sequences and empty optionals."""
    if isinstance(expected, list):
        assert isinstance(ours, list | tuple) and len(ours) == len(expected), "the lengths differ"
        for pair in zip(ours, expected):
            _compare(*pair, case)
    elif expected is None:
        assert ours is None, "an empty optional holds a value"
    else:
        Runner.assert_similar_outputs([np.asarray(expected)], [ours], case.rtol, case.atol)


def run_cases(names, run=run_tilewright, jobs=1, trace=False):
    """Each case's Outcome, by name."""
    cases, waiting, outcomes, busy = all_cases(), list(reversed(names)), {}, {}
    context = multiprocessing.get_context("fork")

    def serve(pipe):
        warnings.simplefilter("ignore")
        while name := pipe.recv():
            signal.alarm(SECONDS_A_CASE)
            pipe.send(judge(cases[name], run, trace))

    def start():
        ours, theirs = context.Pipe()
        worker = context.Process(target=serve, args=(theirs,), daemon=True)
        with warnings.catch_warnings(action="ignore"):  # of threads, which the worker does not use
            worker.start()
        theirs.close()
        return ours, worker

    idle = []
    while waiting or busy:
        while waiting and len(busy) < jobs:
            pipe, worker = idle.pop() if idle else start()
            busy[pipe] = worker, waiting.pop()
            pipe.send(busy[pipe][1])
        for pipe in wait(list(busy)):
            worker, name = busy.pop(pipe)
            try:
                outcomes[name] = pipe.recv()
                idle.append((pipe, worker))
            except (EOFError, OSError):
                worker.join()
                outcomes[name] = Outcome("crashed", f"the process ended with status {worker.exitcode}")
    for pipe, worker in idle:
        with contextlib.suppress(OSError):
            pipe.send(None)
        worker.join()
    return outcomes


def refused_in(outcomes):
    return {name for name, outcome in outcomes.items() if outcome.kind == "refused"}


def listed_refusals():
    return {line for line in REFUSED.read_text().splitlines() if not line.startswith("#")}


def update_refusals(outcomes):
    """Cases that did not run keep their lines, unless ONNX no longer has them."""
    kept = (listed_refusals() & all_cases().keys()) - outcomes.keys()
    heading = (
        "# The ONNX node tests that Tilewright refuses. `python tests/node_suite.py --update` writes this."
    )
    REFUSED.write_text("\n".join([heading, *sorted(kept | refused_in(outcomes)), ""]))


def cause(message):
    """A refusal without the names that are particular to its case."""
    text = " ".join(message.split()).replace("the model uses operators that are not supported: ", "no ")
    return re.sub(r":? ?(nodes? )?'[^']*'(, '[^']*')*( and \d+ more)?|[.] .*", "", text).strip()[:120]


def report(outcomes, listed=False):
    causes = collections.defaultdict(list)
    for name, (kind, detail) in sorted(outcomes.items()):
        if kind == "refused":
            causes[cause(detail)].append(name)
        elif kind in ("wrong", "crashed"):
            print(f"{kind.upper()} {name}: {detail if 'Traceback' in detail else detail[:300]}")
    for why, names in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"{len(names):5} refused: {why}  [{' '.join(names) if listed else names[0]}]")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--op", nargs="+", default=[], help="only cases that use one of these operators")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--peer", action="store_true", help="run ONNX Runtime too")
    parser.add_argument("--list", action="store_true", help="name every refused case")
    parser.add_argument("--trace", action="store_true", help="show where each crash happened")
    parser.add_argument("--update", action="store_true", help=f"record the refusals in {REFUSED.name}")
    options = parser.parse_args()
    if options.update and options.target != "cpu":
        parser.error(f"{REFUSED.name} is for the target cpu")
    names = [
        name
        for name, case in all_cases().items()
        if re.search("|".join(options.patterns), name) and (not options.op or operators(case) & {*options.op})
    ]
    ours = functools.partial(run_tilewright, target=options.target)
    results = {"Tilewright": run_cases(names, ours, options.jobs, options.trace)}
    report(results["Tilewright"], options.list)
    if options.update:
        update_refusals(results["Tilewright"])
    if options.peer:
        results["ONNX Runtime"] = run_cases(names, run_onnxruntime, options.jobs)
    for who, outcomes in results.items():
        counts = collections.Counter(outcome.kind for outcome in outcomes.values())
        print(f"{who}, of {len(names)}:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))


if __name__ == "__main__":
    main()
