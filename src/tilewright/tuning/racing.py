"""Time rivals in turns, so that a machine's drift falls on all of them alike."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.tuning.benches import Timer

_WARM_UP = 0.004  # seconds, for the pool's threads to wake and reach their own cores
_FEWEST_ROUNDS = 4
_NOISE = 0.6  # the most that a ratio is taken to be out after one round; it falls as rounds are added


class Timing(NamedTuple):
    seconds: float  # the least
    ratio: float  # to the first entrant's time, over the rounds that both ran


def race(timers: Sequence[Timer], seconds: float) -> list[Timing]:
    """Each entrant has about `seconds`. One that is clearly slower than the first drops out early."""
    warm = time.perf_counter() + _WARM_UP
    for timer in timers:
        timer()
    while time.perf_counter() < warm:
        timers[0]()
    times: list[list[float]] = [[] for _ in timers]
    running, check_at = list(range(len(timers))), 2

    def ratios(entrant: int) -> list[float]:
        return [ours / theirs for ours, theirs in zip(times[entrant], times[0])]

    start = time.perf_counter()
    while len(times[0]) < _FEWEST_ROUNDS or time.perf_counter() < start + seconds * len(running):
        turn = len(times[0]) % len(running)  # so that none always follows the same rival
        for entrant in (*running[turn:], *running[:turn]):
            times[entrant].append(timers[entrant]())
        if len(times[0]) == check_at:
            limit = 1 + max(_NOISE / check_at, 0.03)
            running = [n for n in running if sorted(ratios(n))[check_at // 4] < limit]
            check_at = math.ceil(check_at * 1.5)
            if len(running) == 1 < len(timers):
                break
    return [Timing(min(own), _ratio(own, times[0][: len(own)])) for own in times]


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Paired rounds cancel drift, and least times ignore preemption. Only what both show is believed."""
    paired = statistics.median(a / b for a, b in zip(ours, theirs))
    return statistics.median((paired, min(ours) / min(theirs), 1.0))
