"""Which candidate to measure next.

The analytic estimate is the prior. Its error is modelled as a Gaussian process in which candidates
that share choices err alike, and the next trial is the one with the greatest expected gain.
"""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tilewright.ir.choose import Choices
from tilewright.spaces import Candidate

_CONSIDERED = 400  # candidates of each algorithm, at the start
_HOPELESS = 2.0  # times the best estimate
_REMEMBERED = 200  # of a task's quickest trials, which bounds the cost of a proposal
_ALGORITHM_ERROR, _NOISE = 0.15, 0.025  # standard deviations of a log time


class Search:
    def __init__(self, ranked: Iterable[Candidate], uncertainty: float) -> None:
        self._uncertainty = uncertainty
        self._candidates: dict[str, Candidate] = {}
        self._times: dict[str, float | None] = {}  # logs, or None for a trial that failed
        counts: Counter[object] = Counter()
        ranked = list(ranked)
        for candidate in ranked:
            counts[algorithm := candidate.choices.get("algorithm")] += 1
            if counts[algorithm] <= _CONSIDERED and candidate.cycles <= _HOPELESS * ranked[0].cycles:
                self.add([candidate])

    def add(self, candidates: Iterable[Candidate]) -> None:
        self._candidates |= {_key(candidate.choices): candidate for candidate in candidates}

    def tell(self, choices: Choices, seconds: float | None) -> None:
        """A trial's result, or None if it failed."""
        self._times[_key(choices)] = math.log(seconds) if seconds else None

    def propose(self, count: int) -> tuple[list[Choices], float]:
        """The next choices, best first, and the share of the task's time that the first should save."""
        candidates = list(self._candidates.values())
        untried = np.array([key not in self._times for key in self._candidates])
        if not untried.any():
            return [], 0.0
        timed = sorted(
            (t, n) for n, key in enumerate(self._candidates) if (t := self._times.get(key)) is not None
        )
        if not timed:
            return [candidates[n].choices for n in np.flatnonzero(untried)[:count]], 1.0
        times, known = map(np.array, zip(*timed[:_REMEMBERED]))
        prior, alike = np.log([max(c.cycles, 1) for c in candidates]), self._covariance(candidates, known)
        errors = times - prior[known]
        # Not BLAS for the large product: its threads would spin on through the next measurement.
        weights = np.einsum("ck,kl->cl", alike, np.linalg.inv(alike[known] + _NOISE**2 * np.eye(len(known))))
        mean = prior + errors.mean() + (weights * (errors - errors.mean())).sum(1)
        variance = _ALGORITHM_ERROR**2 + self._uncertainty**2 - (weights * alike).sum(1)
        spread = np.sqrt(variance.clip(1e-9))
        z = (mean[known].min() - mean) / spread
        # The expected improvement. The logistic curve is within 0.01 of the normal distribution's.
        gain = spread * (
            z / (1 + np.exp(-1.702 * z.clip(-30, 30))) + np.exp(-z * z / 2) / math.sqrt(math.tau)
        )
        best = [n for n in np.argsort(-gain, kind="stable") if untried[n]][:count]
        return [candidates[n].choices for n in best], max(float(gain[best[0]]), 1e-9)

    def _covariance(self, candidates: list[Candidate], known: NDArray[np.intp]) -> NDArray[np.float64]:
        names = dict.fromkeys(["algorithm", *(name for c in candidates for name in c.choices)])
        codes: dict[object, int] = {}
        options = np.array(
            [[codes.setdefault(c.choices.get(n), len(codes)) for n in names] for c in candidates]
        )
        differs = options[:, None] != options[known]
        return np.asarray(
            ~differs[..., 0] * _ALGORITHM_ERROR**2 + 0.65 ** differs.sum(-1) * self._uncertainty**2
        )


def _key(choices: Choices) -> str:
    return repr(sorted(choices.items()))
