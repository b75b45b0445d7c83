"""Tuning to a tolerance: the fastest mixture of arithmetics whose outputs stay close to float32's.

The model is built once in each arithmetic and profiled, which gives what each layer would save. A probe, in
which an input switches each layer's arithmetic, gives what each would cost: the variance that it adds to the
outputs. Variances add up, so the ratio of the two orders all the mixtures worth having, and a bisection finds
the last that is close enough. That one is then built, and checked on samples that were held out.
"""

import heapq
import itertools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.activity import announce
from tilewright.compiler import Compilation, run_passes
from tilewright.errors import InputError, UnsupportedError, plural
from tilewright.frontend import Frontend
from tilewright.graph.graph import Graph, Value
from tilewright.graph.layers import ARITHMETICS, Layer, Mixture, Precision, Probe
from tilewright.options import Options
from tilewright.runtime import Model
from tilewright.runtime.containers import tensors_in
from tilewright.runtime.model import Feeds, LocalEngine, RunCounter, profile_once
from tilewright.select.mixtures import mixture_record, weights_key
from tilewright.select.records import Path
from tilewright.target import Device
from tilewright.tuning.record_files import append_records, records_to_extend

Arithmetics: TypeAlias = Mapping[str, str]  # by each layer's key
_Answer: TypeAlias = list[NDArray[Any]]

_SWITCHES = "arithmetic of each layer"
_FITTED, _CONFIRMED = 1 / 3, 0.8  # of the tolerance: the rest is for inputs that no sample is like
_DEVIATIONS = 3
_NEGLIGIBLE = 0.1  # of the tolerance: layers whose error together is less need not be told apart
_LEAST_SAVING = 0.05  # of a layer's time, since less may be noise
_FEW_OPERATIONS = 8  # for each byte of weights, in a layer that narrow weights may help
_PROFILE_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 3.0, 3, 25


@dataclass(frozen=True)
class Outcome:
    arithmetics: Arithmetics
    fitted: float  # the largest error on the samples that it was fitted to
    confirmed: float  # and on the others
    counts: tuple[int, int]  # of those two kinds of sample
    seconds: float
    speedup: float  # over float32

    def __str__(self) -> str:
        counts = Counter(self.arithmetics.values())
        layers = ", ".join(f"{counts[name]} in {name}" for name in ARITHMETICS if counts[name])
        if set(counts) <= {"float32"}:
            return "No other arithmetic is both faster and within the tolerance, so it stays in float32."
        fitted, held_out = (plural(n, "sample") for n in self.counts)
        return (
            f"Layers: {layers}. That is {self.speedup:.2f} times as fast as float32. The error is "
            f"{self.fitted:.1e} on {fitted} that it was fitted to, "
            f"and {self.confirmed:.1e} on {held_out} held out."
        )


@dataclass(frozen=True)
class _Build:
    engine: LocalEngine
    layers: Mapping[Value, Layer]
    owners: Sequence[str]  # of each kernel: the layer that it is, or else the next

    def answer(self, feeds: Feeds) -> _Answer:
        self.engine.runs = RunCounter()  # so that random numbers repeat
        return [x for result in self.engine.run(feeds).values() for x in tensors_in(result)]


def tune_arithmetic(
    model: Frontend, device: Device, options: Options, samples: object, path: Path, deadline: float
) -> Outcome:
    """Find the mixture for the options' tolerance, and append its record."""
    assert options.tolerance
    feeds, tolerance = _checked_samples(samples), float(options.tolerance)
    weights = weights_key(model, device, options.input_values)
    records_to_extend(path)  # which refuses another kind of file
    graph = partial(model.to_graph, options.input_shapes, options.input_values)
    tuner = ArithmeticTuner(graph, device, options, feeds, tolerance)
    append_records(path, [])  # so that a wrong path loses no work
    found = tuner.tune(deadline)
    error = max(found.fitted, found.confirmed)
    append_records(
        path, [mixture_record(weights, device, found.arithmetics, tolerance, error, found.seconds)]
    )
    return found


