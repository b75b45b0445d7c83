"""The learned cost model: it predicts how the analytic estimate errs, from the trials so far.

It is Gaussian process regression on log(time / estimate). Candidates with similar choices are taken to err
alike: strongly within one task, and less so between tasks, according to how similar their sizes are.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ir.choose import Choices
from tilewright.ir.expr import itemsize
from tilewright.ir.index import Size, resolve
from tilewright.ir.stage import Stage, contraction_operands
from tilewright.select.records import Record
from tilewright.select.task import Task

Floats: TypeAlias = NDArray[np.float64]
Features: TypeAlias = Mapping[str, float]

# Standard deviations of a log time: between two timings, and in an algorithm's estimates as a whole.
_NOISE, _ALGORITHM_ERROR = 0.025, 0.15
_TRUST = 4  # the trials that the assumed spread counts for
_OWN, _BORROWED, _BORROWED_EACH = 96, 96, 16  # the most trials to learn from, which bounds a forecast's cost
_SHARED = 0.8  # the correlation between the errors of two tasks of the same sizes
_REACH = 40.0  # the distance between two tasks' traits at which that falls by a factor of e
_WIDEST = 0.7  # of another task's log error: how bad a bad candidate is matters little


def flops_of(task: Task) -> int:
    """Two for each step of a contraction, and one for each step of any other stage."""
    return sum(_steps(task, stage) * (2 if contraction_operands(stage) else 1) for stage in task.work[0])


def main_stage(task: Task) -> Stage:
    return max(task.work[0], key=lambda stage: _steps(task, stage))


def traits_of(task: Task) -> Features:
    """Logs of the sizes that make two kernels alike. They are stored, so a name keeps its meaning."""
    main = main_stage(task)
    kept, summed = ([_count(task, axis.size) for axis in axes] for axes in (main.axes, main.reduce_axes))
    operands = [_count(task, *read.array.shape) * itemsize(read.dtype) for read in main.loads[:2]]
    sizes = {
        "flops": flops_of(task),
        "results": math.prod(kept),
        "second_axis": math.prod(kept[1:2]),
        "last_axis": math.prod(kept[-1:]),
        "terms": math.prod(summed),
        "window": math.prod(summed[1:]),
        "item_bytes": max((itemsize(read.dtype) for read in main.loads[:2]), default=1),
        **dict(zip(("left_bytes", "right_bytes"), operands)),
    }
    return {name: round(math.log(max(n, 1)), 3) for name, n in sizes.items()}


def _count(task: Task, *sizes: Size) -> int:
    return math.prod(resolve(n, task.work[1]) for n in sizes)


def _steps(task: Task, stage: Stage) -> int:
    return _count(task, *(axis.size for axis in (*stage.axes, *stage.reduce_axes)))


class Observation(NamedTuple):
    choices: Choices
    behind: float  # the log of its estimate over that of its task's default
    log_seconds: float | None = None


class Forecast:
    """The log times of a task's `points`, given those that are timed and the timed points of `others`.

    BLAS is not used, since its threads would spin on through the next measurement.
    """

    def __init__(
        self,
        points: Sequence[Observation],
        others: Sequence[Sequence[Observation]],
        traits: Floats,
        spread: float,
    ) -> None:
        """`traits` has a row for this task and then for each other. `spread` is the error to expect."""
        tasks = [points, *others]
        rows = [point for own in tasks for point in own]
        self._spread, self._behind = spread, np.array([point.behind for point in points])
        self._task = np.repeat(np.arange(len(tasks)), [len(own) for own in tasks])
        distances = np.abs(traits[:, None] - traits).sum(2)
        self._task_likeness = _SHARED * np.exp(-distances / _REACH) + (1 - _SHARED) * np.eye(len(tasks))
        self._options, self._option_likeness = _encoded([point.choices for point in rows])
        # Of each row's error. The 1 is for a factor that is common to a task, which changes no ranking.
        self._mean = np.zeros(len(rows))
        self._variance = np.full(len(rows), 1 + spread**2 + _ALGORITHM_ERROR**2)
        self._factors: list[Floats] = []

        errors = np.concatenate([_errors(own) for own in tasks])
        for n in range(len(points), len(rows)):
            self._observe(n, np.clip(errors[n], -_WIDEST, _WIDEST))
        timed = [n for n, point in enumerate(points) if point.log_seconds is not None]
        timed = sorted(timed, key=lambda n: self._behind[n] + errors[n])[:_OWN]
        surprises = [self._observe(n, errors[n]) for n in timed]
        # Where trials differ less than was assumed there is less to gain, and the other way round.
        self._scale = (_TRUST + sum(x * x for x in surprises)) / (_TRUST + len(timed) - 1)
        self._best = (self._behind[timed] + self._mean[timed]).min()

    def expected_gains(self) -> Floats:
        """For each point, the share of the best time that a trial of it is expected to save."""
        own = slice(len(self._behind))
        deviation = np.sqrt((self._scale * self._variance[own]).clip(1e-9))
        z = (self._best - self._behind - self._mean[own]) / deviation
        below = 1 / (1 + np.exp(-1.702 * z.clip(-30, 30)))  # within 0.01 of the normal distribution
        return np.asarray(deviation * (z * below + np.exp(-z * z / 2) / math.sqrt(math.tau)))

    def assume_tried(self, n: int) -> None:
        """Take a point's predicted time as known, so that the rest of a batch is not its near copies."""
        self._observe(n, self._mean[n])

    def _observe(self, n: int, error: float) -> float:
        """One step of a Cholesky factorisation. Gives how far off the mean was, in standard deviations."""
        alike = self._spread**2 * self._option_likeness[self._options, self._options[n]].prod(1)
        alike[self._options[:, 0] == self._options[n, 0]] += _ALGORITHM_ERROR**2
        covariance = alike * self._task_likeness[self._task, self._task[n]]
        covariance[self._task == self._task[n]] += 1
        for earlier in self._factors:
            covariance -= earlier[n] * earlier
        deviation = math.sqrt(covariance[n] + _NOISE**2)
        factor, surprise = covariance / deviation, float(error - self._mean[n]) / deviation
        self._factors.append(factor)
        self._mean += surprise * factor
        self._variance -= factor**2
        return surprise


