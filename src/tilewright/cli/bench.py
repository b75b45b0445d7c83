"""`tilewright bench`: race a model against other runtimes, and print the outcome."""

from __future__ import annotations

import argparse
import math
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.printing import print_json, print_note
from tilewright.errors import Error, InputError, install_command, plural

if TYPE_CHECKING:
    from tilewright.bench.job import Outcome
    from tilewright.target import Device


def add_bench(commands: flags.Subcommands) -> None:
    parser = commands.add(
        "bench",
        "race a model against ONNX Runtime and OpenVINO, and compare the answers",
        "model.onnx --tuning-records model.jsonl --threads 4",
        _bench,
    )
    flags.model_flags(parser, "an ONNX file")
    flags.inputs_flag(parser)
    parser.add_argument("--rounds", type=flags.count, default=24, metavar="N", help="at most (default: 24)")
    flags.time_flag(parser, "after which no round starts (default: 25)", 25.0)
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="X",
        help="the difference allowed, as a share of an output's largest value (default: 2e-4 for float32)",
    )
    flags.json_flag(parser)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up, such as 1e-3")


def _bench(args: argparse.Namespace) -> None:
    from tilewright.bench.job import bench
    from tilewright.cli.arrays import given_inputs
    from tilewright.runtime.twfile import is_tw_file

    if is_tw_file(args.model):
        raise InputError(
            f"{args.model!r} is already compiled, and the peers cannot read it. Give the ONNX file."
        )
    device, given = flags.device_of(args), given_inputs(args)
    outcome = bench(
        args.model,
        device,
        flags.options_of(args),
        given,
        threads=args.threads,
        rounds=args.rounds,
        seconds=args.time,
        tolerance=args.tolerance,
        say=print_note,
    )
    known = {*given, *(args.input_values or ())}
    if args.json:
        print_json(_as_json(outcome, device, known))
    else:
        print(*_lines(outcome, device, known, tuned=bool(args.tuning_records)), sep="\n")
    if outcome.judgement.verdict == "differ":
        raise Error(
            f"the{outcome.judgement.reason.removeprefix('The')} Made-up inputs can cause that: give real "
            "ones with --inputs, or set --tolerance."
        )


def _lines(outcome: Outcome, device: Device, given: Container[str], tuned: bool) -> Iterator[str]:
    from tilewright.bench.job import OURS
    from tilewright.bench.peers import TITLES, installed

    for name, x in outcome.inputs.items():
        yield f"Input {name!r}: {x.dtype}{list(x.shape)}" + ("" if name in given else ", made up")
    threads = plural(outcome.threads, "thread")
    where = f"with {threads} each" if device.kind == "cpu" else f"and the peers on {threads} of the CPU"
    rounds = len(outcome.times[OURS]["rounds_ms"])
    yield f"On {device.device} {where}, by the median of {rounds} paired rounds:"
    yield f"  {'':26}{'ms':>10}{'its time / ours':>17}{'difference':>12}"
    ours = f"Tilewright {outcome.versions[OURS]}" + ("" if tuned else ", untuned")
    yield f"  {ours:26}{outcome.times[OURS]['median_ms']:10.3f}"
    for name, speedup in outcome.speedups.items():
        title, milliseconds = f"{TITLES[name]} {outcome.versions[name]}", outcome.times[name]["median_ms"]
        yield f"  {title:26}{milliseconds:10.3f}{speedup:17.2f}{outcome.errors[name]:12.1e}"
    first, *_ = outcome.speedups
    yield f"Noise: {TITLES[first]} raced against itself gives {outcome.noise:.2f}, where 1.00 is true."
    for name, reason in outcome.failures.items():
        yield f"{TITLES[name]} could not run the model: {reason!r}"
    for name in [name for name in TITLES if name not in installed()]:
        yield f"{TITLES[name]} is not installed: {install_command('peers')} adds it."
    if not outcome.is_steady:
        yield "Distrust these times: the machine was busy, or some threads never went to sleep."
    if outcome.judgement.verdict != "differ":
        yield outcome.judgement.reason
    if outcome.judgement.verdict == "cannot tell" and any(name not in given for name in outcome.inputs):
        yield "Real inputs may settle it: give them with --inputs."


def _as_json(outcome: Outcome, device: Device, given: Container[str]) -> dict[str, object]:
    from tilewright.bench.job import OURS

    def timed(name: str) -> dict[str, object]:
        times = {key: outcome.times[name][key] for key in ("median_ms", "min_ms", "rounds_ms")}
        return {"version": outcome.versions[name], **times}

    return {
        "device": device.device,
        "threads": outcome.threads,
        "inputs": {
            name: {"dtype": x.dtype.name, "shape": x.shape, "made_up": name not in given}
            for name, x in outcome.inputs.items()
        },
        "tilewright": timed(OURS),
        "peers": {
            name: {**timed(name), "speedup": outcome.speedups[name], "difference": error}
            for name, error in outcome.errors.items()
        },
        "failures": outcome.failures,
        "noise": outcome.noise,
        "steady": outcome.is_steady,
        "tolerance": outcome.tolerance,
        "agrees": {"agree": True, "differ": False}.get(outcome.judgement.verdict),
        "verdict": outcome.judgement.reason,
    }
