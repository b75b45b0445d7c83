"""The flags of the verbs that show how well a model does."""

import argparse
import math

from tilewright.cli.flags import Verb, count, inputs_flag, json_flag, model_flags, seconds


def add_evidence_verbs(verb: Verb) -> None:
    report = verb(
        "report",
        "write a page about a model's time, tuning, fusion, memory and kernels",
        "report model.onnx --tuning-records model.jsonl -o model.html",
    )
    _shared_flags(report)
    report.add_argument(
        "-o", "--output", metavar="FILE", help="the page to write (default: MODEL.html, here)"
    )

    bench = verb(
        "bench",
        "race a model against ONNX Runtime and OpenVINO, and compare the answers",
        "bench model.onnx --tuning-records model.jsonl --threads 4",
    )
    _shared_flags(bench)
    bench.add_argument("--rounds", type=count, default=24, metavar="N", help="at most (default: 24)")
    bench.add_argument(
        "--time",
        type=seconds,
        default=25.0,
        metavar="SECONDS",
        help="after which no round starts (default: 25)",
    )
    bench.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="X",
        help="the difference allowed, as a share of an output's largest value (default: 2e-4 for float32)",
    )
    json_flag(bench)


def _shared_flags(parser: argparse.ArgumentParser) -> None:
    model_flags(parser, "an ONNX file")
    inputs_flag(parser)


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up, such as 1e-3")
