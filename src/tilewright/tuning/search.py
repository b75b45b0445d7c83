"""Which candidates to measure next.

The prior is the analytic estimate, times the learned model's correction. Its error is modelled as a Gaussian
process in which candidates with like choices err alike. Trials go in turn to the candidate with the
greatest expected gain, and to the like among those that differ from the best in one choice.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.fork import delaying_forks
from tilewright.ir.choose import Choices, key_of
from tilewright.select.task import CONSIDERED
from tilewright.spaces import Candidate

Floats: TypeAlias = NDArray[np.float64]
Correction: TypeAlias = Callable[[Sequence[Candidate]], Floats]  # to add to the logs of their estimates

HOPELESS = 2.0  # times the best estimate
_REMEMBERED = 128  # of a task's quickest trials, which bounds the cost of a proposal
_ALGORITHM_ERROR, _NOISE = 0.15, 0.025  # standard deviations of a log time
_TRUST = 4  # the trials that the stated uncertainty counts for
_DESCENT = 3  # one trial in so many is a step of coordinate descent


class Search:
    def __init__(self, ranked: Sequence[Candidate], uncertainty: float) -> None:
        self._uncertainty, self._limit = uncertainty, HOPELESS * ranked[0].cycles
        self._candidates: dict[str, Candidate] = {}
        self._times: dict[str, float | None] = {}  # logs, or None for a trial that failed or is under way
        self._seeds: list[str] = []
        self._correction: Correction | None = None
        self._prior = np.zeros(0)
        self._options = np.zeros((0, 0), int)  # a code for each candidate's option of each choice
        self._likeness = np.zeros((0, 0))  # of two options, by their codes
        counts: Counter[object] = Counter()
        for candidate in ranked:
            counts[algorithm := candidate.choices.get("algorithm")] += 1
            if counts[algorithm] <= CONSIDERED:
                self.add([candidate])

    def add(self, candidates: Iterable[Candidate]) -> None:
        self._candidates |= {key_of(c.choices): c for c in candidates if c.cycles <= self._limit}

    def seed(self, candidates: Sequence[Candidate]) -> None:
        """These come next, once there is a time to compare them with."""
        self.add(candidates)
        self._seeds = [key for c in candidates if (key := key_of(c.choices)) in self._candidates]

    def correct(self, correction: Correction) -> None:
        self._correction, self._prior = correction, np.zeros(0)

    def tell(self, choices: Choices, seconds: float | None) -> None:
        """A trial's result, or None if it failed or has only begun."""
        self._times[key_of(choices)] = math.log(seconds) if seconds else None

    def leaders(self, count: int) -> list[Choices]:
        """The quickest so far."""
        return [self._candidates[key].choices for _, key in self._timed()[:count]]

    def propose(self, count: int) -> tuple[list[Choices], float]:
        """The next choices, and the share of the task's time that the likeliest trial should save."""
        candidates, places = (
            list(self._candidates.values()),
            {key: n for n, key in enumerate(self._candidates)},
        )
        untried = np.array([key not in self._times for key in places])
        if not untried.any():
            return [], 0.0
        if not (timed := self._timed()[:_REMEMBERED]):
            return [candidates[n].choices for n in np.flatnonzero(untried)[:count]], 1.0
        self._catch_up(candidates)
        known = np.array([places[key] for _, key in timed])
        errors, alike = np.array([t for t, _ in timed]) - self._prior[known], self._covariance(known)
        with delaying_forks():  # BLAS uses threads from a hundred rows or so
            inverse = np.linalg.inv(alike[known] + _NOISE**2 * np.eye(len(known)))
        surprises = errors - errors.mean()
        # Not BLAS for the large product: its threads would spin on through the next measurement.
        weights = np.einsum("ck,kl->cl", alike, inverse)
        mean = self._prior + errors.mean() + (weights * surprises).sum(1)
        # Where trials differ less than was feared there is less to gain, and the other way round.
        scale = (_TRUST + surprises @ inverse @ surprises) / (_TRUST + len(known) - 1)
        variance = _ALGORITHM_ERROR**2 + self._uncertainty**2 - (weights * alike).sum(1)
        beside = (self._options != self._options[known[0]]).sum(1) == 1
        goal, gains = mean[known].min(), [1e-9]
        picked: list[int] = []
        explained: list[Floats] = []
        while len(picked) < count and untried.any():
            gain = np.where(untried, _expected_gain(goal - mean, scale * variance), -1)
            gains.append(gain.max())
            descends = (len(self._times) + len(picked)) % _DESCENT == _DESCENT - 1
            seeds = [places[key] for key in self._seeds if untried[places[key]]]
            n = seeds[0] if seeds else int(np.argmax(gain + 1e3 * (beside & untried & descends)))
            picked.append(n)
            untried[n] = False
            # What this trial will teach is taken as known, or the rest of the heat would be its twins.
            shared = self._covariance(np.array([n]))[:, 0] - (weights * alike[n]).sum(1)
            shared -= sum(x * x[n] for x in explained)
            explained.append(shared / math.sqrt(max(shared[n], 0) + _NOISE**2))
            variance = variance - explained[-1] ** 2
        return [candidates[n].choices for n in picked], float(max(gains))

    def _timed(self) -> list[tuple[float, str]]:
        return sorted((t, key) for key, t in self._times.items() if t is not None and key in self._candidates)

    def _catch_up(self, candidates: list[Candidate]) -> None:
        if new := candidates[len(self._prior) :]:
            logs = np.log([max(c.cycles, 1) for c in new])
            self._prior = np.append(self._prior, logs + (self._correction(new) if self._correction else 0))
        if len(self._options) < len(candidates):
            names = dict.fromkeys(["algorithm", *(name for c in candidates for name in c.choices)])
            codes: dict[object, int] = {}
            self._options = np.array(
                [[codes.setdefault(c.choices.get(n), len(codes)) for n in names] for c in candidates]
            )
            logs = np.array([math.log(x) if isinstance(x, int) and x > 0 else math.nan for x in codes])
            self._likeness = 0.55 + 0.3 * np.nan_to_num(np.exp(-np.abs(logs[:, None] - logs)))
            np.fill_diagonal(self._likeness, 1)

    def _covariance(self, others: NDArray[np.intp]) -> Floats:
        alike = np.full((len(self._options), len(others)), self._uncertainty**2)
        for column in self._options.T:
            alike *= self._likeness[:, column[others]][column]
        return np.asarray(alike + (self._options[:, :1] == self._options[others, 0]) * _ALGORITHM_ERROR**2)


def _expected_gain(lead: Floats, variance: Floats) -> Floats:
    spread = np.sqrt(variance.clip(1e-9))
    z = lead / spread
    # The logistic curve is within 0.01 of the normal distribution's.
    below = 1 / (1 + np.exp(-1.702 * z.clip(-30, 30)))
    return np.asarray(spread * (z * below + np.exp(-z * z / 2) / math.sqrt(math.tau))).clip(-0.5)