def _checked_samples(samples: object) -> list[Feeds]:
    found = list(samples) if isinstance(samples, Sequence | Iterator) else []
    if len(found) < 2 or not all(isinstance(feeds, Mapping) for feeds in found):
        raise InputError(
            "a tolerance needs samples: a list of at least two real inputs, each with its arrays by name. "
            "Some are held out to confirm the result, so eight or more are better."
        )
    return found


class ArithmeticTuner:
    def __init__(
        self,
        graph: Callable[[], Graph],
        device: Device,
        options: Options,
        samples: Sequence[Feeds],
        tolerance: float,
    ) -> None:
        self._graph, self._device, self._options, self._tolerance = graph, device, options, tolerance
        self._exact = self._build(Mixture({}), "float32")
        self._expected, samples = self._telling(samples)
        self._held_out = samples[1::3]
        self._fitted = [feeds for number, feeds in enumerate(samples) if number % 3 != 1]
        by_size = sorted(self._fitted, key=lambda feeds: sum(x.size for x in self._expected[id(feeds)]))
        self._typical = by_size[len(by_size) // 2]
        self._plain = dict.fromkeys((layer.key for layer in self._exact.layers.values()), "float32")

    def tune(self, deadline: float) -> Outcome:
        """Whatever the deadline, it makes a few builds and runs. More time tells more layers apart."""
        uniform, savings = self._savings()
        finalists = [(self._plain, self._exact), *uniform]
        if savings:
            start = time.monotonic()
            chosen = self._search(savings, deadline - 3 * (start - self._last_start))
            if all(chosen != arithmetics for arithmetics, _ in finalists):
                finalists.append((chosen, self._build(Mixture(chosen), "the mixture")))
        return self._fastest(finalists)

    def _telling(self, samples: Sequence[Feeds]) -> tuple[dict[int, _Answer], list[Feeds]]:
        """Those that could show an error, with their answers by identity. A repeat could confirm nothing."""
        answers, kept = dict[int, _Answer](), dict[int, Feeds]()
        for number, feeds in enumerate(samples, 1):
            try:
                answer = answers[id(feeds)] = self._exact.answer(feeds)
            except InputError as error:
                raise InputError(f"sample {number} of {len(samples)}: {error}") from None
            if any((np.isfinite(x) & (x != 0)).any() for x in answer):
                kept.setdefault(hash(tuple(x.tobytes() for x in answer)), feeds)
        if len(kept) < 2:
            raise InputError(
                "the samples' outputs are all alike, zero or not finite, so they cannot show an error. "
                "Give real inputs."
            )
        return answers, list(kept.values())

    def _build(self, precision: Precision, title: str) -> _Build:
        self._last_start, graph = time.monotonic(), self._graph()
        if graph.state:
            raise UnsupportedError(
                "a language model with a cache takes no tolerance. Use a quantised file of it."
            )
        announce("building", f" {title}")
        if isinstance(precision, Probe):
            graph.inputs.insert(0, precision.switches)
        partition = run_passes(graph, self._device, self._options, precision)
        compilation = Compilation(partition, self._device, replace(self._options, records=None))
        owners = [""]
        for group in reversed(partition.groups):
            own = (
                partition.layers[node.output].key for node in group.nodes if node.output in partition.layers
            )
            owners.append(next(own, owners[-1]))
        program = compilation.build()
        return _Build(program.engine(self._device.threads), partition.layers, owners[:0:-1])

    def _savings(self) -> tuple[list[tuple[Arithmetics, _Build]], dict[str, dict[str, float]]]:
        """A build in each arithmetic, and the seconds that each layer saves in those that are quicker."""
        kernels = profile_once(Model(self._exact.engine), self._typical)
        waiting = {
            self._exact.owners[x.number]
            for x in kernels
            if 0 < x.operations <= _FEW_OPERATIONS * x.weight_bytes
        }
        multiplied = {layer.key for layer in self._exact.layers.values() if layer.multiplies_bfloat16}
        builds = {"float32": (self._plain, self._exact)}
        for name in ARITHMETICS[1:]:
            keys = {layer.key for layer in self._exact.layers.values() if name in layer.offered}
            if name not in ("int16", "int8"):  # which by themselves only save reading the weights
                keys &= (waiting | multiplied) if name == "bfloat16" else waiting
            if keys:
                arithmetics = self._plain | dict.fromkeys(keys, name)
                builds[name] = arithmetics, self._build(Mixture(arithmetics), f"it in {name}")
        seconds: dict[tuple[str, str], list[float]] = {}
        for _ in _rounds():
            for name, (_, build) in builds.items():
                totals: dict[str, float] = {}
                for kernel in profile_once(Model(build.engine), self._typical):
                    key = build.owners[kernel.number]
                    totals[key] = totals.get(key, 0) + kernel.seconds
                for key, total in totals.items():
                    seconds.setdefault((key, name), []).append(total)
        savings: dict[str, dict[str, float]] = {}
        for (key, name), times in seconds.items():
            if (
                name != "float32"
                and builds[name][0].get(key) == name
                and (before := seconds.get((key, "float32")))
            ):
                saving = statistics.median(a - b for a, b in zip(before, times))
                if saving > _LEAST_SAVING * min(before):
                    savings.setdefault(key, {})[name] = saving
        return [pair for name, pair in builds.items() if name == "int16"], savings

    def _search(self, savings: Mapping[str, Mapping[str, float]], deadline: float) -> Arithmetics:
        switches = Value(_SWITCHES, (len(savings),), "int64")
        probe = self._build(Probe({key: tuple(own) for key, own in savings.items()}, switches), "a probe")

        known: dict[object, tuple[float, float]] = {}

        def errors(arithmetics: Arithmetics, feeds: Feeds) -> tuple[float, float]:
            picks = np.array([ARITHMETICS.index(arithmetics.get(key, "float32")) for key in savings])
            if (run := (id(feeds), picks.tobytes())) not in known:
                known[run] = _errors(probe.answer({**feeds, _SWITCHES: picks}), self._expected[id(feeds)])
            return known[run]

        announce("measuring each layer's error")
        start = time.monotonic()
        errors({}, self._typical)
        bisecting = (time.monotonic() - start) * (len(self._fitted) + 1) * math.log2(2 * len(savings) + 2)
        variances = _variances(
            savings, lambda x: errors(x, self._typical), self._tolerance, deadline - bisecting
        )
        ladder = _ladder(savings, variances)

        def last_within(share: float, samples: Sequence[Feeds], high: int) -> int:
            low, step = 0, high  # the last is tried first
            while low < high:
                if self._holds((errors(ladder[step], feeds)[0] for feeds in samples), share):
                    low = step
                else:
                    high = step - 1
                step = (low + high + 1) // 2
            return low

        step = last_within(_FITTED, self._fitted, len(ladder) - 1)
        # The held-out samples can only take it back.
        return self._plain | ladder[last_within(_CONFIRMED, [*self._held_out, *self._fitted], step)]

    def _holds(self, errors: Iterable[float], share: float) -> bool:
        """They may differ much between samples, so the tail of a log-normal fit must be within too."""
        logs = []
        for error in errors:
            if error > share * self._tolerance:
                return False
            logs.append(math.log(max(error, _NEGLIGIBLE**2 * self._tolerance)))
        spread = statistics.stdev(logs) if len(logs) > 2 else 0
        return statistics.mean(logs) + _DEVIATIONS * spread <= math.log(self._tolerance)

    def _fastest(self, finalists: Sequence[tuple[Arithmetics, _Build]]) -> Outcome:
        """Of those that hold on all the samples as they are really built. The first is float32."""
        announce("confirming")
        passed = []
        for arithmetics, build in finalists:
            fitted, confirmed = (
                [_errors(build.answer(x), self._expected[id(x)])[0] for x in samples]
                if build is not self._exact
                else [0.0]
                for samples in (self._fitted, self._held_out)
            )
            if self._holds([*fitted, *confirmed], _CONFIRMED):
                passed.append((arithmetics, build, max(fitted), max(confirmed)))
        rounds = [[min(x[1].engine.time(self._typical, 2)) for x in passed] for _ in _rounds()]
        speedups = [statistics.median(row[0] / row[k] for row in rounds) for k in range(len(passed))]
        best = speedups.index(max(speedups)) if max(speedups) > 1 + _LEAST_SAVING / 2 else 0
        arithmetics, _, *errors = passed[best]
        counts, seconds = (len(self._fitted), len(self._held_out)), min(row[best] for row in rounds)
        return Outcome(arithmetics, errors[0], errors[1], counts, seconds, speedups[best])


def _rounds() -> Iterator[int]:
    end = time.monotonic() + _PROFILE_SECONDS
    return itertools.takewhile(lambda n: n < _FEWEST_ROUNDS or time.monotonic() < end, range(_MOST_ROUNDS))


def _errors(answer: _Answer, expected: _Answer) -> tuple[float, float]:
    """The largest difference and the mean square, in the worst output, relative to its largest value."""
    if [x.shape for x in answer] != [x.shape for x in expected]:
        return math.inf, 1.0
    largest = variance = 0.0
    for ours, theirs in zip(answer, expected):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        is_finite = np.isfinite(theirs)
        if not np.array_equal(ours[~is_finite], theirs[~is_finite], equal_nan=True):
            return math.inf, 1.0
        if (differences := np.abs(ours[is_finite] - theirs[is_finite])).any():
            scale = np.abs(theirs[is_finite]).max()
            if not (scale and np.isfinite(differences).all()):
                return math.inf, 1.0
            differences /= scale
            largest, variance = max(largest, differences.max()), max(variance, np.mean(differences**2))
    return float(largest), float(variance)


def _variances(
    savings: Mapping[str, Mapping[str, float]],
    errors: Callable[[Arithmetics], tuple[float, float]],
    tolerance: float,
    deadline: float,
) -> dict[tuple[str, str], float]:
    """Of each layer in each arithmetic. Layers are measured in groups, and the worst group is halved."""
    found: dict[tuple[str, str], float] = {}
    groups: list[tuple[float, str, list[str]]] = []

    def measure(name: str, keys: list[str]) -> None:
        largest, variance = errors(dict.fromkeys(keys, name))
        found.update({(key, name): variance / len(keys) for key in keys})
        if len(keys) > 1 and largest > _NEGLIGIBLE * tolerance:
            heapq.heappush(groups, (-variance * len(keys), name, keys))

    for name in ARITHMETICS:
        if keys := [key for key, own in savings.items() if name in own]:
            measure(name, keys)
    while groups and time.monotonic() < deadline:
        _, name, keys = heapq.heappop(groups)
        measure(name, keys[: len(keys) // 2])
        measure(name, keys[len(keys) // 2 :])
    return found


def _ladder(
    savings: Mapping[str, Mapping[str, float]], variances: Mapping[tuple[str, str], float]
) -> list[dict[str, str]]:
    """Mixtures from float32 on. Each changes the one layer that adds the least variance for what it saves."""
    ladder: list[dict[str, str]] = [{}]
    while True:
        moves = []
        for key, own in savings.items():
            now = ladder[-1].get(key, "float32")
            for name, saving in own.items():
                if (gain := saving - own.get(now, 0)) > 0:
                    moves.append(((variances[key, name] - variances.get((key, now), 0)) / gain, key, name))
        if not moves:
            return ladder
        _, key, name = min(moves)
        ladder.append(ladder[-1] | {key: name})
