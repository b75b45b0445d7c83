"""The whole race: load the peers, compile, compare the answers, and time everyone."""

import sys
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilewright import driver
from tilewright.bench.agreement import Judgement, Outputs, Standard, decoded, error, judge, standard_for
from tilewright.bench.peers import PEERS, TITLES, Feeds, Path, Run, installed, reduced_modes
from tilewright.bench.rounds import Times, paired, race
from tilewright.errors import InputError, UnsupportedError, install_command
from tilewright.frontend import Frontend, fed_shapes
from tilewright.frontend.hub import local_path
from tilewright.frontend.onnx import open_onnx
from tilewright.frontend.samples import sample_inputs
from tilewright.options import Options
from tilewright.runtime import Model, default_threads, engine_of
from tilewright.runtime.containers import tensors_in
from tilewright.runtime.model import LocalEngine
from tilewright.target import Device

OURS, AGAIN = "tilewright", "again"


class ReducedMode(NamedTuple):
    peer: str
    arithmetic: str
    error: float  # against the first peer's answer in the model's own arithmetic


@dataclass(frozen=True)
class Outcome:
    inputs: dict[str, NDArray[Any]]
    threads: int
    versions: dict[str, str]
    times: dict[str, Times]  # of the peers, of ours, and of the first peer again
    speedups: dict[str, float]  # each peer's time over ours
    noise: float  # the first peer's time over its own
    errors: dict[str, float]  # of our answers against each peer's
    peer_errors: dict[str, float]  # of each peer's against the first one's
    arithmetic: str  # ours
    reduced: dict[str, ReducedMode]  # by their keys in `times` and `speedups`
    tolerance: float
    judgement: Judgement
    failures: dict[str, str]  # why a peer that is installed could not take part

    @property
    def is_steady(self) -> bool:
        return all(times["clean_rounds"] and times["settled"] for times in self.times.values())


