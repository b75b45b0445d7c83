"""What other trials teach: how the analytic estimate errs, and which choices suit similar kernels."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.ir.choose import Choices, Chooser
from tilewright.select.records import Record
from tilewright.select.task import Task
from tilewright.spaces import Candidate
from tilewright.tuning.search import Correction, Floats

_FEWEST, _FEWEST_TASKS = 60, 2  # below which a model is not worth the second that importing it takes
_MOST = 2000  # of the latest records, which bounds the cost of a fit
_GROWTH = 1.5  # in their number, between two fits
_WIDEST = 0.7  # of a log error: how bad a bad candidate is matters little
_SEEDS = 2


class Experience:
    """The trials on one kind of device, of any kernel."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._by_task: dict[tuple[str, tuple[int, ...]], list[Record]] = {}
        self._count = self._fitted_at = 0
        self._columns: dict[str, int] = {}
        self._model: Any = None
        self.add(records)

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            if record.kind == "trial" and record.seconds and "estimate" in record.features:
                self._by_task.setdefault((record.task, record.sizes), []).append(record)
                self._count += 1

    def refit(self) -> bool:
        """Whether there was enough that is new to train on."""
        if self._count < max(_FEWEST, _GROWTH * self._fitted_at) or len(self._by_task) < _FEWEST_TASKS:
            return False
        self._fitted_at = self._count
        lessons = sorted(
            (x for records in self._by_task.values() if len(records) > 1 for x in _errors(records)),
            key=lambda lesson: lesson[0].time,
        )[-_MOST:]
        if len(lessons) < _FEWEST // 2:
            return False
        # The plain estimator, since the one with histograms starts OpenMP threads, which spin while we time.
        from sklearn.ensemble import GradientBoostingRegressor

        rows = [_row(record.features, record.choices) for record, _ in lessons]
        self._columns = {
            name: n for n, name in enumerate(dict.fromkeys(name for row in rows for name in row))
        }
        self._model = GradientBoostingRegressor(
            n_estimators=60, max_depth=4, min_samples_leaf=6, max_features=0.4, random_state=0
        ).fit(self._matrix(rows), [error for _, error in lessons])
        return True

    def correction(self, task: Task) -> Correction:
        return functools.partial(self._predict, task)

    def seeds(self, task: Task) -> list[Candidate]:
        """The points of a task's space that are nearest to the winners of the most similar other tasks."""
        names = {
            name
            for candidate in task.candidates[:: 1 + len(task.candidates) // 50]
            for name in candidate.choices
        }
        winners = [
            min(won, key=lambda record: record.seconds or 0)
            for key, records in self._by_task.items()
            if key != (task.key, task.measured_at)
            and len(won := [record for record in records if record.checked]) > 1  # it beat the default
        ]
        usable = [record for record in winners if names.issuperset(record.choices)]
        usable.sort(key=lambda r: sum(abs(r.features.get(name, 0) - x) for name, x in task.traits.items()))
        return [point for record in usable[:_SEEDS] if (point := task.point(Chooser(record.choices)))]

    def _predict(self, task: Task, candidates: Sequence[Candidate]) -> Floats:
        rows = [_row(task.features(candidate), candidate.choices) for candidate in candidates]
        return np.asarray(self._model.predict(self._matrix(rows)))

    def _matrix(self, rows: Sequence[Mapping[str, float]]) -> Floats:
        return np.array([[row.get(name, -1) for name in self._columns] for row in rows], float).clip(
            -1e9, 1e9
        )


def _errors(records: Sequence[Record]) -> list[tuple[Record, float]]:
    """Of the estimates, as logs. The part common to a task changes no ranking, so it is left out."""
    errors = [math.log(record.seconds or 1) - record.features["estimate"] for record in records]
    usual = statistics.median(errors)
    return [(record, min(max(error - usual, -_WIDEST), _WIDEST)) for record, error in zip(records, errors)]


def _row(features: Mapping[str, float], choices: Choices) -> dict[str, float]:
    """Any space's choices will do: a number is a column, and any other option has one of its own."""
    row = dict(features)
    for name, option in choices.items():
        if isinstance(option, int):
            row[f"{name}="] = min(max(option, -(10**9)), 10**9)
        else:
            row[f"{name}={option}"] = 1
    return row
