"""`tilewright bench`: race a model against other runtimes, and print the outcome."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Final

from tilewright import __version__
from tilewright.cli import flags
from tilewright.cli.printing import print_json, print_note
from tilewright.errors import Error, InputError, install_command, plural

if TYPE_CHECKING:
    from tilewright.bench.job import Outcome
    from tilewright.options import Options
    from tilewright.runtime import Model
    from tilewright.target import Device

_TIMES: Final = ("median_ms", "min_ms", "rounds_ms")


def add_bench(commands: flags.Subcommands) -> None:
    parser = commands.add(
        "bench",
        "race a model against ONNX Runtime and OpenVINO, and compare the answers",
        "model.onnx --tuning-records model.jsonl --threads 4",
        _bench,
    )
    flags.model_flags(parser, "an ONNX file, or a .tw file", tolerance=False)
    parser.add_argument(
        "--onnx", metavar="FILE", help="what the peers run against a .tw file (default: its name with .onnx)"
    )
    flags.inputs_flag(parser)
    parser.add_argument("--rounds", type=flags.count, default=24, metavar="N", help="at most (default: 24)")
    flags.time_flag(parser, "after which no round starts (default: 25)", 25.0)
    parser.add_argument(
        "--tolerance",
        dest="allowed",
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
    from tilewright.cli.files import is_compiled
    from tilewright.runtime import engine_of, load
    from tilewright.target import parse_target

    path, compiled = args.model, None
    if is_compiled(args):
        path, compiled = (
            args.onnx or str(Path(args.model).with_suffix(".onnx")),
            load(args.model, args.threads),
        )
        device = parse_target(engine_of(compiled).program.kind, args.threads)
        if not (args.onnx or os.path.isfile(path)):
            return _time_alone(compiled, args)
        print_note(f"The peers run {path!r}.")
    elif args.onnx:
        raise InputError("--onnx is for a .tw file, and the peers can read this model itself. Leave it out.")
    else:
        device = flags.device_of(args)
    given = given_inputs(args)
    outcome = bench(
        path,
        device,
        _options(args),
        given,
        threads=args.threads,
        rounds=args.rounds,
        seconds=args.time,
        tolerance=args.allowed,
        say=print_note,
        compiled=compiled,
    )
    known = {*given, *(args.input_values or ())}
    if args.json:
        print_json(_as_json(outcome, device, known))
    else:
        print(*_lines(outcome, device, known, tuned=bool(args.tuning_records or compiled)), sep="\n")
    if outcome.judgement.verdict == "differ":
        raise Error(
            f"the{outcome.judgement.reason.removeprefix('The')} Made-up inputs can cause that: give real "
            "ones with --inputs, or set --tolerance."
        )


def _options(args: argparse.Namespace) -> Options:
    """The tolerance also picks the arithmetic, if the records have any that was tuned to one."""
    from tilewright.select.records import read_records

    options = flags.options_of(args)
    may_pick = args.allowed and args.allowed < 1 and args.tuning_records and args.precision == "float32"
    if may_pick and any(record.tolerance for record in read_records(args.tuning_records)):
        return replace(options, tolerance=args.allowed)
    return options


def _time_alone(model: Model, args: argparse.Namespace) -> None:
    from tilewright.bench.rounds import race
    from tilewright.cli.arrays import add_random_inputs, given_inputs

    feeds = given_inputs(args)
    for spec in add_random_inputs(model.inputs, feeds, args.input_shapes or {}, "random"):
        advice = " Give --inputs or --input-shapes for other sizes." if spec.symbolic_dims else ""
        print_note(f"Input {spec.name!r} is made up, as {list(feeds[spec.name].shape)}.{advice}")
    (times,) = race({"": lambda: model.run(feeds)}, args.rounds, budget=args.time).values()
    print_note("The peers read only ONNX, so there is no race. Name the model's ONNX file with --onnx.")
    if args.json:
        ours = {"version": __version__, **{key: times[key] for key in _TIMES}}
        print_json({"threads": model.threads, "tilewright": ours, "peers": {}})
    else:
        rounds = len(times["rounds_ms"])
        print(f"Tilewright {__version__}: {times['median_ms']:.3f} ms, by the median of {rounds} rounds.")


def _lines(outcome: Outcome, device: Device, given: Container[str], tuned: bool) -> Iterator[str]:
    from tilewright.bench.job import OURS
    from tilewright.bench.peers import TITLES, installed

    for name, x in outcome.inputs.items():
        yield f"Input {name!r}: {x.dtype}{list(x.shape)}" + ("" if name in given else ", made up")
    threads = plural(outcome.threads, "thread")
    where = f"with {threads} each" if device.kind == "cpu" else f"and the peers on {threads} of the CPU"
    rounds = len(outcome.times[OURS]["rounds_ms"])
    yield f"On {device.device} {where}, by the median of {rounds} paired rounds:"
    first, *_ = outcome.errors
    ours = f"Tilewright {outcome.versions[OURS]}" + ("" if tuned else ", untuned")
    # A model may be in half precision or quantised already, and each runtime then takes it as it is.
    own = "as saved" if outcome.arithmetic == "float32" else outcome.arithmetic
    rows = [(OURS, ours, own, outcome.errors[first])]
    for name in outcome.errors:
        title = f"{TITLES[name]} {outcome.versions[name]}"
        rows.append((name, title, "as saved", outcome.peer_errors[name]))
        rows += [(key, title, x.arithmetic, x.error) for key, x in outcome.reduced.items() if x.peer == name]
    yield f"  {'':26}{'arithmetic':>10}{'ms':>10}{'its time / ours':>17}{'error':>9}"
    for key, title, arithmetic, error in rows:
        ratio = f"{outcome.speedups[key]:.2f}" if key in outcome.speedups else ""
        gap = "" if key == first else f"{error:.1e}"
        milliseconds = outcome.times[key]["median_ms"]
        yield f"  {title:26}{arithmetic:>10}{milliseconds:10.3f}{ratio:>17}{gap:>9}".rstrip()
    yield f"An error is the largest difference from {TITLES[first]}'s answer, over its largest value."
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

    def times_of(name: str) -> dict[str, object]:
        return {key: outcome.times[name][key] for key in _TIMES}

    def timed(name: str) -> dict[str, object]:
        return {"version": outcome.versions[name], **times_of(name)}

    return {
        "device": device.device,
        "threads": outcome.threads,
        "inputs": {
            name: {"dtype": x.dtype.name, "shape": x.shape, "made_up": name not in given}
            for name, x in outcome.inputs.items()
        },
        "tilewright": {**timed(OURS), "arithmetic": outcome.arithmetic},
        "reduced": [
            {**mode._asdict(), **times_of(key), "speedup": outcome.speedups[key]}
            for key, mode in outcome.reduced.items()
        ],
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