def bench(
    path: str,
    device: Device,
    options: Options,
    given: Mapping[str, NDArray[Any]],
    *,
    threads: int | None,
    rounds: int,
    seconds: float,
    tolerance: float | None,
    say: Callable[[str], object],
    compiled: Model | None = None,
) -> Outcome:
    """Shapes stay dynamic for everyone, unless some are given: then the peers have all of theirs fixed.

    A model that is already `compiled` runs as it is, and the peers get the shapes that it has fixed.
    """
    if not (names := installed()):
        raise UnsupportedError(
            "there is nothing to race: neither ONNX Runtime nor OpenVINO is installed. "
            f"Install both with {install_command('peers')}, or time Tilewright alone with "
            "`tilewright run MODEL --print-time`."
        )
    threads = (compiled or device).threads if device.kind == "cpu" else threads or default_threads()
    opened = open_onnx(path)  # the peers read nothing but ONNX
    if compiled:
        _check_same_ports(compiled, opened, path, given)
        shapes: dict[str, Any] = {x.name: x.shape for x in compiled.inputs if not x.symbolic_dims}
        feeds = sample_inputs(opened, given, {**shapes, **(options.input_shapes or {})})
        shapes = shapes if len(shapes) == len(compiled.inputs) else {}
    else:
        feeds = sample_inputs(opened, given, options.input_shapes, options.input_values)
        shapes = {**fed_shapes(opened.ports()[0], given), **(options.input_shapes or {})}
        say("Compiling...")
    model = compiled or driver.compile(opened, target=device, **{**vars(options), "input_shapes": shapes})
    own = {spec.name: feeds[spec.name] for spec in model.inputs}
    by_name = model.run(own)
    ours = [x for port in opened.ports()[1] for x in tensors_in(by_name[port.name])]

    file = local_path(path)
    runs, answers, failures = dict[str, Run](), {}, {}
    for name in names:
        say(f"Loading {TITLES[name]}...")
        try:
            run = PEERS[name](file, feeds, threads, bool(shapes))
            answers[name], runs[name] = decoded(run(), ours), run
        except Exception as failure:  # the peers' errors have no common base
            failures[name] = " ".join(str(failure).split()) or type(failure).__name__
    if not runs:
        reasons = "".join(f"\n  {TITLES[name]}: {reason}" for name, reason in failures.items())
        raise InputError(
            f"no peer could run the model on these inputs. Give real ones with --inputs.{reasons}"
        )

    first, *_ = runs
    engine = engine_of(model)
    program = engine.program if isinstance(engine, LocalEngine) else None  # or it is compiled at first use
    asked = "mixed" if options.tolerance else options.precision
    precision = program.precision if program and program.kind == "cpu" else asked
    standard = standard_for(opened.proto, precision, tolerance, ours)
    judgement = compare(ours, runs, answers, standard, file, feeds, threads)
    reduced, others = dict[str, ReducedMode](), dict[str, Run]()
    for name in runs if precision != "float32" else ():
        for arithmetic, load in reduced_modes(name).items():
            say(f"Loading {TITLES[name]} in {arithmetic}...")
            with suppress(Exception):  # a mode that does not suit the model is no peer's failure
                run, key = load(file, feeds, threads, bool(shapes)), f"{name} in {arithmetic}"
                difference = error(decoded(run(), ours), answers[first], standard)
                others[key], reduced[key] = run, ReducedMode(name, arithmetic, difference)
    say(f"Racing, for at most {rounds} rounds or about {seconds:g} s...")
    again = PEERS[first](file, feeds, threads, bool(shapes))
    times = race({**runs, **others, OURS: lambda: model.run(own), AGAIN: again}, rounds, budget=seconds)
    return Outcome(
        inputs=feeds,
        threads=threads,
        versions={name: _version(name) for name in (OURS, *runs)},
        times=times,
        speedups={name: paired(times[name], times[OURS]) for name in (*runs, *others)},
        noise=paired(times[first], times[AGAIN]),
        errors={name: error(ours, answer, standard) for name, answer in answers.items()},
        peer_errors={name: error(answer, answers[first], standard) for name, answer in answers.items()},
        arithmetic=precision,
        reduced=reduced,
        tolerance=standard.tolerance,
        judgement=judgement,
        failures=failures,
    )


def _check_same_ports(compiled: Model, opened: Frontend, path: str, given: Container[str]) -> None:
    ours, theirs = [[x.name for x in side] for side in (compiled.inputs, compiled.outputs)], opened.ports()
    inputs, outputs = ([x.name for x in side] for side in theirs)
    if not set(ours[0]) <= set(inputs) or ours[1] != outputs:
        raise InputError(
            f"the compiled model takes {ours[0]} and gives {ours[1]}, but {path!r} takes {inputs} and gives "
            f"{outputs}. Give --onnx the file that it was compiled from, or race that file itself."
        )
    if built_in := [name for name in inputs if name not in ours[0] and name not in given]:
        raise InputError(f"the values of {built_in} are compiled in. Give the peers the same with --inputs.")


def compare(
    ours: Outputs,
    runs: Mapping[str, Run],
    answers: Mapping[str, Outputs],
    standard: Standard,
    file: Path,
    feeds: Feeds,
    threads: int,
) -> Judgement:
    """Where the peers' `answers` are not ours, more are sought, to see how far right ones can differ."""
    titled = {TITLES[name]: answer for name, answer in answers.items()}
    if (judgement := judge(ours, titled, standard)).verdict == "agree" or standard.is_given:
        return judgement
    first, *_ = answers
    if error(again := decoded(runs[first](), ours), answers[first], standard) > standard.tolerance:
        titled[f"a second run of {TITLES[first]}"] = again  # the model is random
    if "onnxruntime" in answers:
        with suppress(Exception):  # some operators have a kernel only once they are fused
            plain = PEERS["onnxruntime"](file, feeds, threads, False, False)
            titled["unoptimised ONNX Runtime"] = decoded(plain(), ours)
    return judge(ours, titled, standard)


def _version(name: str) -> str:
    return str(sys.modules[name].__version__).partition("-")[0]
