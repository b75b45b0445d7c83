"""`time_evaluator`, for kernels and for models."""

import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright.compat.tvm.gaps import warn_unused

Timer: TypeAlias = Callable[[Sequence[Any], int, int], list[float]]  # of arguments, number and repeat


class BenchmarkResult:
    """Seconds for one call."""

    def __init__(self, results: Sequence[float]) -> None:
        self.results = tuple(results)
        self.mean, self.median = statistics.fmean(results), statistics.median(results)
        self.min, self.max, self.std = min(results), max(results), statistics.pstdev(results)

    def __repr__(self) -> str:
        figures = ("mean", "median", "max", "min", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4f} ms" for name in figures)


def wall_clock(function: Callable[..., object]) -> Timer:
    def time(args: Sequence[Any], number: int, repeat: int) -> list[float]:
        function(*args)  # starts the threads and touches the memory
        totals = timeit.repeat(lambda: function(*args), number=number, repeat=repeat)
        return [total / number for total in totals]

    return time


def evaluator(
    time: Timer, number: int = 10, repeat: int = 1, min_repeat_ms: float | None = 0, **options: object
) -> Callable[..., BenchmarkResult]:
    warn_unused("time_evaluator", {k: v or None for k, v in options.items()}, "calls run back to back.")

    def evaluate(*args: Any) -> BenchmarkResult:
        enough = math.ceil(min_repeat_ms / 1e3 / time(args, 1, 1)[0]) if min_repeat_ms else 0
        return BenchmarkResult(time(args, max(number, enough), repeat))

    return evaluate
