"""Time the whole model with its tuned configuration against its untuned one.

A kernel that is timed alone has the caches to itself, so what counts in the end is the model's time.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler import Compilation
from tilewright.graph.graph import Graph
from tilewright.ir.choose import Choices
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import known, typical
from tilewright.link.calls import plain_bytes, specs_of
from tilewright.runtime.containers import user_specs
from tilewright.runtime.program import RUN_NUMBER
from tilewright.select.task import Task
from tilewright.tuning.runner import Runner
from tilewright.tuning.search import Search
from tilewright.tuning.timing import TIMEOUT, TimeModels

Configuration: TypeAlias = Mapping[Task, Choices]  # a task that is left out gets its default

_ROUNDS = 11  # at least
_PACKING, _SENDING = 1.5e8, 2e8  # bytes of weights a second, roughly


class Validation:
    def __init__(self, model: Compilation, searches: Sequence[Search]) -> None:
        self._model, self._searches = model, searches
        inputs = {x for group in model.partition.groups for x in group.inputs}
        self.weight_bytes = sum(known(plain_bytes(x)) for x in inputs if x.is_constant)

    def seconds(self, budget: float) -> float:
        """About how long it would take, at the end of a run of `budget` seconds."""
        building = sum(x.build_seconds for x in self._searches) + self.weight_bytes / _PACKING
        return 2 * (building + self._least_seconds() + _timing_seconds(budget))

    def ratio(self, runner: Runner, tuned: Configuration, untuned: Configuration, budget: float) -> float:
        """The tuned model's time over the untuned one's."""
        seconds = _timing_seconds(budget)
        timeout = TIMEOUT + 2 * seconds + 40 * self._least_seconds()
        programs = [self._model.build(configuration) for configuration in (untuned, tuned)]
        job = TimeModels(programs, made_up_feeds(self._model.graph), _ROUNDS, seconds, timeout)
        return float(runner.measure(job)[1].ratio)

    def _least_seconds(self) -> float:
        """To send one model and run its fewest rounds."""
        return self.weight_bytes / _SENDING + _ROUNDS * sum(x.seconds * x.task.uses for x in self._searches)


def made_up_feeds(graph: Graph) -> dict[str, NDArray[Any]]:
    """Integers are 1, which is valid as an index, a mask or a count."""
    rng, feeds = np.random.default_rng(0), {}
    for spec, x in zip(specs_of(graph)[0], graph.inputs):
        shape = [typical(n) for n in x.shape]
        if held := spec.holds:
            shape = [1] * held.is_sequence + [n if isinstance(n, int) else 16 for n in held.shape]
        values = rng.random(shape, np.float32) if x.dtype in FLOATS else np.ones(shape)
        feeds[x.name] = np.asarray(values, x.dtype)
    return {x.name: feeds[x.name] for x in user_specs(specs_of(graph)[0]) if x.name != RUN_NUMBER}


def _timing_seconds(budget: float) -> float:
    """For each of the two models."""
    return min(0.025 * budget, 15.0)
