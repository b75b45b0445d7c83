"""The time of each kernel, as it runs inside its whole model."""

import itertools
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

from numpy.typing import ArrayLike

from tilewright.errors import UnsupportedError
from tilewright.runtime.model import Model
from tilewright.runtime.program import FINISHED, KernelSpec, Program


@dataclass(frozen=True)
class KernelProfile:
    """Its figures are for one run of the model, over all of its calls in that run."""

    number: int  # its place among the program's kernels, which is that of its step
    spec: KernelSpec
    calls: int
    seconds: float  # the median over the runs
    operations: int
    weight_bytes: int
    other_bytes: int


def profile(model: Model, feeds: Mapping[str, ArrayLike], runs: int = 10) -> list[KernelProfile]:
    """Each kernel that runs, in the program's order. One more run comes first, to warm the caches."""
    program = model._program
    specs = program.kernels if isinstance(program, Program) else program.step_specs
    if specs is None:
        raise UnsupportedError("this file is too old to describe its kernels. Compile the model again.")
    history = [one_run(model, feeds) for _ in range(runs + 1)][1:]
    return [
        KernelProfile(
            number,
            specs[number],
            calls,
            statistics.median(run[number][1] for run in history if number in run) / 1e9,
            *work,
        )
        for number, (calls, _, *work) in sorted(history[-1].items())
    ]


def one_run(model: Model, feeds: Mapping[str, ArrayLike]) -> dict[int, list[int]]:
    """For each kernel's number: its calls, nanoseconds, operations and bytes."""
    events: list[tuple[tuple[int, ...], int]] = []
    model._run(feeds, lambda *told: events.append((told, time.perf_counter_ns())))
    totals: dict[int, list[int]] = {}
    on_cpu = isinstance(model._program, Program)
    for ((number, *work), start), (after, end) in itertools.pairwise(events):
        if number != FINISHED:
            before = totals.get(number, [0] * 5)
            totals[number] = [a + b for a, b in zip(before, (1, end - start if on_cpu else after[1], *work))]
    return totals