def _errors(points: Sequence[Observation]) -> Floats:
    """Of one task's estimates, from their median. A point that is not timed has NaN."""
    errors = np.array([point.log_seconds for point in points], float) - [point.behind for point in points]
    return np.asarray(errors - np.nanmedian(errors))


def _encoded(points: Sequence[Choices]) -> tuple[NDArray[np.intp], Floats]:
    """A code for each point's algorithm and each of its other options, and how alike two options are."""
    names = dict.fromkeys(["algorithm", *(name for choices in points for name in choices)])
    codes: dict[object, int] = {}
    options = np.array([[codes.setdefault(x.get(name), len(codes)) for name in names] for x in points])
    # Different options are still somewhat alike, and numbers the more so the nearer they are.
    logs = np.array([math.log(x) if isinstance(x, int) and x > 0 else math.nan for x in codes])
    likeness = 0.55 + 0.3 * np.nan_to_num(np.exp(-np.abs(logs[:, None] - logs)))
    np.fill_diagonal(likeness, 1)
    return options, likeness


class CostModel:
    """The trials of all kernels on one device, at any number of threads. Each task learns from the rest."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._trials: dict[tuple[str, tuple[int, ...], int], list[Record]] = {}
        self.size = 0
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if record.kind == "trial" and record.seconds and "behind" in record.features:
            self._trials.setdefault((record.task, record.sizes, record.threads), []).append(record)
            self.size += 1

    def forecast(
        self, task: Task, traits: Features, points: Sequence[Observation], spread: float
    ) -> Forecast:
        """It borrows trials, both quick and slow, from the most similar tasks that have the same choices."""
        names = {name for point in points for name in point.choices}
        similar = [
            ([trials[0].features.get(name, 0) for name in traits], trials)
            for key, trials in self._trials.items()
            if key != (task.key, task.measured_at, task.target.threads)
            and len(trials) > 1
            and names.issuperset(trials[0].choices)
        ]
        similar.sort(key=lambda found: sum(abs(a - b) for a, b in zip(found[0], traits.values())))
        rows, others = [list(traits.values())], list[list[Observation]]()
        for row, trials in similar:
            if sum(map(len, others)) < _BORROWED:
                timed = [
                    Observation(x.choices, x.features["behind"], math.log(x.seconds or 1)) for x in trials
                ]
                timed.sort(key=lambda point: point.log_seconds or 0)
                others.append(timed[:: math.ceil(len(timed) / _BORROWED_EACH)])
                rows.append(row)
        return Forecast(points, others, np.array(rows), spread)
